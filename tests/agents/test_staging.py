"""Evaluating never touches training, and an agent is scored only in an env that it fits."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same, weights
from ledge import Ledge, Slider, always
from legged import Dog
from simulators import SavedWalk
from small_agents import small

import surefoot as sf
from surefoot.transforms import FrameStack, TimeLimit, Transform


class Careless(Ledge):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return obs * np.float32(noise / 3), reward + noise, *rest


class Counted(Ledge):
    resets = 0

    def reset(self, **options):
        type(self).resets += 1
        return super().reset(**options)


class Logged(gym.Wrapper):
    def __init__(self):
        super().__init__(Ledge())
        self.log = open("log.txt", "w", buffering=1)  # noqa: SIM115

    def reset(self, **options):
        self.log.write("episode\n")
        return super().reset(**options)

    def close(self):
        self.log.close()


class Centred(Transform):
    mean = 0

    def observation(self, obs):
        self.mean = 0.9 * self.mean + 0.1 * obs.mean()
        return obs - self.mean


def ledges(**options):
    return sf.make(Ledge, 2, seed=0, env_kwargs={"climb": 1, "slope": 1}, **options)


def handed_over(env, **options):
    return sf.make(lambda: env, seed=0, **options)


SHORT = {"seed": 0, "max_episode_steps": 5}
ENVS = {
    "a curriculum": ledges,
    "global generators": lambda: sf.make(Careless, 2, seed=0),
    "frames": lambda: FrameStack(TimeLimit(ledges(), 7), 3),
    "a running transform": lambda: Centred(ledges()),
    "a running wrapper": lambda: sf.make(
        lambda: gym.wrappers.NormalizeObservation(Ledge(slope=1)), 2, seed=0
    ),
    "a task": lambda: TimeLimit(sf.make(Slider, 2, **SHORT), 4),
    "one env": lambda: handed_over(Ledge(climb=1)),
    "a saved simulator": lambda: FrameStack(sf.make(SavedWalk(2), **SHORT), 2),
    "rough ground": lambda: sf.make(Dog(terrain="rough"), 2, **SHORT),
    "workers": lambda: ledges(workers=1),
    "jax": lambda: FrameStack(sf.make(Slider, 2, engine="jax", requires_grad=True, **SHORT), 2),
}
SLOW = ("rough ground", "workers", "jax")


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in ENVS]
)
def test_evaluating_in_the_training_env_leaves_training_as_it_would_have_been(kind):
    def trained(look):
        random.seed(0), np.random.seed(0)
        with ENVS[kind]() as env:
            agent, returns = small("SHAC" if kind == "jax" else "PPO", env), []
            look(agent, agent)
            agent.learn(16, lambda metrics: look(agent.policy, agent) and None)
            look(lambda obs: agent.predict(obs), agent)
            agent.learn(32, lambda metrics: returns.append(metrics["episode_return"]))
            return weights(agent), returns[-1]

    def evaluate(policy, agent):
        assert len(sf.evaluate(policy, agent.env, 3).returns) == 3

    assert_same(trained(evaluate), trained(lambda policy, agent: None))


def test_a_count_in_the_class_of_the_training_env_stays():
    agent = small("PPO", sf.make(Counted, 2)).learn(48)
    before = Counted.resets
    sf.evaluate(agent, agent.env, 4)
    assert Counted.resets == before


def test_the_log_of_the_training_env_is_not_written_over():
    with sf.make(Logged) as env:
        agent = small("PPO", env).learn(100)
        with open("log.txt", "a") as log:
            log.write(100 * " " + "a note")
        sf.evaluate(agent, env, 1)
    with open("log.txt") as log:
        assert "a note" in log.read()


def test_a_memory_is_kept_through_an_evaluation():
    plain, scored = (small("PPO", ledges(), recurrent="gru").learn(16) for _ in range(2))
    sf.evaluate(scored, scored.env, 2)
    assert_same(weights(scored.learn(16)), weights(plain.learn(16)))


def test_the_copy_has_what_training_has_made_of_the_env():
    agent = small("PPO", sf.make(Ledge, 2, env_kwargs={"climb": 1})).learn(48)
    agent.env.set_attr("pay", 5.0)
    assert agent.env.call("episodes") == [2, 2]
    assert sf.evaluate(agent, agent.env, 2).returns == [10 * (5 - 2)] * 2


def test_an_env_that_was_handed_over_is_played_as_it_was_edited():
    def hopper():
        env = gym.make("Hopper-v5")
        env.unwrapped.model.opt.gravity[2] = -1
        return handed_over(env, max_episode_steps=20)

    agent = small("PPO", hopper())
    assert sf.evaluate(agent, agent.env, 1) == sf.evaluate(agent, hopper(), 1)


def test_a_training_env_that_can_be_neither_copied_nor_saved_is_refused():
    agent = small("PPO", sf.make(gym.make_vec("Pendulum-v1", 2)))
    with pytest.raises(sf.ConfigError, match=r"would disturb.*Make a second env"):
        sf.evaluate(agent, agent.env)


def test_an_env_that_does_not_fit_is_refused_unless_a_session_is_given():
    agent = always(small("PPO", ledges(action_repeat=2)), 0)
    with pytest.raises(sf.ConfigError, match=r"action_repeat=2, and the env has 1.*session\(2\)"):
        sf.evaluate(agent, ledges())
    assert sf.evaluate(agent.session(2), ledges(), 2).lengths == [10, 10]
    wider = sf.make(lambda: gym.wrappers.RescaleAction(Ledge(), np.float32(-2), np.float32(2)))
    with pytest.raises(sf.ConfigError, match="it acts in"):
        sf.evaluate(small("PPO", ledges()), wider)
    with pytest.raises(sf.ConfigError, match=r"another.*gait"):
        sf.evaluate(small("PPO", sf.make(Dog(stride=0.5), 2)), sf.make(Dog))


def test_observations_with_other_bounds_fit():
    larger = Ledge()
    larger.observation_space = gym.spaces.Box(-9, 9, (1,))
    assert sf.evaluate(small("PPO", ledges()), handed_over(larger), 1).mean == -10
