"""A randomized model equals one that was compiled with those values."""

import generated_models as generated
import mujoco
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mujoco.batch import DATA_FIELDS
from rail import MJCF, held, rail

import surefoot as sf
from surefoot.tasks.randomization import FIELDS
from surefoot.tasks.task import model_field

SEEDS = st.integers(0, 2**16)
_EMPTY = mujoco.MjModel.from_xml_string("<mujoco/>")
PARAMETERS = [
    *(x for x in dir(_EMPTY) if getattr(getattr(_EMPTY, x), "dtype", None) == np.float64),
    *("opt.gravity", "stat.meaninertia", "stat.meanmass", "stat.meansize"),
    *("stat.extent", "stat.center"),
    *("body_simple", "body_sameframe", "geom_sameframe", "site_sameframe", "dof_simplenum"),
]
_DATA = mujoco.MjData(_EMPTY)
READINGS = sorted(
    {x for x in DATA_FIELDS if np.asarray(getattr(_DATA, x)).dtype == np.float64}
    - {"qfrc_inverse", "subtree_linvel", "subtree_angmom", "energy"}  # which a task cannot read
    - {"qH", "qHDiagInv", "qDeriv", "qLU", "solver_fwdinv"}  # scratch space
    - {"ten_tref"}  # of MuJoCo 4, which computes it only for tendons with capstan friction
)
ON_MJX = ["qpos", "qvel", "act", "sensordata", "actuator_force", "cam_xpos", "subtree_com", "cacc"]


def flat(values):
    """As one array, since each attribute that is set costs JAX a trace."""
    return np.concatenate([np.ravel(values[field]) for field in sorted(values)])


class Reader(sf.Task):
    """Observes fields of the model and of the data, and draws the values that it is given."""

    substeps = 2

    def __init__(self, model, values=None, readings=READINGS):
        self.model, self.readings, self.fields = model, readings, sorted(values or {})
        self.values = values and flat(values)

    def randomization(self, sim):
        rest, drawn = sim.xp.tile(self.values, (sim.size, 1)), {}
        for field in self.fields:
            own = model_field(sim.model, field)
            drawn[field], rest = rest[:, : own.size].reshape(-1, *own.shape), rest[:, own.size :]
        return drawn

    def reset(self, sim):
        return sf.Start(sim.qpos, sim.qvel + np.cos(np.arange(sim.model.nv)), act=sim.act + 0.3)

    def reward(self, sim, memory, action):
        return sf.Outcome(sim.time)

    def observe(self, sim, memory):
        found = {name: sim.parameter(name) for name in PARAMETERS}
        found |= {f"data {name}": getattr(sim, name) for name in self.readings}
        found["bvh_aabb"] = found["bvh_aabb"][
            :, sim.model.body_bvhnum[0] :
        ]  # not the endless floor
        return {name: 1.0 * x for name, x in found.items() if x.size}


def history(env):
    env.reset()
    action = torch.full((env.num_envs, *env.action_space.shape), 0.6)
    return env.rollout(5, lambda obs: action).obs


def assert_alike(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        atol = tolerance * max(value.abs().max().item(), 1e-2)
        np.testing.assert_allclose(found[name], value, rtol=0, atol=atol, err_msg=name)


@pytest.mark.slow
@settings(max_examples=20, phases=[Phase.generate])
@given(
    SEEDS,
    st.lists(st.sampled_from(generated.JOINTS), max_size=3),
    st.lists(st.sampled_from(generated.ACTUATORS), min_size=1, max_size=3),
    st.sets(st.sampled_from(generated.EXTRAS)),
    st.sets(st.sampled_from(FIELDS), min_size=1),
)
def test_on_native(seed, joints, actuators, extras, fields):
    spec = generated.generate(seed, joints, actuators, extras)
    values, twin = generated.redrawn(spec, fields, seed)
    with (
        sf.make(Reader(spec, values), engine="native", randomize=True) as env,
        sf.make(Reader(twin), engine="native") as compiled,
    ):
        assert_alike(history(env), history(compiled), 1e-5)


@pytest.fixture(scope="module")
def on_mjx():
    """One model with all that MJX can run, whose draws change with no compilation."""
    actuators = ("servo", "dampratio", "muscle", "site", "tendon")
    spec = generated.generate(3, ["slide", "ball"], actuators, ["springdamper"])
    spec.delete(spec.sensors[1])  # MJX leaves a tendon's pull out of a force sensor
    values, _ = generated.redrawn(spec, FIELDS, 0)
    return spec, sf.make(Reader(spec, values, ON_MJX), engine="jax", randomize=True)


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])
@given(SEEDS, st.sets(st.sampled_from(FIELDS), min_size=1))
def test_on_mjx(on_mjx, seed, fields):
    spec, env = on_mjx
    values, twin = generated.redrawn(spec, fields, seed)
    nominal = spec.copy().compile()
    env.set_attr("values", flat({field: model_field(nominal, field) for field in FIELDS} | values))
    assert_alike(history(env), history(sf.make(Reader(twin, None, ON_MJX), engine="native")), 5e-3)


