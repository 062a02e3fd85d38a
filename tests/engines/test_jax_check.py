"""`make` holds MJX to C MuJoCo. Each model costs a compilation, so verdicts are shared."""

import re

import jax
import jax.numpy as jnp
import mujoco
import pytest
from jax_doubles import State
from rail import held, rail

import surefoot as sf
from surefoot.bridge.jax_setup import import_simulator
from surefoot.checks import comparison, verdicts
from surefoot.checks.comparison import EngineCheck
from surefoot.engines.jax.check import Mjx
from surefoot.envs import table

pytestmark = pytest.mark.checks_mjx

DELAY = 'delay="0.05" nsample="6"'
PID = """<extension><plugin plugin="mujoco.pid"><instance name="pid">
    <config key="kp" value="40"/> <config key="kd" value="10"/></instance></plugin></extension>"""
WALL = """<geom type="box" pos="6 1 0" size="0.1 1 1" adhesion="20"/>
    <body pos="0 1 0"><joint name="y" type="slide" axis="1 0 0"/><geom size="0.1"/></body>"""
READS_SENSORS = {"observe": lambda self, sim, memory: sim.sensordata}
DROPPED = {
    "motor delay": ({"actuators": f'<motor name="m" joint="x" {DELAY}/>'}, "actuator 'm'"),
    "sensor delay": (
        {"sensors": f'<jointvel name="v" joint="x" {DELAY}/>', **READS_SENSORS},
        "jointvel sensor 'v'",
    ),
    "plugin": (
        {"actuators": '<plugin joint="x" plugin="mujoco.pid" instance="pid"/>', "more": PID},
        "qvel of joint 'x'.*actuator_force",
    ),
    "accelerometer": (
        {"sensors": '<accelerometer site="imu"/>', **READS_SENSORS},
        "accelerometer sensor 0 is 0 and not 9.8",
    ),
}
COUSINS = {
    "motor armature": ({"actuators": '<motor joint="x" armature="0.05"/>'}, "qvel"),
    "early activation": (
        {"actuators": '<general joint="x" dyntype="filter" dynprm="0.1" actearly="true"/>'},
        "actuator_force",
    ),
    "disabled group": ({"more": '<option actuatorgroupdisable="0"/>'}, "actuator_force"),
    "sampled sensor": (
        {"sensors": '<jointpos joint="x" interval="0.03" nsample="2"/>', **READS_SENSORS},
        "jointpos sensor",
    ),
    "motor damping": ({"actuators": '<motor joint="x" damping="2"/>'}, "qfrc_passive of joint 'x'"),
    "distant sticky wall": ({"bodies": WALL}, "qvel of joint 'y'"),
    "field left at 0": (
        {"more": '<option viscosity="1"/>', "observe": lambda self, sim, memory: sim.qfrc_fluid},
        "qfrc_fluid of joint 'x' is 0",
    ),
}


