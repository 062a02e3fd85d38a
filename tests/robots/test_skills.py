"""`Imitate`, `GetUp` and `Lift`, on small robots."""

import runpy
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from helpers import zeros
from legged import Dog, biped, quadruped, quadruped_xml, rocking

import surefoot as sf
from surefoot.cli.main import main
from surefoot.robots import GetUp, Imitate, Lift

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.takes_simd


def gantry(scenery="", opening=0.04):
    """Three slides and a wrist carry two fingers, which one tendon closes."""
    fingers = "".join(
        f"""<body name="{name}" pos="0 {side * (opening + 0.005)} -0.05">
          <joint name="{name}" axis="0 {-side} 0" range="0 0.04" armature="0.05"/>
          <geom type="box" size="0.01 0.005 0.03"/></body>"""
        for name, side in (("left", 1), ("right", -1))
    )
    servos = "".join(
        f'<position joint="{x}" kp="2000" kv="150" forcerange="-80 80"/>' for x in "xyz"
    )
    return mujoco.MjSpec.from_string(f"""<mujoco model="gantry"><option integrator="implicitfast"/>
      <default><joint type="slide" armature="0.2"/></default>
      <worldbody>{scenery}<body name="base"><body name="carriage" pos="0.4 0 0.4">
        <joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/><joint name="z" axis="0 0 1"/>
        <geom size="0.03"/><body name="hand" pos="0 0 -0.08">
          <joint name="wrist" type="hinge" armature="0.02"/>
          <geom type="box" size="0.015 0.06 0.015"/>{fingers}</body></body></body></worldbody>
      <tendon><fixed name="grip"><joint joint="left" coef="0.5"/><joint joint="right" coef="0.5"/>
      </fixed></tendon><equality><joint joint1="left" joint2="right"/></equality>
      <actuator>{servos}<position joint="wrist" kp="20" kv="1" forcerange="-5 5"/>
        <position tendon="grip" kp="200" kv="10" forcerange="-20 20"/></actuator></mujoco>""")


def dancer(**options):
    return Imitate(quadruped(), rocking(), 30, **options)


def learnt(task, steps, episodes=32, **settings):
    """Its scores before and after, as `surefoot eval` would give them."""
    agent = sf.build("ppo", task, seed=0, steps=steps, randomize=True, workers=1, **settings)
    options = {"engine": "native", "randomize": True, "env_kwargs": dict(task.scoring)}
    env = sf.make(task, episodes, workers=1, **options)
    return sf.evaluate(agent, env, episodes), sf.evaluate(agent.learn(steps), env, episodes)


@pytest.mark.parametrize("engine", ["native", "simd"])
def test_the_end_of_a_clip_is_a_success_and_no_fall(engine):
    env = sf.make(dancer(start=1.5), 2, engine=engine)
    result = sf.evaluate(lambda obs: zeros(env), env, 2)
    assert (result.lengths, result.success_rate, result.terminated) == ([25, 25], 1, 0)
    assert 0 < result.info["body_error"] < 0.03


def test_a_robot_that_strays_from_its_clip_fails():
    env = sf.make(dancer(), 64, engine="native", seed=0)
    wild = torch.tensor([1.0, 1, 1] * 4).expand(64, 12)
    rollout = env.rollout(200, lambda obs: wild)
    assert rollout.terminated.sum() > 64 and not rollout.info["success"][rollout.terminated].any()


def test_body_error_is_the_mean_distance_of_the_links_about_the_trunk():
    task = dancer(start=0, physics="full")
    env = sf.make(task, engine="native", seed=0)
    error = env.rollout(30, lambda obs: zeros(env) + 0.05).info["body_error"][-1, 0]
    links = env.mujoco()[1].xpos[1:10] - task.clip.xpos[30, 1:10]
    assert error == pytest.approx(np.linalg.norm(links[1:] - links[0], axis=1).mean(), abs=1e-3)


def test_the_ghost_is_the_clip_beside_the_robot():
    task = dancer(start=0)
    env = sf.make(task, engine="native", seed=0)
    env.rollout(20, lambda obs: zeros(env))
    (model, data), clip = env.mujoco(), mujoco.MjData(plain := quadruped().compile())
    clip.qpos = rocking()[12]
    mujoco.mj_kinematics(plain, clip)
    ghost = data.geom_xpos[model.body_mocapid[model.geom_bodyid] >= 0]
    np.testing.assert_allclose(ghost - ghost[0], clip.geom_xpos[1:] - clip.geom_xpos[1], atol=1e-6)
    assert np.linalg.norm(ghost[0] - data.qpos[:3]) == pytest.approx(task.height, abs=0.03)


