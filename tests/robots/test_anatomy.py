"""What a Joystick works out from a model, and what it says when it cannot."""

import mujoco
import numpy as np
import pytest
import torch
from helpers import assert_same
from legged import PAWS, Dog, quadruped, walker

import surefoot as sf
from surefoot.robots import Joystick


def idle(task, steps=50, **options):
    with sf.make(task, 2, seed=0, **options) as env:
        return env.rollout(steps, lambda obs: torch.zeros(2, *env.action_space.shape))


def test_straight_legs_are_bent_into_a_stance_that_holds():
    dog = Dog(command=(0, 0, 0))
    knee = -2 * np.arccos(0.7 * 0.42 / 0.4)
    np.testing.assert_allclose(dog.servos.pose[[0, 2]], [0, knee], atol=0.02)
    data = mujoco.MjData(dog.model)
    data.qpos = dog.model.key("standing").qpos
    mujoco.mj_forward(dog.model, data)
    feet = np.mean([data.geom(paw).xpos for paw in PAWS], 0)
    np.testing.assert_allclose(feet[:2], data.body("trunk").subtree_com[:2], atol=0.01)
    assert dog.height == pytest.approx(0.7 * 0.42 + 0.02, abs=0.001)
    rollout = idle(dog, 100)
    assert not rollout.done.any()
    assert rollout.info["velocity_error"][-1].max() < 0.03
    assert rollout.info["reward/height"][-1].min() > -0.01  # it does not sag


def test_torque_motors_and_position_servos_are_driven_alike():
    motors, servos = (Dog(model=quadruped(actuator=x), kp="estimate") for x in ("motor", "servo"))
    assert motors.servos.max_torque.tolist() == [25] * 12
    assert_same(idle(motors).obs, idle(servos).obs)


def test_a_robot_of_four_times_the_size_gets_a_gait_commands_and_forces_to_match():
    small, large = Dog(), Dog(model=quadruped(size=4))
    assert len(large.gait.clock) == pytest.approx(2 * len(small.gait.clock), abs=2)
    assert large.step_height == pytest.approx(4 * small.step_height, rel=0.01)
    np.testing.assert_allclose(large.command_range, small.command_range * [2, 2, 0.5], rtol=0.01)
    assert large.push == pytest.approx(4**3 * small.push)
    np.testing.assert_allclose(large.servos.kp, 4**4 * small.servos.kp, rtol=0.01)


def test_legs_that_cannot_move_sideways_are_not_told_to():
    pitching = Dog(motors=[f"{paw}_{joint}" for paw in PAWS for joint in ("hip", "knee")])
    np.testing.assert_allclose(pitching.command_range, Dog().command_range * [1, 0, 1], rtol=0.01)
    assert "sideways 0 to 0 m/s" in str(pitching)


@pytest.mark.slow
def test_a_robot_that_faces_along_y_is_the_same_once_that_is_said():
    sideways = quadruped(turn=np.pi / 2)
    with pytest.raises(sf.ConfigError, match='Pass forward="y"'):
        Dog(model=sideways)
    found, expected = idle(Dog(model=sideways, forward="y"), 10), idle(Dog(), 10)
    torch.testing.assert_close(found.obs, expected.obs, atol=1e-3, rtol=0)


def test_a_trunk_whose_own_axes_are_turned_senses_as_any_other():
    spec = quadruped()
    trunk, turn = spec.body("trunk"), np.array([0.5, 0.5, 0.5, 0.5])
    frame = trunk.add_frame(quat=turn * [1, -1, -1, -1])
    trunk.alt.type, trunk.quat = mujoco.mjtOrientation.mjORIENTATION_QUAT, turn
    for part in [*trunk.bodies, *trunk.geoms]:
        part.set_frame(frame)
    torch.testing.assert_close(
        idle(Dog(model=spec), 10).obs, idle(Dog(), 10).obs, atol=1e-3, rtol=0
    )


def test_fast_physics_welds_what_is_held_where_it_stands_and_keeps_the_spaces():
    fast, full = (walker(physics=kind, pose={"arm": 0.5}) for kind in ("fast", "full"))
    assert (fast.model.nv, full.model.nv) == (6 + 10, 6 + 10 + 2 + 6)
    assert fast.held.joints == ["arm", "hand"]
    assert (fast.substeps, full.substeps, full.model.opt.timestep) == (3, 10, 0.002)
    assert np.count_nonzero(fast.model.geom_contype) == 8  # the corners of two flat feet
    assert fast.model.sensor("knee_torque").id == 0 and full.model.nsensor == 4
    with sf.make(fast) as a, sf.make(full) as b:
        assert (a.observation_space, a.action_space) == (b.observation_space, b.action_space)
        assert_same(a.reset(seed=0)["state"], b.reset(seed=0)["state"])
        hands = [env.mujoco()[1].body("hand").xpos for env in (a, b)]
        np.testing.assert_allclose(*hands, atol=1e-9)