@pytest.fixture(scope="module", autouse=True)
def kept(tmp_path_factory):
    """The folder of verdicts, which starts empty."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdicts, "cache_folder", lambda: folder)
        yield folder / "verdicts"


@pytest.fixture
def with_a_gpu(monkeypatch):
    monkeypatch.setattr(table, "jax_has_gpu", lambda: True)


@pytest.mark.slow
@pytest.mark.parametrize("case", DROPPED)
def test_a_dropped_feature_is_warned_of_on_jax(case):
    options, message = DROPPED[case]
    with pytest.warns(sf.SurefootWarning, match=f"MJX does not simulate .*Rail.*{message}"):
        assert sf.make(rail(**options), engine="jax").engine == "jax"


@pytest.mark.slow
@pytest.mark.parametrize("case", [*DROPPED, *COUSINS])
def test_auto_takes_native_and_says_why_in_one_line(case, with_a_gpu, capsys):
    options, message = (DROPPED | COUSINS)[case]
    assert sf.make(rail(**options)).engine == "native"
    (line,) = (x for x in capsys.readouterr().err.splitlines() if "'native'" in x)
    assert re.search(f"MJX does not simulate.*{message}", line)


@pytest.mark.slow
def test_auto_then_gives_the_right_answers(with_a_gpu):
    def last(case, action, steps):
        return held(sf.make(rail(**DROPPED[case][0])), action, steps)[-1, 0].tolist()

    assert last("motor delay", 1, 4)[1] == 0
    assert last("plugin", 0.5, 300)[0] == pytest.approx(0.5, abs=1e-3)
    assert last("accelerometer", 1, 1) == pytest.approx([1, 0, 9.81])


@pytest.mark.slow
def test_auto_stays_on_jax_where_it_agrees_or_must_give_gradients(with_a_gpu):
    assert sf.make(rail('<motor joint="x" nsample="6"/>')).engine == "jax"  # a record, no delay
    with pytest.warns(sf.SurefootWarning, match="MJX does not simulate"):
        assert sf.make(rail(**DROPPED["motor delay"][0]), requires_grad=True).engine == "jax"


def test_auto_takes_native_for_a_model_that_mjx_refuses(with_a_gpu, capsys):
    assert sf.make(rail(more='<option solver="PGS"/>')).engine == "native"
    assert "cannot run this model (mjtSolver.mjSOL_PGS" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("belt", "crate", "agrees"),
    [("", "", True), ('surfacevel="0.5 0 0 0 0 0"', "", False), ("", 'adhesion="20"', False)],
)
def test_other_contact_points_are_honest_and_other_contact_laws_are_not(belt, crate, agrees):
    model = mujoco.MjModel.from_xml_string(f"""<mujoco><option iterations="1"/><worldbody>
        <geom type="box" size="2 2 0.1" pos="0 0 -0.1" {belt}/>
        <body pos="0 0 0.12"><freejoint/>
        <geom type="capsule" size="0.1 0.1" euler="0 90 0" {crate}/>
        </body></worldbody></mujoco>""")
    assert (comparison.difference(EngineCheck(model, Mjx(model))) is None) == agrees


class OwnEnv:
    """A user's env on MJX, which edits its MJX model and not the `MjModel`."""

    action_size = 1

    def __init__(self, **options):
        self.mjx = import_simulator("mujoco.mjx")
        self.mj = rail(**options).model.compile()
        model = self.mjx.put_model(self.mj, impl="jax")
        self._mjx_model = model.tree_replace(
            {"body_mass": 3 * model.body_mass, "opt.timestep": jnp.asarray(0.003)}
        )

    def reset(self, key):
        return self.state(self.mjx.make_data(self.mj, impl="jax"))

    def step(self, state, action):
        data = state.pipeline_state.replace(ctrl=action)
        return self.state(self.mjx.step(self._mjx_model, data))

    def state(self, data):
        return State(data, data.qvel, 0.0, 0.0, {}, {})


def drag(data):
    return data.qfrc_fluid


class ReadsDrag(OwnEnv):
    def state(self, data):
        return State(data, drag(data), 0.0, 0.0, {}, {})


@pytest.mark.slow
def test_an_env_is_checked_as_it_steps_and_on_what_it_reads(kept):
    def lighter(model, keys):
        masses = model.body_mass * jax.vmap(jax.random.uniform)(keys)[:, None]
        axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": masses}), axes

    viscous, earlier = '<option viscosity="1"/>', set(kept.glob("*"))
    for seed in (0, 1):
        sf.make(OwnEnv(more=viscous), 3, randomize=lighter, seed=seed)
    assert len(set(kept.iterdir()) - earlier) == 1
    with pytest.warns(sf.SurefootWarning, match="ReadsDrag.*qfrc_fluid"):
        sf.make(ReadsDrag(more=viscous))
    with pytest.warns(sf.SurefootWarning, match="OwnEnv.*actuator 'm'"):
        sf.make(OwnEnv(**DROPPED["motor delay"][0]))


@pytest.mark.slow
def test_a_functions_draws_that_are_not_felt_or_not_read_are_warned_of(monkeypatch):
    def scale(model, keys):
        factors = 1 + jax.vmap(jax.random.uniform)(keys)
        fields = {"body_mass": model.body_mass, "opt.gravity": model.opt.gravity}
        fields["geom_rgba"] = model.geom_rgba
        axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
        drawn = {name: jax.vmap(jnp.multiply, (0, None))(factors, x) for name, x in fields.items()}
        return model.tree_replace(drawn), axes

    monkeypatch.setattr(verdicts, "complaint", lambda check, name: None)
    with pytest.warns(sf.SurefootWarning) as caught:
        sf.make(OwnEnv(), 8, randomize=scale)
    unread, unfelt = (str(warning.message) for warning in caught)
    assert "Randomizing geom_rgba has no effect, as the step of OwnEnv never reads" in unread
    assert "Randomizing opt.gravity has no effect: in trials" in unfelt