@pytest.mark.slow
def test_the_example_plays_an_exported_clip_as_surefoot_does(monkeypatch):
    np.savetxt("clip.csv", rocking()[:, [0, 1, 2, 4, 5, 6, 3, *range(7, 19)]], delimiter=",")
    Path("mine.py").write_text(
        "import surefoot as sf\ntask = sf.robots.Imitate('dog.xml', 'clip.csv', 30)"
    )
    Path("dog.xml").write_text(quadruped_xml())
    small = ["--num-envs=4", "--steps=128", "--normalizer-steps=0", "--quiet", "--out=run"]
    assert main(["train", "ppo", "mine.py:task", *small]) == 0
    assert main(["eval", "run", "--episodes=1"]) == main(["export", "run"]) == 0
    monkeypatch.syspath_prepend(EXAMPLES)
    example, agent = runpy.run_path(str(EXAMPLES / "play_clip.py")), sf.load("run")
    env = sf.make(dancer(start=0, noise=0), engine="native", seed=0)
    player, obs = example["Player"]("run/policy.onnx"), env.reset()
    for row in range(40):
        data, action = env.mujoco()[1], agent.predict(obs)
        state = data.qvel[3:6], data.xmat[1].reshape(3, 3), data.qpos[7:], data.qvel[6:]
        targets, obs = player.targets(row, *state), env.step(action).obs
        np.testing.assert_allclose(player.action, action[0], atol=1e-4)
        np.testing.assert_allclose(targets, env.mujoco()[1].ctrl, atol=1e-4)
    assert max(example["play"]("run/policy.onnx", "dog.xml")) < 0.3


@pytest.mark.slow
def test_a_robot_learns_to_keep_to_its_clip_on_soft_servos():
    before, after = learnt(dancer(kp=15, push=0), 300_000, num_envs=256, batch_size=1024)
    assert after.success_rate > 0.9
    assert after.info["body_error"] < 0.6 * before.info["body_error"]


def test_a_task_takes_over_another_robots_arguments():
    assert GetUp(Dog(kp=17, stride=0.4)).servos.kp.tolist() == [17] * 12


@pytest.mark.parametrize("physics", ["fast", "full"])
def test_a_fallen_robot_lies_on_the_ground_any_way_up_and_has_not_succeeded(physics):
    env = sf.make(GetUp(quadruped(), physics=physics), 32, engine="native", seed=0)
    rollout = env.rollout(20, lambda obs: zeros(env) + 1)
    down = rollout.final_obs["privileged"][-1, :, 5]
    assert down.min() < -0.7 and down.max() > 0.7 and rollout.info["success"][-1].sum() <= 2
    assert all(env.mujoco(slot)[1].xpos[1:, 2].min() > 0 for slot in range(32))


def test_the_export_of_getting_up_gives_the_same_gentle_targets():
    task = GetUp(quadruped(), noise=0)
    about, env = task.deployment, sf.make(task, engine="native", seed=0)
    env.rollout(25, lambda obs: zeros(env))
    angles, action = env.mujoco()[1].qpos[7:], np.linspace(-1, 1, 12)
    env.step(torch.tensor(action[None], dtype=torch.float32))
    wanted = np.add(about["default_pose"], about["standing"]) + about["action_scale"] * action
    targets = wanted.clip(angles - about["max_lead"], angles + about["max_lead"])
    np.testing.assert_allclose(env.mujoco()[1].ctrl, targets, atol=1e-6)
    assert "relative" not in about and not np.array_equal(targets, wanted)


@pytest.mark.slow
def test_a_robot_learns_to_get_up():
    before, after = learnt(GetUp(quadruped()), 800_000)
    assert after.success_rate > 0.4 and before.success_rate < 0.1


TABLE = '<geom type="box" size="0.3 0.3 0.025" pos="0.4 0 0.025"/>'


@pytest.mark.parametrize("physics", ["fast", "full"])
@pytest.mark.parametrize(("friction", "holds"), [(1, True), (0.02, False)])
def test_only_friction_holds_the_cube(physics, friction, holds):
    task = Lift(gantry(TABLE), physics=physics, practice=1, friction=friction, latency=0)
    env = sf.make(task, engine="native", seed=0, randomize=True)
    env.rollout(25, lambda obs: torch.tensor([[0, 0, 0.2, 0, 1.0]]))
    height = env.mujoco()[1].xpos[task.cube, 2]
    assert height > 0.15 if holds else height == pytest.approx(0.07, abs=0.003)


def test_scoring_starts_with_the_cube_on_the_table_and_the_goal_above_it():
    task = Lift(gantry())
    env = sf.make(task, 64, engine="native", seed=0, env_kwargs=dict(task.scoring))
    env.reset()
    cubes, goals = np.array([env.mujoco(x)[1].xpos[-2:] for x in range(64)]).swapaxes(0, 1)
    np.testing.assert_allclose(np.ptp(cubes, axis=0), [0.28, 0.28, 0], atol=0.02)
    assert cubes[0, 2] == pytest.approx(0.02) and 0.1 < goals[:, 2].min() < 0.14


@pytest.mark.parametrize(
    ("cause", "robot", "options"),
    [
        ("two fingers", quadruped, {}),
        ("two fingers", gantry, {"fingers": ["left", "thumb"]}),
        ("gripper is open", lambda: gantry(opening=0.01), {}),
        ("no level table", lambda: gantry(TABLE), {"centre": (0.7, 0)}),
    ],
)
def test_an_arm_that_cannot_lift_the_cube_is_refused(cause, robot, options):
    with pytest.raises(sf.ConfigError, match=cause):
        Lift(robot(), **options)


@pytest.mark.slow
def test_an_arm_learns_to_lift():
    before, after = learnt(Lift(gantry()), 800_000)
    assert after.success_rate > 0.3 and before.success_rate == 0


def test_a_robot_whose_joints_have_no_ranges_falls_with_no_part_within_another():
    env = sf.make(GetUp(biped(), physics="full"), 32, engine="native", seed=0)
    env.reset()
    assert all(env.mujoco(slot)[1].contact.dist.min(initial=0) > -0.002 for slot in range(32))
