"""`make` holds MJX to C MuJoCo. Each model costs a compilation, so verdicts are shared."""

import operator

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from jax_doubles import State
from rail import held, rail

import surefoot as sf
from surefoot.bridge.jax_setup import import_simulator
from surefoot.checks import comparison, verdicts
from surefoot.checks.comparison import EngineCheck
from surefoot.engines.jax import to_mujoco
from surefoot.engines.jax.check import Mjx
from surefoot.envs import catalog, table

pytestmark = pytest.mark.checks_mjx

DELAY = 'delay="0.05" nsample="6"'
PID = """<extension><plugin plugin="mujoco.pid"><instance name="pid">
    <config key="kp" value="40"/> <config key="kd" value="10"/></instance></plugin></extension>"""
WALL = """<geom type="box" pos="6 1 0" size="0.1 1 1" adhesion="20"/>
    <body pos="0 1 0"><joint name="y" type="slide" axis="1 0 0"/><geom size="0.1"/></body>"""
FRICTIONLESS = """<geom type="plane" size="0 0 1" condim="1"/>
    <body pos="0 1 1"><freejoint/><geom size="0.1" condim="1"/></body>"""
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
def jax_first(monkeypatch):
    """`auto` prefers `jax`, as it does for a large batch on a GPU."""
    able = table._able
    monkeypatch.setattr(table, "_able", lambda *given: able(*given)[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("case", DROPPED)
def test_a_feature_that_mjx_drops_is_refused(case):
    options, message = DROPPED[case]
    with pytest.raises(sf.ConfigError, match=f"MJX does not simulate Rail.*{message}.*'native'"):
        sf.make(rail(**options), engine="jax")


@pytest.mark.slow
def test_auto_passes_mjx_over_and_gives_the_right_answers(jax_first, capsys):
    def last(case, action, steps):
        return held(sf.make(rail(**DROPPED[case][0])), action, steps)[-1, 0].tolist()

    assert last("motor delay", 1, 6)[1] == pytest.approx(0.010)
    assert last("plugin", 0.5, 300)[0] == pytest.approx(0.5, abs=1e-3)
    assert last("accelerometer", 1, 1) == pytest.approx([1, 0, 9.81])
    assert capsys.readouterr().err.count("runs on 'native', as 'jax' refused it: MJX does") == 3


@pytest.mark.slow
def test_gradients_have_no_other_engine_to_go_to():
    with pytest.raises(sf.ConfigError, match=r"MJX does not simulate.*no gradients"):
        sf.make(rail(**DROPPED["motor delay"][0]), requires_grad=True)


@pytest.mark.slow
def test_a_sensor_that_the_task_does_not_read_is_no_cause_for_refusal(jax_first):
    env = sf.make(rail(sensors=DROPPED["accelerometer"][0]["sensors"]))
    assert env.engine == "jax" and held(env, 1, 6)[-1, 0, 1] == pytest.approx(0.06)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"more": '<option solver="PGS"/>'}, "mjSOL_PGS"),
        ({"more": '<option cone="elliptic"/>', "bodies": FRICTIONLESS}, "condim=1"),
        ({"observe": lambda self, sim, memory: np.array(sim.qpos)}, "cannot be traced"),
    ],
)
def test_auto_takes_native_for_a_task_that_jax_cannot_run(options, said, jax_first, capsys):
    assert sf.make(rail(**options)).engine == "native"
    assert said in capsys.readouterr().err


def test_a_model_that_enables_ipc_is_refused():
    ipc = '<option integrator="discrete" solver="CG"><flag ipc="enable"/></option>'
    with pytest.raises(sf.SurefootError, match="integrator 4 not implemented"):
        sf.make(rail(more=ipc), engine="jax")


def test_a_check_that_fails_to_run_proves_nothing_and_is_not_kept(jax_first, monkeypatch, kept):
    def fail(*arguments):
        raise RuntimeError("out of memory")

    earlier = set(kept.glob("*"))
    monkeypatch.setattr("surefoot.engines.jax.check._step", fail)
    with pytest.raises(sf.ConfigError, match=r"MJX cannot be checked.*out of memory"):
        sf.make(rail(), engine="jax")
    assert sf.make(rail()).engine == "native" and set(kept.glob("*")) == earlier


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
    with pytest.raises(sf.ConfigError, match=r"ReadsDrag.*qfrc_fluid"):
        sf.make(ReadsDrag(more=viscous))
    with pytest.raises(sf.ConfigError, match=r"OwnEnv.*actuator 'm'"):
        sf.make(OwnEnv(**DROPPED["motor delay"][0]))


@pytest.mark.slow
def test_an_env_whose_edits_c_mujoco_cannot_take_is_checked_without_them():
    env = OwnEnv(**DROPPED["motor delay"][0])
    env._mjx_model = env._mjx_model.replace(body_ipos=env._mjx_model.body_ipos.at[1].set(0.1))
    with pytest.raises(mujoco.FatalError):
        to_mujoco.with_edits(env.mj, env._mjx_model)
    with pytest.raises(sf.ConfigError, match=r"OwnEnv.*actuator 'm'"):
        sf.make(env)


@pytest.mark.slow
def test_a_benchmark_by_name_is_taken_as_published_and_all_else_is_checked(monkeypatch):
    monkeypatch.setattr(verdicts, "complaint", lambda check, name: "It differs")
    name = "playground/CartpoleSwingup"
    assert sf.make(name).engine == "jax"
    monkeypatch.setitem(import_simulator("brax.envs")._envs, "mine", OwnEnv)
    for source in (catalog.build_jax_env(name, {}), "brax/mine"):
        with pytest.raises(sf.ConfigError, match="It differs"):
            sf.make(source)


def scaling(*names):
    """A function in Brax's style, which draws the mass and these fields."""

    def scale(model, keys):
        factors = 1 + jax.vmap(jax.random.uniform)(keys)
        fields = {name: operator.attrgetter(name)(model) for name in ("body_mass", *names)}
        axes = jax.tree.map(lambda _: None, model).tree_replace(dict.fromkeys(fields, 0))
        drawn = {name: jax.vmap(jnp.multiply, (0, None))(factors, x) for name, x in fields.items()}
        return model.tree_replace(drawn), axes

    return scale


@pytest.mark.slow
@pytest.mark.parametrize(("field", "why"), [("geom_rgba", "never reads"), ("opt.gravity", "")])
def test_a_functions_draws_that_are_not_read_or_not_felt_are_refused(field, why):
    with pytest.raises(sf.ConfigError, match=f"Randomizing {field} has no effect.*{why}"):
        sf.make(OwnEnv(), 8, randomize=scaling(field))


@pytest.mark.slow
def test_a_benchmarks_own_draws_are_taken_as_published(monkeypatch):
    monkeypatch.setattr(verdicts, "complaint", lambda check, name: None)
    published = scaling("geom_rgba", "opt.gravity")
    published.__module__ = "mujoco_playground._src.locomotion.go1.randomize"
    env = sf.make(OwnEnv(), 8, randomize=published)
    assert len(held(env, 1, 1).unique()) == 8
