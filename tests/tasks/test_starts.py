"""Episodes start as the task says, and no state passes between episodes or slots."""

import mujoco
import numpy as np
import pytest
import torch
from helpers import assert_same
from rail import held, rail

import surefoot as sf
from surefoot.robots import barkour_v0

close = torch.testing.assert_close
ENGINES = ["native", pytest.param("jax", marks=pytest.mark.slow)]
FILTERED = '<position name="slow" joint="x" kp="100" kv="20" timeconst="0.1"/>'
TARGET = '<body name="target" mocap="true" pos="0 0 2"/>'


def resumes_exactly(task, engine):
    env, other = (sf.make(task, 2, engine=engine, seed=i, max_episode_steps=7) for i in (0, 1))
    env.rollout(3)
    other.load_state_dict(env.state_dict())
    assert_same(other.rollout(12), env.rollout(12))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_filtered_servo_that_starts_settled_holds_its_pose(engine):
    task = rail(
        FILTERED,
        reset=lambda self, sim: sf.Start(sim.qpos + 1, ctrl=sim.ctrl + 1, act=sim.act + 1),
        observe=lambda self, sim, memory: sim.xp.concatenate([sim.qpos, sim.ctrl, sim.act], 1),
    )
    env = sf.make(task, 2, engine=engine, max_episode_steps=25)
    assert env.reset().tolist() == [[1, 1, 1]] * 2
    close(held(env, 1.0, 50), torch.ones(50, 2, 3))


