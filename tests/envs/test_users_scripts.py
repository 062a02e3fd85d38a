"""Envs as researchers write them, with globals, clocks and logs, are known and saved."""

from pathlib import Path

import gymnasium as gym
import pytest
from helpers import assert_same, weights
from scripts import CART, CART_TASK, run_script
from small_agents import small

import surefoot as sf
from surefoot.envs import description

SCRIPT = """
import argparse, itertools, json, logging, time
from pathlib import Path
from time import sleep
import gymnasium as gym, numpy as np, torch

class Curriculum:
    level = 0

ARGS, EPISODES, LEVELS = argparse.Namespace(steps=100, pay=1.0), 0, Curriculum()
NOISE, LOG = np.random.default_rng(0), logging.getLogger("env")

class Line(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, log_dir="logs/monday"):
        self.weight = json.loads(Path("weight.json").read_text())
        self.args, self.steps, self.began, self.log_dir = ARGS, 0, time.time(), log_dir
        # built

    def reset(self, seed=None, options=None):
        global EPISODES
        super().reset(seed=seed)
        LOG.debug("a new episode")
        self.x, self.t, self.level = self.np_random.uniform(-1, 1), 0, 0
        # reset
        return np.float32([self.x]), {}

    def step(self, action):
        self.x, self.t = self.x + 0.1 * float(action[0]), self.t + 1
        self.steps += 1
        reward = self.weight * self.args.pay + self.level * self.x
        return np.float32([self.x]), reward, False, self.t == 5, {}

    def plot(self):
        return "red"
"""
CURRICULA = {
    "a global": "EPISODES += 1; self.level = EPISODES",
    "a shared object": "LEVELS.level += 1; self.level = LEVELS.level",
    "a module's generator": "self.x = NOISE.normal()",
}


@pytest.fixture(autouse=True)
def _files():
    Path("weight.json").write_text("1.0")
    Path("cart.xml").write_text(CART)


def lines(*edit):
    return sf.make(run_script(SCRIPT, *edit).Line, 2, seed=0)


def described(env):
    return description.describe(env, env.device)


@pytest.mark.parametrize(("began", "is_copied"), [("time.time()", True), ("sleep(0)", False)])
def test_a_file_that_an_env_has_read_counts(began, is_copied):
    before = described(lines("time.time()", began))
    Path("weight.json").write_text("-100.0")
    after = described(lines("time.time()", began))
    assert "the value of Line.weight" in description.differences(before, after)
    assert ("its behaviour in a short trial" in after["world"]) == is_copied


@pytest.mark.parametrize(
    "edit",
    [
        ("steps=100", "steps=200"),
        ("logs/monday", "logs/tuesday"),
        ("a new episode", "another episode"),
        ("# reset", "print('at', self.x)"),
        ('"red"', '"blue"'),
    ],
)
def test_what_no_episode_feels_does_not_count(edit):
    assert description.differences(described(lines()), described(lines(*edit))) == []


def test_every_factory_of_a_list_counts():
    def pendulums(*gravities):
        return described(sf.make([lambda g=g: gym.make("Pendulum-v1", g=g) for g in gravities]))

    assert description.differences(pendulums(10, 12), pendulums(10, 12)) == []
    assert description.differences(pendulums(10, 12), pendulums(10, 1))


def test_a_tasks_draws_count_and_its_clock_does_not():
    def cart(most):
        class Cart(run_script(CART_TASK).Cart):
            randomization = {"body_mass": sf.Scale(0.9, most)}

            def __init__(self):
                import time

                self.began = time.time()

        return described(sf.make(Cart, randomize=True))

    assert description.differences(cart(1.1), cart(1.1)) == []
    assert description.differences(cart(1.1), cart(5.0))


@pytest.mark.parametrize("kind", CURRICULA)
def test_a_curriculum_in_a_global_resumes_and_no_evaluation_or_trial_moves_it(kind):
    edit = ("# reset", CURRICULA[kind])
    unbroken = small("PPO", lines(*edit)).learn(96)
    stopped = small("PPO", lines(*edit)).learn(48)
    sf.evaluate(stopped, stopped.env, 6)
    stopped.save("agent")
    assert_same(weights(sf.load("agent", lines(*edit)).learn(48)), weights(unbroken))


def test_making_an_agent_leaves_a_shared_curriculum_where_it_was():
    script = run_script(SCRIPT, "# reset", CURRICULA["a shared object"])
    small("PPO", sf.make(script.Line, 2))
    assert script.LEVELS.level == 0


def test_a_curriculum_in_an_iterator_is_refused_though_only_rewards_show_it():
    def counted():
        script = SCRIPT.replace("# built", "self.count = itertools.count()")
        return sf.make(run_script(script, "# reset", "self.level = next(self.count)").Line, seed=0)

    small("PPO", counted()).learn(32).save("agent")
    with pytest.raises(sf.CheckpointError, match=r"an iterator.*--init"):
        sf.load("agent", counted())


@pytest.mark.parametrize("drawn", ["np.random.default_rng().normal()", "torch.randn(()).item()"])
def test_an_env_that_draws_what_no_seed_decides_goes_on_in_its_episodes(drawn):
    edit = ("# reset", f"self.x = {drawn}")
    agent = small("PPO", lines(*edit)).learn(48)
    agent.save("agent")
    assert sf.load("agent", lines(*edit)).env.call("x") == agent.env.call("x")
