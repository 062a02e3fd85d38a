import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from doubles import Counter, Match, counters, faulty
from gymnasium import spaces
from helpers import assert_same, zeros
from jax_doubles import Pendulum

import surefoot as sf
from surefoot.transforms import (
    FlattenObservation,
    FrameStack,
    MapAction,
    MapObservation,
    MapReward,
    TimeLimit,
    Transform,
)


def test_batching_then_wrapping_equals_wrapping_then_batching():
    def wrapped():
        env = gym.wrappers.TimeLimit(gym.make("Blackjack-v1"), 2)
        env = gym.wrappers.FrameStackObservation(gym.wrappers.FlattenObservation(env), 3)
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward + 1)

    theirs = sf.make(wrapped, 4, seed=0).rollout(40)
    env = FrameStack(FlattenObservation(TimeLimit(sf.make("Blackjack-v1", 4, seed=0), 2)), 3)
    ours = MapReward(env, lambda reward: 2 * reward + 1).rollout(40)
    for field in ("obs", "final_obs", "reward", "terminated", "truncated"):
        assert_same(getattr(ours, field).float(), getattr(theirs, field).float())
    assert ours.truncated.any() and ours.info["episode_return"].abs().max() == 1


def test_the_order_of_a_limit_and_a_stack_does_not_matter():
    one = TimeLimit(FrameStack(sf.make(counters(2, 3, 9, nested=True), seed=0), 2), 3)
    other = FrameStack(TimeLimit(sf.make(counters(2, 3, 9, nested=True), seed=0), 3), 2)
    rollout = one.rollout(10)
    assert_same(rollout, other.rollout(10))
    assert rollout.final_obs["state"][2, 2, :, 2].tolist() == [2, 3]
    assert rollout.obs["state"][3, 2].tolist() == [[2, 1, 0]] * 2
    assert rollout.terminated[2, 1] and rollout.truncated[2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["parallel", "native", "jax", "simd"])
def test_a_pile_of_transforms_keeps_the_rules_on_any_engine_and_device(engine, device):
    source = Pendulum() if engine == "jax" else "InvertedPendulum-v5"
    with sf.make(source, 3, engine=engine, device=device, max_episode_steps=7) as env:
        box = env.observation_space
        env = MapObservation(
            env,
            lambda x: {"a": x, "b": x, "up": (x[:, 0] > 0).long()},
            spaces.Dict(a=box, b=box, up=spaces.Discrete(2)),
        )
        env = MapAction(FrameStack(env, 2), lambda a: (a[:, None] - 1) / 4, spaces.Discrete(3))
        env = FlattenObservation(TimeLimit(MapReward(env, torch.tanh), 4))
        sf.testing.check_env(env, 12)
        assert env.rollout(9).info["step_count"].max() == 4


def test_a_frame_stack_notices_what_happens_beneath_it():
    inner = sf.make(Counter)
    env = FrameStack(inner, 3)
    env.rollout(4)
    inner.reset()
    assert env.step(zeros(env)).obs[0, :, 1:].tolist() == [[1, 0], [1, 0], [1, 1]]


def test_a_diverged_step_keeps_its_meaning():
    with pytest.warns(sf.SurefootWarning):
        rollout = MapReward(FrameStack(sf.make(faulty("nan")), 2), lambda r: r + 1).rollout(3)
    assert rollout.reward[2].tolist() == [2, 2, 0, 2]
    assert_same(rollout.final_obs[2, 2], rollout.obs[2, 2])


@pytest.mark.slow
def test_gradients_pass_through_every_transform():
    def gradient(wrap):
        env, action = (
            wrap(sf.make(Pendulum(), 2, seed=0, requires_grad=True)),
            torch.ones(2, 1, requires_grad=True),
        )
        rollout = env.rollout(3, lambda obs: action * 0.1)
        return torch.autograd.grad(
            rollout.reward.sum() + rollout.final_obs[-1, :, -2:].sum(), action
        )[0]

    def pile(env):
        env = MapReward(
            MapObservation(MapAction(env, torch.clone), lambda x: 2 * x), lambda r: 2 * r
        )
        return FlattenObservation(TimeLimit(FrameStack(env, 2), 3))

    torch.testing.assert_close(gradient(pile), 2 * gradient(lambda env: env))


