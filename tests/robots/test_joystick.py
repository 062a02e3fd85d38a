"""A Joystick as a task: its commands, rewards, senses, motors and randomization."""

import mujoco
import numpy as np
import pytest
import torch
from helpers import assert_same
from legged import PAWS, Dog, quadruped, walker

import surefoot as sf
from surefoot.agents import recipe
from surefoot.cli.main import main

CALM = {"noise": 0, "push": 0, "latency": 0, "encoder_offset": 0}
WEAK = CALM | {"max_torque": 8}
ANGLES = slice(14, 26)


def play(task, steps=20, slots=4, **options):
    """Under seeded actions, which do not depend on what is observed."""
    with sf.make(task, slots, seed=0, **options) as env:
        random = torch.Generator().manual_seed(0)
        shape = (slots, *env.action_space.shape)
        return env.rollout(steps, lambda obs: 0.1 * torch.randn(shape, generator=random))


@pytest.mark.slow
def test_commands_change_every_three_seconds_until_one_is_set():
    env = sf.make(Dog(), 64, seed=0)
    rollout = env.rollout(152, lambda obs: torch.zeros(64, 12))
    commands, unbroken = rollout.obs["state"][..., :3], ~rollout.done.any(0)
    assert_same(commands[0, unbroken], commands[149, unbroken])
    assert (commands[149] != commands[150]).any(1)[unbroken].float().mean() > 0.9
    low, high = env.call("command_range")[0]
    assert (commands.amin((0, 1)).numpy() >= low).all() and commands[..., 0].max() > 0.9 * high[0]
    assert 0 < (commands[0] == 0).all(1).sum() < 20
    env.set_attr("command", (0.5, 0, -0.25))
    assert env.step(torch.zeros(64, 12)).obs["state"][:, :3].tolist() == [[0.5, 0, -0.25]] * 64
    with pytest.raises(sf.ConfigError, match="command must be"):
        env.set_attr("command", 1.0)
    restored = sf.make(Dog(), 64, seed=1)
    restored.load_state_dict(env.state_dict())
    assert_same(restored.rollout(3).obs, env.rollout(3).obs)


def test_the_errors_are_those_of_mujocos_own_state():
    env = sf.make(Dog(command=(0.8, 0.1, 0.3)), seed=0)
    info = env.rollout(30, lambda obs: torch.zeros(1, 12)).info
    data = env.mujoco()[1]
    velocity = data.body("trunk").xmat.reshape(3, 3).T @ data.qvel[:3]
    assert info["velocity_error"][-1] == pytest.approx(np.hypot(*velocity[:2] - [0.8, 0.1]), 1e-4)
    assert info["yaw_error"][-1] == pytest.approx(abs(data.qvel[5] - 0.3), abs=1e-5)


@pytest.mark.slow
def test_rewards_are_the_sum_of_named_terms_to_which_a_user_adds():
    def power(robot):
        return robot.xp.abs(robot.torques * robot.speeds).sum(1)

    usual = play(Dog()).info
    rollout = play(Dog(rewards={"power": (-0.001, power), "tilt": -10, "slip": 0, "alive": 9}))
    terms = {k: x for k, x in rollout.info.items() if k.startswith("reward/")}
    assert "reward/slip" in usual.keys() - terms.keys()
    assert (terms["reward/power"] < 0).all()
    torch.testing.assert_close(terms["reward/tilt"], 2 * usual["reward/tilt"])
    total = sum(terms.values()).float()
    assert total.min() < 0 < total.median()
    torch.testing.assert_close(rollout.reward, total.clamp(min=0))
    with pytest.raises(sf.ConfigError, match="reward term 'mean' gave"):
        sf.make(Dog(rewards={"mean": lambda robot: robot.height.mean()}))


def test_a_fall_is_a_termination():
    rollout = play(walker(), 150)
    assert rollout.terminated.any() and not rollout.truncated.any()
    assert (rollout.reward[rollout.terminated] < 0).all()
    assert (rollout.reward[~rollout.terminated] >= 0).all()


