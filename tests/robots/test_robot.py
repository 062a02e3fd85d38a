"""What every robot's task shares: delays, terms of the user's own, the mirror and the export."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from legged import Dog, quadruped

import surefoot as sf
from surefoot.robots import Joystick, Legged, Robot

ARM = """<mujoco model="arm"><default><joint axis="0 1 0" armature="0.01"/></default><worldbody>
  <body><joint name="shoulder"/><geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.3"/>
    <body pos="0 0 -0.3"><joint name="elbow"/>
      <geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.3"/></body></body></worldbody>
  <actuator><motor joint="shoulder" ctrlrange="-9 9"/><motor joint="elbow" ctrlrange="-9 9"/>
  </actuator></mujoco>"""


def arm(**options):
    return Robot(mujoco.MjSpec.from_string(ARM), **options)


def targets_after_a_step(task, slots=1, **options):
    """`[steps, slots]`: how much of a step in its actions has reached the first servo."""
    told = {"told": lambda robot: robot.sim.ctrl[:, 0]}
    env = sf.make(task(rewards=told, encoder_offset=0), slots, seed=0, **options)
    rollout = env.rollout(5, lambda obs: torch.ones(slots, 2))
    return rollout.info["reward/told"].numpy() / 0.5


@pytest.mark.parametrize(
    ("latency", "shares"),
    [(0, [1, 1, 1, 1, 1]), (0.02, [0, 1, 1, 1, 1]), (0.05, [0, 0, 0.5, 1, 1])],
)
def test_an_action_arrives_after_its_delay(latency, shares):
    found = targets_after_a_step(lambda **more: arm(latency=(latency, latency), **more))
    np.testing.assert_allclose(found[:, 0], shares, atol=1e-6)


@pytest.mark.parametrize(("given", "ends"), [({}, (0, 20)), ({"latency": (0.03, 0.08)}, (30, 80))])
def test_each_randomized_episode_draws_its_delay(given, ends):
    found = targets_after_a_step(lambda **more: arm(**given, **more), 200, randomize=True)
    delays = 20 * (1 - found).sum(0)
    np.testing.assert_allclose([delays.min(), delays.max()], ends, atol=1)


def test_a_robot_with_no_legs_learns_a_task_that_is_given_as_terms():
    def reach(robot):
        return -robot.xp.abs(robot.angles - 0.3).sum(1)

    env = sf.make(arm(rewards={"reach": reach}), 16, max_episode_steps=30, seed=0)
    config = sf.PPOConfig(n_steps=32, batch_size=128, learning_rate=3e-3, compile=False)
    agent = sf.PPO(env, config, seed=0).learn(15_000)
    assert sf.evaluate(agent, env, 16).info["reward/reach"] > -0.2


def test_a_task_takes_the_arguments_of_the_robot_that_it_is_built_on():
    task = Joystick(Legged(quadruped(), kp=31, push=5, latency=0.06), latency=0.04)
    assert (task.servos.kp[0], task.push, task.latency) == (31, 5, (0, 0.04))
    assert task.with_options(physics="full").servos.kp[0] == 31


def test_an_unknown_argument_is_named():
    with pytest.raises(sf.ConfigError, match="latancy"):
        sf.make(Dog, env_kwargs={"latancy": 0.01})


def velocity(robot):
    """The trunk's velocity, from a camera."""
    return robot.velocity


class Sensing(Dog):
    def observe(self, sim, memory):
        obs = super().observe(sim, memory)
        more = sim.site_xpos[:, self.sole_sites, 2]
        return obs | {"state": sim.xp.concatenate([obs["state"], more], 1)}


@pytest.mark.parametrize(
    ("build", "part", "source", "sign"),
    [
        (
            lambda: Dog(observations={"odometry": (0.1, velocity)}),
            "odometry",
            [0, 1, 2],
            [1, -1, 1],
        ),
        (Sensing, "own", [1, 0, 3, 2], [1] * 4),
    ],
)
def test_the_export_and_the_mirror_follow_what_is_observed(build, part, source, sign):
    task = build()
    parts, swap = task.deployment["observation"], task.mirror.observation["state"]
    assert (parts[-1]["name"], parts[-1]["size"]) == (part, len(sign))
    assert sum(x["size"] for x in parts) == sf.make(task).observation_space["state"].shape[0]
    assert ((swap.source[50:] - 50).tolist(), swap.sign[50:].tolist()) == (source, sign)


def test_an_observation_with_no_mirror_image_leaves_no_mirror():
    task = Dog(observations={"paw": lambda robot: robot.foot_heights[:, 0]})
    assert "mirror image of entry 50 (paw)" in task.mirror


def test_the_export_has_a_gait_only_if_the_task_does():
    class Free(Dog):
        def target(self, sim, memory, action):
            return Legged.target(self, sim, memory, action)

    class Squashed(Dog):
        def target(self, sim, memory, action):
            return super().target(sim, memory, sim.xp.tanh(action))

    assert not np.any(Free().deployment["gait"]["targets"])
    assert not {"gait", "action_scale"} & Squashed().deployment.keys()
    standing = Legged(quadruped()).deployment
    assert "gait" not in standing and standing["standing"] == Dog().deployment["gait"]["standing"]


def test_the_export_has_the_commands_of_the_training_and_the_whole_damping():
    task = Dog(command=(0.8, 0, 0), kd=0.7)
    assert task.deployment["command_range"] == [[0.8, 0, 0]] * 2
    assert task.deployment["kd"] == pytest.approx([0.7 + 0.1] * 12)


def test_an_exports_gait_can_be_taken_over():
    gait = Dog(stride=0.5, step_height=0.1).deployment["gait"]
    assert Dog(gait=gait).deployment["gait"] == gait


def test_a_hexapod_steps_in_two_tripods_and_goes_where_it_is_told():
    file = Path(__file__).parents[2] / "examples/hexapod.xml"
    task = Joystick(file, command=(0.3, 0, 0))
    assert np.sort((task.gait.heights > 0).sum(1))[-1] == 3 and isinstance(task.mirror, sf.Mirror)
    rollout = sf.make(task, 2, seed=0).rollout(100, lambda obs: torch.zeros(2, 18))
    assert not rollout.done.any() and rollout.info["velocity_error"][50:].mean() < 0.15