def test_a_filtered_servo_that_starts_unsettled_is_refused():
    with pytest.raises(sf.ConfigError, match=r"servo slow pulls.*Give Start the act"):
        sf.make(rail(FILTERED), engine="native")
    sf.make(rail(FILTERED, reset=lambda self, sim: sf.Start(sim.qpos)), engine="native")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_mocap_bodies_start_and_move_as_told_and_else_stay(engine):
    def reset(self, sim):
        turned = sim.mocap_quat[..., ::-1]
        return sf.Start(sim.qpos, mocap_pos=sim.mocap_pos + 1, mocap_quat=turned)

    task = rail(
        bodies=TARGET,
        reset=reset,
        control=lambda self, sim, memory, u: sf.Control(u, mocap_pos=sim.mocap_pos + u[:, None]),
        observe=lambda self, sim, memory: sim.xp.concatenate([sim.xpos[:, 2], sim.xquat[:, 2]], 1),
    )
    env = sf.make(task, engine=engine, max_episode_steps=2)
    assert env.reset().tolist() == [[1, 1, 3, 0, 0, 0, 1]]
    assert held(env, 0.5, 3)[:, 0].tolist() == [[x, x, x + 2, 0, 0, 0, 1] for x in (1.5, 2, 1.5)]
    state, expected = env.state_dict(), env.rollout(3)
    env.load_state_dict(state)
    assert_same(env.rollout(3), expected)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_sensors_are_read_by_name_and_forces_exist_from_the_first_observation(engine):
    task = rail(
        sensors="""<jointpos name="place" joint="x"/>
            <framepos name="imu" objtype="site" objname="imu"/>""",
        reset=lambda self, sim: sf.Start(sim.qpos + 1, ctrl=sim.ctrl + 2),
        observe=lambda self, sim, memory: (
            sim.sensor("imu"),
            sim.sensor("place"),
            sim.cacc[:, 1, 3:],
        ),
    )
    expected = [[1.0, 0, 0]], [[1.0]], [[2, 0, 9.81]]
    close(sf.make(task, engine=engine).reset(), tuple(map(torch.tensor, expected)))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"observe": lambda self, sim, memory: sim.sensor("plaec")}, "Did you mean 'place'"),
        ({"reset": lambda self, sim: sf.Start(sim.qpos, act=sim.qpos)}, r"act of shape \(2, 1\)"),
        (
            {"control": lambda self, sim, memory, u: sf.Control(u, mocap_pos=sim.xpos[:, 0])},
            r"mocap_pos of shape \(2, 3\).*\(2, 1, 3\)",
        ),
    ],
)
def test_a_wrong_name_or_shape_fails_in_make(members, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(rail(sensors='<jointpos name="place" joint="x"/>', bodies=TARGET, **members))


def test_a_delayed_motor_acts_late_and_until_then_as_the_start_says():
    def speeds(**members):
        task = rail('<motor joint="x" delay="0.05" nsample="6"/>', **members)
        env = sf.make(task, engine="native", max_episode_steps=7)
        first, second = held(env, 1.0, 14)[:, 0, 1].view(2, 7)
        assert_same(first, second)
        return first * 100

    close(speeds(), torch.tensor([0.0, 0, 0, 0, 0, 1, 2]))
    braking = speeds(reset=lambda self, sim: sf.Start(sim.qpos, ctrl=sim.ctrl - 1))
    close(braking, torch.tensor([-1.0, -2, -3, -4, -5, -4, -3]))


@pytest.mark.parametrize(
    ("actuator", "action"),
    [
        ('position joint="x" kp="50" gear="2"', 2.0),
        ('general joint="x" gainprm="25" biastype="affine" biasprm="0 -50"', 2.0),
        ('pid joint="x" kp="50" input="pos vel"', (1.0, 0.0)),
    ],
)
def test_a_delayed_servo_holds_the_start_pose_with_no_start_control(actuator, action):
    env = sf.make(rail(f'<{actuator} delay="0.03" nsample="4"/>'), engine="native")
    assert held(env, action, 6)[:, 0].tolist() == [[1, 0]] * 6


@pytest.mark.parametrize("chart", ["expmap", "quat"])
def test_a_delayed_orientation_servo_holds_the_start_pose(chart):
    task = rail(
        f'<orientation joint="ball" kp="5" input="{chart}" delay="0.03" nsample="4"/>',
        bodies='<body><joint name="ball" type="ball"/><geom size="0.1"/></body>',
        reset=lambda self, sim: sf.Start(sim.qpos * 0 + [0, 0.8, 0, 0.6, 0]),
        observe=lambda self, sim, memory: sim.qvel,
    )
    env = sf.make(task, engine="native")
    speeds = held(env, np.eye(env.action_space.shape[0])[0], 4).abs().amax((1, 2))
    assert speeds[:3].max() < 1e-9 and speeds[3] > 0.01


@pytest.mark.slow
def test_a_delay_does_not_jolt_a_quadruped_that_holds_its_pose():
    spec = mujoco.MjSpec.from_file(str(barkour_v0._packaged_model()))
    for actuator in spec.actuators:
        actuator.nsample = 12
    model = spec.compile()
    pose = model.key("standing").qpos
    hold = pose[model.jnt_qposadr[model.actuator_trnid[:, 0]]]

    def speeds(delay, given=False):
        def reset(self, sim):
            return sf.Start(sim.qpos * 0 + pose, ctrl=sim.ctrl + hold if given else None)

        task = rail(reset=reset, substeps=10)
        task.model, model.actuator_delay = model, delay
        return held(sf.make(task, engine="native"), hold, 1)

    close(speeds(0.015), speeds(0))
    close(speeds(0.015, given=True), speeds(0))


def test_delayed_and_slow_sensors_start_full_of_the_first_reading_of_the_drawn_model():
    task = rail(
        '<motor joint="x" delay="0.02" nsample="3"/>',
        sensors="""<jointpos name="late" joint="x" delay="0.03" nsample="4"/>
            <jointpos name="rare" joint="x" interval="0.03 -0.01" nsample="2"/>
            <framelinacc name="feel" objtype="site" objname="imu" delay="0.03" nsample="4"/>""",
        reset=lambda self, sim: sf.Start(sim.qpos + 1, sim.qvel + 1, ctrl=sim.ctrl + 3),
        observe=lambda self, sim, memory: sim.sensordata[:, :3],
    )
    env = sf.make(task, 2, engine="native", randomize={"body_mass": sf.Scale(1, 3)}, seed=0)
    readings, push = env.rollout(7).obs, 3 / env.drawn()["body_mass"][:, 1]
    close(readings[:3], torch.stack([torch.ones(2), torch.ones(2), push], 1).expand(3, 2, 3))
    assert (readings[4, :, 0] == 1).all() and (readings[5, :, 0] > 1).all()
    assert (readings[3, :, 1] > 1).all() and (readings[3, :, 1] == readings[5, :, 1]).all()
    resumes_exactly(task, "native")


def test_a_task_that_keeps_state_on_itself_is_refused():
    def counting(self, sim, memory, action):
        self.seen.append(sim.size)
        return sf.Outcome(sim.qvel[:, 0])

    with pytest.raises(sf.ConfigError, match=r"change self\.seen.*in its memory"):
        sf.make(rail(reward=counting, seen=[]), engine="native")


@pytest.mark.parametrize("after", [0, 1], ids=["at once", "later"])
@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.body_mass.__setitem__(1, 100),
        lambda model: model.body_mass.__imul__(2),
        lambda model: model.body("cart").mass.fill(100),
        lambda model: model.opt.gravity.fill(0),
        lambda model: setattr(model.body("cart"), "mass", 100),
        lambda model: setattr(model.opt, "timestep", 1),
        lambda model: setattr(model, "body_mass", [0, 100]),
    ],
)
def test_a_task_that_writes_to_its_model_is_refused(write, after):
    def control(self, sim, memory, action):
        assert mujoco.mj_name2id(sim.model, mujoco.mjtObj.mjOBJ_BODY, "cart") == 1
        if sim.time[0] >= after:
            write(sim.model)
        return sf.Control(action)

    with pytest.raises(ValueError, match="read-only|use randomize" if after else "use randomize"):
        sf.make(rail(control=control, substeps=100), engine="native").rollout(2 * after + 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_task_that_writes_to_its_own_model_is_refused(compiled):
    def reset(self, sim):
        self.model.body("cart").pos[2] = 1
        return sf.Start(sim.qpos)

    task = rail(reset=reset)
    task.model = task.model.compile() if compiled else task.model
    with pytest.raises(sf.ConfigError, match=r"write to its model.*use randomize"):
        sf.make(task, engine="native")


def test_a_deployment_that_cannot_be_exported_is_refused():
    with pytest.raises(sf.ConfigError, match="deployment cannot be exported"):
        sf.make(rail(deployment={"filter": print}), engine="native")


@pytest.mark.parametrize(
    ("field", "flags"), [("sensordata", '<flag sensor="disable"/>'), ("qH", "")]
)
def test_a_field_that_is_never_computed_is_refused(field, flags):
    def observe(self, sim, memory):
        return getattr(sim, field)

    with pytest.raises(sf.ConfigError, match=f"sim.{field}, which MuJoCo never computes"):
        sf.make(
            rail(sensors='<jointpos joint="x"/>', flags=flags, observe=observe), engine="native"
        )


def test_a_task_that_writes_to_its_action_gets_it_afresh_in_an_action_repeat():
    def control(self, sim, memory, action):
        action *= 2
        return sf.Control(action)

    env = sf.make(rail(control=control), engine="native", action_repeat=3)
    close(held(env, 1.0, 1)[0, 0, 1], torch.tensor(0.06))


def test_a_control_that_is_nan_counts_as_divergence():
    task = rail(control=lambda self, sim, memory, action: sf.Control(sim.xp.sqrt(action)))
    env = sf.make(task, 2, engine="native")
    env.reset()
    with pytest.warns(sf.SurefootWarning, match="diverged"):
        assert env.step([[1.0], [-1.0]]).info["diverged"].tolist() == [False, True]


def test_a_slot_starts_as_a_new_one_would_whatever_it_and_its_neighbours_did():
    task = rail(
        '<intvelocity joint="x" kp="9" actrange="-9 9" delay="0.02" nsample="3"/>',
        sensors='<framelinacc objtype="site" objname="imu" delay="0.02" nsample="3"/>',
        bodies=TARGET,
        reset=lambda self, sim: sf.Start(sim.qpos),
        control=lambda self, sim, memory, u: sf.Control(
            u, sim.xfrc_applied + 1, mocap_pos=sim.mocap_pos + 1
        ),
        observe=lambda self, sim, memory: tuple(
            getattr(sim, name).reshape(sim.size, -1)
            for name in ("time", "act", "ctrl", "xpos", "sensordata", "qacc", "cacc", "history")
        ),
    )
    used, new = (sf.make(task, size, engine="native", workers=1) for size in (3, 1))
    used.rollout(9)
    first = used.reset(mask=torch.tensor([False, True, False]))
    assert_same(sf.tree.map(lambda x: x[1:2], first), new.reset())
    assert_same(sf.tree.map(lambda x: x[:, 1:2], held(used, 0.5, 5)), held(new, 0.5, 5))


@pytest.mark.parametrize(
    ("saved", "loading", "message"),
    [
        ({"randomize": {"body_mass": sf.Scale(1, 2)}}, {}, "drawn/body_mass"),
        ({}, {"randomize": {"body_mass": sf.Scale(1, 2)}}, "drawn/body_mass is missing"),
        ({"source": rail(bodies=TARGET)}, {}, "its state is"),
        ({"source": "Hopper-v5"}, {}, "its obs is"),
    ],
)
def test_the_state_of_an_env_built_otherwise_is_refused(saved, loading, message):
    env, other = (sf.make(**{"source": rail(), **x}, engine="native") for x in (saved, loading))
    env.reset()
    with pytest.raises(sf.CheckpointError, match=message):
        other.load_state_dict(env.state_dict())