@pytest.mark.slow
def test_the_state_is_noisy_and_holds_nothing_that_a_robot_cannot_sense():
    class Gliding(Dog):
        def reset(self, sim):
            start = super().reset(sim)
            start.qpos, start.qvel = start.qpos + np.eye(19)[2], sim.qvel + np.eye(18)[0]
            return start

    still, gliding, noisy = (play(x, 1).obs for x in (Dog(noise=0), Gliding(noise=0), Dog()))
    assert_same(still["state"], gliding["state"])
    assert not torch.equal(still["privileged"], gliding["privileged"])
    assert_same(still["privileged"], noisy["privileged"])
    assert 0.005 < (still["state"] - noisy["state"])[..., ANGLES].abs().max() <= 0.01


@pytest.fixture(scope="module")
def all_drawn():
    return play(Dog(**WEAK), randomize=True).obs


@pytest.mark.parametrize(
    "fields",
    [
        ["geom_friction"],
        ["body_mass"],
        ["body_inertia"],
        ["body_ipos"],
        ["dof_damping"],
        ["actuator_gainprm", "actuator_biasprm"],
        ["actuator_forcerange"],
    ],
    ids=lambda fields: fields[0],
)
def test_each_drawn_field_is_felt(fields, all_drawn):
    class Without(Dog):
        def randomization(self, sim):
            drawn = super().randomization(sim)
            assert drawn.keys() >= set(fields)
            return drawn | {name: sim.parameter(name) for name in fields}

    drawn, nominal = all_drawn, play(Without(**WEAK), randomize=True).obs
    assert ((drawn["state"] - nominal["state"])[..., ANGLES].abs().amax((0, 2)) > 1e-4).sum() >= 3


@pytest.mark.slow
def test_what_varies_outside_the_model_is_felt_only_if_randomized():
    def standing(*varied, **options):
        calm = {name: 0 for name in CALM if name not in varied}
        return play(Dog(**calm, command=(0, 0, 0)), 85, **options).obs

    names = ["push", "latency", "encoder_offset"]
    assert_same(standing(*names), standing())
    calm = standing(randomize=True)["privileged"]
    for name in names:
        found = standing(name, randomize=True)["privileged"]
        assert (found - calm)[..., ANGLES].abs().amax((0, 2)).median() > 1e-3, name


def test_torque_limits_that_are_out_of_reach_are_not_drawn():
    drawn = sf.make(Dog(max_torque=1000), 2, randomize=True).drawn()  # a warning would fail this
    assert "actuator_gainprm" in drawn and "actuator_forcerange" not in drawn


def test_the_payload_and_the_motors_strength_have_their_ranges():
    dog = Dog()
    drawn = sf.make(dog, 256, randomize=True, seed=0).drawn()
    share = drawn["body_mass"].sum(1) / dog.mass
    assert 0.85 < share.min() < 0.95 and 1.12 < share.max() < 1.26
    assert 0.9 * 25 <= drawn["actuator_forcerange"][..., 1].min() < 0.91 * 25


@pytest.mark.parametrize("physics", ["fast", "full"])
def test_torque_limits_hold(physics):
    peak = {"peak": lambda robot: robot.xp.abs(robot.torques).max(1)}
    env = sf.make(Dog(max_torque=12, physics=physics, rewards=peak), 4, randomize=True, seed=0)
    assert 11 < env.rollout(20).info["reward/peak"].max() <= 12


