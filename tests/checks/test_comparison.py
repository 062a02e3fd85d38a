"""The comparison with C MuJoCo and its kept verdicts, on an engine whose faults are known."""

import copy
import dataclasses
import random
import shutil

import mujoco
import numpy as np
import pytest
import sled
import torch
from rail import rail

from surefoot.checks import comparison, verdicts
from surefoot.checks.comparison import Contacts, EngineCheck
from surefoot.checks.verdicts import complaint
from surefoot.tasks.model import set_fields


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    """The folder of verdicts, empty in each test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "surefoot" / "verdicts"


class Float32:
    """C MuJoCo itself with its state in float32, on a model that `edit` may spoil."""

    name, caps_contacts = "Float32", False

    def __init__(self, model, edit=lambda model: None, ignores_draws=False):
        self.model, self.ignores_draws, self.steps = copy.copy(model), ignores_draws, 0
        edit(self.model)

    def version(self):
        return "1"

    def stepper(self, drawn, forces):
        model = copy.copy(self.model)
        set_fields(model, {} if self.ignores_draws else drawn)
        data = mujoco.MjData(model)

        def step(state):
            self.steps += 1
            for name, value in state.items():
                exact = name in ("time", "history", "eq_active")
                setattr(data, name, value if exact else value.astype(np.float32))
            mujoco.mj_step(model, data)
            names = (*state, "qacc", "sensordata", "xpos")
            contacts = Contacts(*(getattr(data.contact, name).copy() for name in Contacts._fields))
            return {name: np.array(getattr(data, name)) for name in names}, contacts

        return step


def sled_model():
    return mujoco.MjModel.from_xml_string(sled.MJCF.format(mass=1, iterations=30))


@pytest.mark.parametrize(
    "field", ["body_mass", "geom_friction", "dof_damping", "dof_frictionloss", "geom_solref"]
)
def test_a_tenth_more_of_any_field_shows_and_rounding_does_not(field):
    model = sled_model()

    def spoil(model):
        set_fields(model, {field: 1.1 * getattr(model, field)})

    assert comparison.difference(EngineCheck(model, Float32(model))) is None
    assert "qvel" in comparison.difference(EngineCheck(model, Float32(model, spoil)))


@pytest.mark.parametrize(
    "mover",
    [
        '<freejoint/><geom size="0.1"/>',
        """<joint axis="0 0 1" damping="1"/><geom size="0.1"/><body pos="-2 0.5 0">
        <joint axis="0 0 1" damping="1"/><geom size="0.1" pos="-2 -0.5 0"/></body>""",
    ],
    ids=["a free body", "an arm"],
)
def test_a_kind_of_geom_that_no_trial_comes_near_is_visited(mover):
    model = mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody>
        <geom type="plane" size="0 0 1"/><geom name="far" type="box" pos="3 0 0" size="0.3 0.3 1"/>
        <body pos="0 0 0.2">{mover}</body></worldbody></mujoco>""")
    softer = Float32(model, lambda model: model.geom("far").solref.fill(0.1))
    assert comparison.difference(EngineCheck(model, Float32(model))) is None
    assert "qvel" in comparison.difference(EngineCheck(model, softer))


def test_a_solver_that_is_cut_short_is_no_fault_where_the_points_of_contact_differ_too():
    def edit(model):
        model.geom("runner").size[0] *= 1.05
        model.opt.solver, model.opt.iterations = mujoco.mjtSolver.mjSOL_CG, 1

    model = sled_model()
    assert comparison.difference(EngineCheck(model, Float32(model, edit))) is None


@pytest.mark.slow
def test_an_engine_must_keep_up_its_own_delay_lines_and_feel_each_draw():
    model = rail('<motor joint="x" delay="0.5" nsample="60"/>').model.compile()
    assert comparison.difference(EngineCheck(model, Float32(model))) is None
    late = Float32(model, lambda model: model.actuator_delay.fill(0.52))
    assert comparison.difference(EngineCheck(model, late))
    draws = [{"body_mass": 2 * model.body_mass}]
    assert comparison.difference(EngineCheck(model, Float32(model), draws=draws)) is None
    assert comparison.difference(
        EngineCheck(model, Float32(model, ignores_draws=True), draws=draws)
    )


@pytest.mark.slow
def test_a_verdict_is_paid_for_once_for_each_model_draw_set_of_fields_and_version(kept):
    model = rail().model.compile()
    check = EngineCheck(model, Float32(model, lambda model: model.actuator_gear.fill(2)))

    def pays(check):
        before = check.engine.steps
        assert "qvel" in verdicts.difference(check, "Rail")
        return check.engine.steps > before

    heavier = copy.copy(model)
    heavier.body_mass *= 1.01
    changes = {"model": heavier, "fields": {"xpos"}, "draws": [{"dof_damping": np.ones(1)}]}
    assert pays(check) and not pays(dataclasses.replace(check, model=copy.copy(model)))
    (file,) = kept.iterdir()
    for damage in (b"", b"\xff", b"[]", b'{"digest": "other", "difference": null}'):
        file.write_bytes(damage)
        assert pays(check) and not pays(check)
    assert all(pays(dataclasses.replace(check, **{k: x})) for k, x in changes.items())
    check.engine.version = lambda: "2"
    assert pays(check)
    shutil.rmtree(kept)
    kept.touch()  # so that nothing can be written there
    assert pays(check) and pays(check)


def test_a_model_that_is_fast_from_the_start_is_still_judged():
    model, starts = rail().model.compile(), [{"qvel": np.full(1, 900.0)}]
    backwards = Float32(model, lambda model: model.actuator_gear.fill(-1))
    assert comparison.difference(EngineCheck(model, Float32(model), starts=starts)) is None
    assert "qvel" in comparison.difference(EngineCheck(model, backwards, starts=starts))


def test_a_model_that_always_diverges_proves_nothing_and_leaves_no_trace(tmp_path, capfd):
    model = rail('<position joint="x" kp="1e16"/>').model.compile()
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    contents = model.__getstate__()
    said = complaint(EngineCheck(model, Float32(model), starts=[{"qpos": np.ones(1)}]), "Rail")
    assert "cannot be checked against C MuJoCo on Rail" in said and "the model diverges" in said
    assert "WARNING" not in "".join(capfd.readouterr())
    assert not list(tmp_path.iterdir()) and model.__getstate__() == contents
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == before
