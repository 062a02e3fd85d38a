"""examples/deploy.py runs an exported Joystick policy as Surefoot does, without Surefoot."""

import dataclasses
import functools
import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import mujoco
import numpy as np
import pytest
import torch
import trimesh
from legged import PAWS, urdf, walker

import surefoot as sf

EXAMPLE = Path(__file__).parents[2] / "examples/deploy.py"
RELEASED = Path(__file__).parents[1] / "release/2774f38/deploy.py"
"""That release's example, which follows its manual."""
COMMAND = np.array([0.6, -0.1, 0.3])


def exported(task, path, recurrent=None, **options):
    """An agent whose actions are large and depend on all that it senses."""
    config = sf.PPOConfig(symmetry=True, actor_keys=["state"], n_steps=8, n_epochs=1)
    config = dataclasses.replace(config, recurrent=recurrent)
    agent = sf.PPO(sf.make(task, 4, seed=0, **options), config, seed=0).learn(64)
    with torch.no_grad():
        agent.policy.actor.head.weight.mul_(8)
    agent.save("agent.safetensors", training_state=False)
    sf.export(sf.load("agent.safetensors"), path)  # with no env to ask
    return agent


@pytest.fixture(scope="module")
def go1(tmp_path_factory):
    """Gives a Go1's agent and the path of its ONNX file, made once for each kind of memory."""

    @functools.cache
    def agent_and_path(recurrent):
        path = str(tmp_path_factory.mktemp("export") / "go1.onnx")
        return exported(sf.robots.Go1(), path, recurrent), path

    return agent_and_path


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_the_example_gives_the_same_actions_and_the_same_motion(recurrent, go1):
    class Settled(sf.robots.Go1):
        def reset(self, sim):
            start = super().reset(sim)
            start.qpos = np.tile(sim.model.key("standing").qpos, (sim.size, 1))
            start.memory["phase"] *= 0
            return start

    (agent, path), example = go1(recurrent), runpy.run_path(str(EXAMPLE))
    controller = example["Controller"](path)
    scene = str(sf.robots.menagerie("unitree_go1"))
    robot = example["Robot"](scene, controller.about)
    env = sf.make(Settled(physics="full", noise=0, command=COMMAND))
    obs, session = env.reset(), agent.session()
    for _ in range(40):
        action = session(obs)
        robot.drive(controller.targets(COMMAND, *robot.sense()))
        np.testing.assert_allclose(controller.action, action[0], atol=1e-3)
        obs = env.step(action).obs
    assert np.abs(controller.action).max() > 0.05 and robot.data.qpos[0] > 0.05
    np.testing.assert_allclose(robot.data.qpos, env.mujoco()[1].qpos, atol=1e-3)


@pytest.mark.slow
def test_the_example_needs_neither_surefoot_nor_pytorch(go1):
    (_, path), scene = go1(None), str(sf.robots.menagerie("unitree_go1"))
    alone = "import runpy, sys; sys.modules.update(surefoot=None, torch=None); "
    alone += "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", alone, EXAMPLE, path, scene, "--seconds=0.5"]
    assert "After 0.5 s" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_the_program_of_a_release_runs_todays_export(go1):
    (_, path), spec = go1(None), mujoco.MjSpec.from_file(str(sf.robots.menagerie("unitree_go1")))
    then, now = (runpy.run_path(str(file)) for file in (RELEASED, EXAMPLE))
    theirs, ours = then["Controller"](path), now["Controller"](path)
    for joint in spec.joints:  # like a real one, it leaves the damping to its servos
        joint.damping[0] = 0
    with mock.patch.object(mujoco.MjSpec, "from_file", lambda _: spec):
        robot = then["Robot"]("go1.xml", theirs.about)
    for command in [COMMAND] * 40 + [np.zeros(3)] * 60:
        targets = theirs.targets(command, *robot.sense())
        np.testing.assert_allclose(targets, ours.targets(command, *robot.sense()), atol=1e-6)
        robot.drive(targets)
    assert robot.data.qpos[0] > 0.1
    assert robot.data.qpos[2] == pytest.approx(theirs.about["height"], rel=0.2)


