"""An env object, as users of other libraries hold theirs."""

import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

import surefoot as sf


class Dice(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.random, self.steps, self.pay, self.is_closed = np.random.default_rng(0), 0, 1.0, False

    def reset(self, *, seed=None, options=None):
        return self.random.random(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return self.reset()[0], self.pay, True, False, {}

    def close(self):
        self.is_closed = True


def test_one_slot_steps_the_object_and_more_step_copies_with_luck_of_their_own():
    dice = Dice()
    dice.pay = 3.0
    with sf.make(dice, 4) as env:
        steps = env.rollout(2)
    assert (steps.reward == 3).all() and len(steps.obs.unique()) == 8 and not dice.steps
    sf.make(dice).rollout(2)
    assert dice.steps == 2


def test_a_copy_keeps_an_edit_that_gymnasiums_own_would_lose():
    hopper = gym.make("Hopper-v5")
    hopper.unwrapped.model.opt.gravity[2] = 0
    with sf.make(hopper, 2, seed=0) as env, sf.make(hopper, seed=0) as itself:
        assert env.mujoco(1)[0].opt.gravity[2] == 0
        ours, its = (x.rollout(9, lambda obs: np.zeros((len(obs), 3))) for x in (env, itself))
    assert torch.equal(ours.obs[:, :1], its.obs)


def locked():
    env = Dice()
    env.lock = threading.Lock()
    return env


def tied():
    env = Dice()
    return gym.wrappers.TransformReward(env, lambda reward: env.steps)


@pytest.mark.parametrize("build", [locked, tied])
def test_one_that_cannot_be_copied_trains_alone(build):
    with pytest.raises(sf.ConfigError, match="cannot be copied"):
        sf.make(build(), 2)
    agent = sf.build("ppo", env := build(), n_steps=32).learn(64)
    assert agent.num_envs == 1 and env.unwrapped.steps == 64
    sf.evaluate(agent, env, 3)
    assert env.unwrapped.steps == 64 and not env.unwrapped.is_closed


def test_an_agent_takes_an_object_and_is_scored_filmed_and_loaded_with_it():
    env = gym.make("CartPole-v1")
    agent = sf.PPO(env, seed=0)
    assert agent.num_envs == 8 and sf.PPO(Dice(), sf.PPOConfig()).num_envs == 1
    sf.train(agent, 512, "run", eval_every=256, eval_env=env)
    scores = [sf.evaluate(agent, x, 3).returns for x in (env, "CartPole-v1", sf.make(env))]
    assert scores[0] == scores[1] == scores[2]
    assert sf.load("run", env).learn(256).steps == 768
    assert sf.record_video(agent, env, "pole.gif", max_steps=2).stat().st_size


def test_a_run_resumes_with_an_object_whatever_episode_it_was_in_but_not_once_it_is_edited():
    def train(seed, steps, length=0.5):
        env = gym.make("CartPole-v1")
        env.reset(seed=seed)
        env.unwrapped.length = length
        sf.train(sf.PPO(env, seed=0), steps, "run")

    train(1, 256)
    train(2, 512)
    with pytest.raises(sf.CheckpointError, match="not the world"):
        train(2, 768, length=2)


def test_a_policy_is_scored_only_with_the_statistics_that_its_wrapper_learnt():
    def build():
        return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))

    agent = sf.PPO(env := build()).learn(1)
    assert agent.num_envs == 1 and env.obs_rms.count > 256
    assert sf.evaluate(agent, env, 1).mean > 0
    with pytest.raises(sf.ConfigError, match="lack the statistics"):
        sf.evaluate(agent, build)


def test_scoring_leaves_an_object_open_and_a_training_in_it_undisturbed():
    dice = Dice()
    sf.evaluate(lambda obs: [0], dice, 3)
    assert dice.steps == 3 and not dice.is_closed
    agent = sf.PPO(dice, sf.PPOConfig(n_steps=8)).learn(8)
    before = agent.env.observe()
    sf.evaluate(agent, dice, 3)
    assert dice.steps == 11 and torch.equal(agent.env.observe(), before)