@pytest.mark.parametrize("from_limit", [False, True])
def test_a_muscles_length_range_follows_its_gear_if_it_was_simulated(from_limit):
    spec = generated.generate(0, [], ["muscle"])
    spec.actuators[0].lengthrange, spec.compiler.LRopt.uselimit = [0, 0], from_limit
    values, twin = generated.redrawn(spec, ["actuator_gear"], 0)
    env = sf.make(Reader(spec, values), engine="native", randomize=True)
    found, nominal = env.reset()["actuator_lengthrange"][0], spec.compile().actuator_lengthrange
    assert np.allclose(found, nominal, rtol=0.05) == from_limit
    np.testing.assert_allclose(found, twin.actuator_lengthrange, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", pytest.param("jax", marks=pytest.mark.slow)])
def test_a_state_that_was_saved_without_a_linked_field_goes_on_with_the_nominal_one(engine):
    def make(task):
        return sf.make(task, 2, engine=engine, randomize={"body_mass": sf.Scale(2, 4)}, seed=0)

    linked, plain = (rail('<position joint="x" kp="4" dampratio="1"/>') for _ in range(2))
    plain.model = plain.model.compile()  # a model shows no links, just as none were followed once
    old, new = make(plain), make(linked)
    held(old, 0, 2)
    assert (new.drawn()["actuator_biasprm"][:, 0, 2] < -4 * 2**0.5).all()
    new.load_state_dict(old.state_dict())
    torch.testing.assert_close(held(new, 0, 5), held(old, 0, 5))


def test_a_value_that_is_drawn_is_not_replaced_by_the_one_it_was_linked_to():
    spec = generated.generate(0, [], ["dampratio", "dampratio"])
    spec.actuators[0].name = "drawn"
    kv = spec.copy().compile().actuator_biasprm[:, 2]
    how = {
        "actuator_gear": sf.Scale(2, 2),
        "actuator_biasprm": sf.Scale(3, 3, names=["drawn"], column=2),
    }
    env = sf.make(Reader(spec), engine="native", randomize=how)
    np.testing.assert_allclose(env.drawn()["actuator_biasprm"][0, :, 2], kv * [3, 0.5], rtol=1e-6)


@pytest.mark.parametrize("name", ["scene.xml", "a&b.mjcf"])
def test_links_are_read_from_a_file_of_any_name(name, tmp_path, monkeypatch):
    servo = '<position joint="x" kp="4" dampratio="1"/>'
    (tmp_path / "part.xml").write_text(f"<mujoco><actuator>{servo}</actuator></mujoco>")
    blanks = dict.fromkeys(("flags", "bodies", "actuators", "sensors"), "")
    (tmp_path / name).write_text(MJCF.format(**blanks, more='<include file="part.xml"/>'))
    monkeypatch.chdir(tmp_path.parent)
    task = rail()
    task.model = tmp_path / name
    drawn = sf.make(task, randomize={"body_mass": sf.Scale(4, 4)}).drawn()
    assert drawn["actuator_biasprm"][0, 0, 2].item() == pytest.approx(-8)
