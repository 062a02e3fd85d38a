"""examples/deploy.py runs an exported Joystick policy as Surefoot does, without Surefoot."""

import dataclasses
import functools
import json
import runpy
import subprocess
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from legged import PAWS, urdf, walker

import surefoot as sf

EXAMPLE = Path(__file__).parents[2] / "examples/deploy.py"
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
def test_the_example_stands_a_urdf_on_a_floor():
    task = sf.robots.Joystick(urdf("pup.urdf"), PAWS, trunk="base", max_torque=20)
    robot = runpy.run_path(str(EXAMPLE))["Robot"]("pup.urdf", task.deployment)
    for _ in range(50):
        robot.drive(task.servos.pose + task.gait.standing)
    assert robot.trunk.qpos[2] == pytest.approx(task.height, rel=0.1)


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