@pytest.mark.slow
def test_a_motor_model_runs_at_every_substep():
    speeds = []

    def weak(sim, torque, speed):
        speeds.append(speed.copy())
        return sim.xp.clip(torque, -3, 3)

    peak = {"peak": lambda robot: robot.xp.abs(robot.torques).max(1)}
    env = sf.make(
        Dog(motor=weak, physics="full", rewards=peak), engine="native", randomize=True, seed=0
    )
    env.reset(), speeds.clear()
    assert env.step(torch.ones(1, 12)).info["reward/peak"] == pytest.approx(3)
    assert len(np.unique(speeds, axis=0)) == 10
    ideal = Dog(motor=lambda sim, torque, speed: torque)
    torch.testing.assert_close(play(ideal).obs, play(Dog()).obs, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_it_is_the_same_task_on_mjx():
    class Settled(Dog):
        def reset(self, sim):
            start = super().reset(sim)
            start.qpos = sim.xp.tile(sim.model.key("standing").qpos, (sim.size, 1))
            start.qpos += 0.001 * np.eye(19)[2]  # else rounding decides whether its feet touch
            start.memory["phase"] = 0 * start.memory["phase"]
            return start

    options = CALM | {"command": (0.5, 0.1, 0.2), "max_torque": 6}  # which the servos reach
    task = Settled(**options, motor=lambda sim, torque, speed: 0.9 * torque)
    native, mjx = (play(task, 8, 2, engine=engine) for engine in ("native", "jax"))
    torch.testing.assert_close(mjx.obs, native.obs, atol=0.002, rtol=0)
    torch.testing.assert_close(mjx.reward, native.reward, atol=0.002, rtol=0)


@pytest.mark.slow
def test_any_joystick_gets_the_recipe_for_its_legs_and_takes_env_kwargs(capsys):
    with open("mine.py", "w") as file:
        file.write("from legged import Dog, walker\nbiped = walker()\n")
    assert [Dog().recipe, Dog(terrain="bumps").recipe] == ["any quadruped", "surefoot/Go1Rough"]
    assert Dog().with_options(terrain="bumps").recipe == "surefoot/Go1Rough"
    for name, like in [("Dog", "Go1"), ("biped", "G1")]:
        config, tuned = sf.build("ppo", f"mine.py:{name}").config, recipe.shipped()["ppo"]
        assert config.gamma == tuned[f"surefoot/{like}"]["gamma"] != sf.PPOConfig.gamma
    small = ["--num-envs=4", "--steps=64", "--compile=false", "--quiet", "--out=run"]
    assert main(["train", "ppo", "mine.py:biped", "--randomize", *small]) == 0
    assert main(["eval", "run", "--episodes=2", "--env-kwargs", "physics=full"]) == 0
    assert "info/velocity_error" in capsys.readouterr().out
    assert sf.make(walker(), env_kwargs={"physics": "full"}).call("substeps") == [10]


@pytest.mark.slow
def test_a_robot_of_a_users_own_learns_to_follow_commands():
    agent = sf.build("ppo", Dog, seed=0, steps=250_000, randomize=True, workers=1)
    env = sf.make(Dog(), 32, randomize=True, max_episode_steps=300, workers=1)
    before = sf.evaluate(agent, env, 32)
    after = sf.evaluate(agent.learn(250_000), env, 32)
    assert after.info["velocity_error"] < min(0.3, 0.6 * before.info["velocity_error"])
    assert after.terminated < 0.1


def test_friction_is_drawn_where_the_feet_have_contact_pairs():
    spec = quadruped()
    floor = next(geom for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE)
    floor.name = "ground"
    for paw in PAWS:
        spec.add_pair(geomname1="ground", geomname2=paw)
    drawn = sf.make(Dog(model=spec, physics="full"), 32, randomize=True, seed=0).drawn()
    friction = drawn["pair_friction"][:, 0, 0]
    assert torch.equal(friction, drawn["geom_friction"][:, 0, 0])
    assert 0.5 <= friction.min() < 0.7 and 1.2 < friction.max() <= 1.4


@pytest.mark.parametrize(("name", "value"), [("physics", "full"), ("terrain", "rough")])
def test_what_is_built_into_the_model_cannot_be_set(name, value):
    with pytest.raises(sf.ConfigError, match="fixed once its env is made"):
        sf.make(Dog).set_attr(name, value)