def test_a_bipeds_knees_bend_forward_and_its_soles_stay_level():
    task = walker()
    pose = dict(zip(task.servos.joints, task.servos.pose, strict=True))
    assert pose["left_knee"] == pytest.approx(2 * np.arccos(0.95), abs=0.02)
    assert pose["left_hip"] + pose["left_knee"] + pose["left_ankle"] == pytest.approx(0, abs=1e-3)


def test_what_is_given_wins():
    dog = Dog(kp=50, kd={"FL_knee": 3, "FR_knee": 3}, max_torque=20, stride=0.4, height=0.25)
    assert (dog.servos.kp.tolist(), dog.servos.max_torque.tolist()) == ([50] * 12, [20] * 12)
    assert (dog.servos.kd[2], len(dog.gait.clock), dog.height) == (3, 20, 0.25)
    np.testing.assert_array_equal(dog.model.actuator_biasprm[2, :3], [0, -50, -3])
    assert walker(motors=["arm", *walker().servos.joints]).action_space.shape == (11,)
    assert "a stride of 0.40 s" in str(dog) and "FL_knee" in str(dog)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feet": ["FL", "FR", "HL", "RR"]}, "no geom, site or body 'RR'.*FL, FR, HL, HR, FL_shin"),
        ({"feet": PAWS[:3]}, "two, four or six feet, not on 3"),
        ({"feet": ["FL", "FL_shin"]}, "one foot on each leg"),
        ({"feet": ["FL", "floor"]}, "not on one robot"),
        ({"feet": ["FL", "FR"]}, "no way to stand"),
        ({"model": quadruped(root='<joint type="slide"/>')}, "no free joint: other joints"),
        ({"model": quadruped(actuator=None)}, "no motors.*max_torque"),
        ({"model": "missing.xml"}, "Cannot load missing.xml"),
        ({"model": quadruped().compile()}, "not MjModel"),
        ({"trunk": "FL_thigh"}, "carries the feet is 'trunk'"),
        ({"pose": {"FL_hip": 1.5}}, "no way to stand.*differ in height.*pose="),
        ({"pose": {f"{x}_hip": 2 for x in PAWS}}, "no way to stand.*not below"),
        ({"pose": {"FL_knee": -90}}, "outside its range.*radians"),
        ({"pose": "home"}, "no keyframe 'home'"),
        ({"max_torque": 0.5}, "no way to stand.*needs .* N m"),
        ({"kp": {"knee": 3}}, "kp names 'knee'.*FL_roll"),
        ({"kp": "stiff"}, "kp must be a number"),
        ({"kd": -1}, "must not be negative"),
        ({"motors": ["FL_hip", "tail"]}, "motors is.*Choose from"),
        ({"rewards": {"tlit": 1}}, "no reward term 'tlit'.*tilt"),
        ({"command": (1, 0)}, r"\(forward, sideways, yaw\)"),
        ({"command_range": [[1, 0, 0], [0, 0, 0]]}, "lowest"),
        ({"physics": "slow"}, "'fast' or 'full'"),
        ({"latency": 20}, "latency must be at most 10"),
        ({"latency": (0.04, 0.02)}, "the lowest and the highest"),
    ],
)
def test_what_cannot_work_is_refused_with_a_cure(options, message):
    with pytest.raises(sf.ConfigError, match=message):
        Joystick(**{"model": quadruped(), "feet": PAWS} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mass", "height", "timestep"),
    [("Go1", 12.7, 0.29, 0.002), ("BarkourVB", 14.5, 0.28, 0.001), ("G1", 33.3, 0.76, 0.002)],
)
def test_the_shipped_robots(name, mass, height, timestep):
    with sf.make(f"surefoot/{name}", 2, randomize=True, env_kwargs={"physics": "full"}) as env:
        assert env.call("mass")[0] == pytest.approx(mass, abs=0.1)
        assert env.call("height")[0] == pytest.approx(height, abs=0.01)
        assert isinstance(env.call("mirror")[0], sf.Mirror)
        assert env.mujoco()[0].opt.timestep == timestep
        assert not env.rollout(10, lambda obs: torch.zeros(2, 12)).done.any()
    with sf.make(f"surefoot/{name}", 2, randomize=True, max_episode_steps=8) as env:
        sf.testing.check_env(env, 20)