def pup(latency=0.0, **changes):
    """The example's robot, from a URDF with the flaws of a published one."""
    Path("pup/urdf").mkdir(parents=True, exist_ok=True)
    trimesh.creation.box([0.4, 0.12, 0.08]).export("pup/trunk.stl")
    flaws = """<link name="root"><inertial><mass value="1e-6"/>
        <inertia ixx="1e-6" iyy="1e-6" izz="1e-6" ixy="1e-6" ixz="1e-6" iyz="1e-6"/></inertial>
        <visual><geometry><mesh filename="package://pup/gone.dae"/></geometry></visual></link>
      <link name="bag"><collision><geometry><mesh filename="package://pup/trunk.stl"/></geometry>
        </collision></link>
      <joint name="a" type="fixed"><parent link="root"/><child link="base"/></joint>
      <joint name="b" type="fixed"><parent link="base"/><child link="bag"/></joint></robot>"""
    about = sf.robots.Joystick(file := urdf(Path("pup/urdf/pup.urdf"))).deployment
    file.write_text(file.read_text().replace("</robot>", flaws))
    about |= {name: [value] * 12 for name, value in changes.items()}
    return runpy.run_path(str(EXAMPLE))["Robot"](str(file), about, latency), about


def test_the_example_stands_a_makers_urdf_on_a_floor():
    robot, about = pup()
    for _ in range(50):
        robot.drive(np.add(about["default_pose"], about["gait"]["standing"]))
    assert robot.model.body_mass.sum() == pytest.approx(10.4, abs=1e-3)
    assert robot.model.dof_armature[robot.speeds].tolist() == about["armature"]
    assert robot.trunk.qpos[2] == pytest.approx(about["height"], rel=0.1)


def test_the_examples_targets_arrive_late():
    (robot, about), torques = pup(latency=0.03, kp=10, kd=0, armature=1e6), []
    robot.trunk.qpos[2] += 1  # in free fall, where nothing else turns a joint
    for _ in range(2):
        robot.drive(np.add(about["default_pose"], 0.5))
        torques.append(robot.data.qfrc_applied[robot.speeds])
    np.testing.assert_allclose(torques, [[0] * 12, [5] * 12], atol=1e-3)
    speeds = robot.data.qvel[robot.speeds]  # after 10 ms of that torque
    assert np.median(speeds) == pytest.approx(5 * 0.01 / 1e6, rel=0.01)


@pytest.mark.parametrize(
    ("error", "speed", "max_speed", "torque"),
    [(1, 0, 4, 6), (-1, 0, 4, -2), (1, 5, 4, 0), (-1, 5, 4, -2), (1, 5, None, 6)],
)
def test_the_examples_servos_keep_their_limits(error, speed, max_speed, torque):
    robot, about = pup(kp=50, kd=0, armature=1e6, min_torque=-2, max_torque=6, max_speed=max_speed)
    robot.data.qvel[robot.speeds] = speed
    robot.drive(np.add(about["default_pose"], error))
    assert robot.data.qfrc_applied[robot.speeds].tolist() == [torque] * 12


@pytest.mark.slow
def test_an_export_describes_the_robot_of_the_training_and_names_none_of_its_files(tmp_path):
    file, ground = tmp_path / "secret_pup.urdf", tmp_path / "secret_ground.npy"
    np.save(ground, np.zeros((40, 40)))
    task = sf.robots.Joystick(
        urdf(str(file)), PAWS, trunk="base", max_torque=20, terrain=str(ground)
    )
    env = sf.make(task, 2)
    env.set_attr("action_scale", 0.123)
    sf.PPO(env, sf.PPOConfig(n_steps=4, n_epochs=1, compile=False)).learn(8).save("a.safetensors")
    file.unlink()
    path, notes = sf.export(sf.load("a.safetensors"), "a.pt2"), {"surefoot": ""}
    torch.export.load(path, extra_files=notes)
    about = json.loads(notes["surefoot"])
    assert about["joints"] == list(task.servos.joints) and about["action_scale"] == 0.123
    assert b"secret" not in path.read_bytes()


@pytest.mark.slow
def test_a_program_holds_the_same_description_with_held_joints_and_repeats():
    task = walker()
    exported(task, "walker.pt2", action_repeat=2)
    notes = {"surefoot": ""}
    torch.export.load("walker.pt2", extra_files=notes)
    about = json.loads(notes["surefoot"])
    assert (about["action_repeat"], about["control_period"]) == (2, 0.02)
    assert about["held"]["joints"] == ["arm", "hand"]
    driven = task.model.actuator_trnid[:, 0]
    assert about["joints"] == [
        mujoco.mj_id2name(task.model, mujoco.mjtObj.mjOBJ_JOINT, x) for x in driven
    ]
    assert about["kp"] == task.model.actuator_gainprm[:, 0].tolist()
    size = sf.make(task).observation_space["state"].shape[0]
    assert sum(part["size"] for part in about["observation"]) == size