def test_a_function_that_does_not_fit_its_space_is_explained():
    with pytest.raises(sf.ConfigError, match="space="):
        MapObservation(sf.make(Counter), lambda obs: obs[:, :2]).reset()
    with pytest.raises(sf.ConfigError, match="one reward a slot"):
        MapReward(sf.make(Counter), lambda reward: reward.sum()).rollout(1)
    with pytest.raises(sf.ActionError, match="NaN or infinity"):
        MapAction(sf.make(Counter), torch.tanh).rollout(1, lambda obs: torch.full((2,), np.inf))


class Planted(Transform):
    """Breaks one rule."""

    def __init__(self, fault):
        super().__init__(sf.make("Pendulum-v1", 2, max_episode_steps=5))
        self.fault, self.buffer, self.shift = fault, torch.zeros(2), torch.zeros(2)

    def reset(self, seed=None, mask=None):
        self.shift = torch.zeros(2)
        return self.env.reset(
            None if self.fault == "unseeded" else seed, None if self.fault == "mask" else mask
        )

    def load_state_dict(self, state):
        if self.fault != "state":
            self.env.load_state_dict(state)

    def step(self, action):
        forgiven = {
            "broadcast": lambda a: a[:2],
            "nan action": torch.nan_to_num,
            "writes": lambda a: a.mul_(0.5),
        }
        step = self.env.step(forgiven.get(self.fault, lambda a: a)(action))
        if self.fault == "keeps":
            step.reward, self.shift = step.reward + self.shift, action[:, 0]
        changes = {
            "float64": lambda: {"obs": step.obs.double()},
            "bounds": lambda: {"final_obs": step.final_obs + 5},
            "final": lambda: {"final_obs": step.final_obs * 0},
            "shape": lambda: {"reward": step.reward[:, None]},
            "nan": lambda: {"reward": step.reward * np.nan},
            "done": lambda: {"truncated": step.terminated.clone()},
            "count": lambda: {"info": {**step.info, "step_count": step.info["step_count"] - 1}},
            "info": lambda: {"info": {}},
            "reuse": lambda: {"reward": self.buffer.copy_(step.reward)},
        }
        return dataclasses.replace(step, **changes.get(self.fault, dict)())


@pytest.mark.parametrize(
    ("fault", "message"),
    {
        "float64": "float64",
        "bounds": "outside",
        "final": "final_obs differs",
        "shape": "has shape",
        "nan": "not finite",
        "done": "done is not",
        "count": "step_count",
        "info": "info lacks",
        "reuse": "later call changed",
        "keeps": "overwriting",
        "writes": "changed its action",
        "unseeded": "One seed",
        "mask": "outside the mask",
        "broadcast": "twice the slots",
        "nan action": "non-finite",
        "state": "loaded state",
    }.items(),
)
def test_check_env_fails_on_each_planted_fault(fault, message):
    with pytest.raises(AssertionError, match=message):
        sf.testing.check_env(Planted(fault), 12)


@pytest.mark.slow
def test_check_env_passes_sound_envs_and_takes_what_make_takes():
    class Unseeded(Match):
        def reset(self, **options):
            return super().reset()

    for sound in (Planted(None), "CartPole-v1", lambda: Match("multibinary", "image")):
        sf.testing.check_env(sound, 30)
    with pytest.raises(AssertionError, match="One seed"):
        sf.testing.check_env(Unseeded)


def test_a_subclasss_action_is_a_batched_tensor():
    class Clipped(Transform):
        def action(self, action):
            return action[:, :].clamp(-0.5, 0.5)

    env = Clipped(sf.make(Counter))
    env.rollout(1)
    assert env.step(np.array([1.0, 0.0])).info["action"].tolist() == [[0.5, 0]]


@pytest.mark.parametrize("size", [10**12, 10**30])
def test_a_stack_of_frames_that_cannot_fit_is_refused(size):
    with pytest.raises(sf.TooLargeError, match="Stack fewer frames"):
        sf.transforms.FrameStack(sf.make("Pendulum-v1"), size)
