"""A FrameBuffer gives what a plain buffer does, from one copy of each picture."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf


class Screen(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, shape=(16, 16), still=0.2):
        self.shape, self.still = shape, still
        self.observation_space = spaces.Dict(
            picture=spaces.Box(0, 255, shape, np.uint8), count=spaces.Box(0, 1e9, (1,))
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.picture = 0, self.np_random.integers(0, 256, self.shape, np.uint8)
        return self.step(0)[0], {}

    def step(self, action):
        if self.np_random.random() > self.still:
            self.picture = self.np_random.integers(0, 256, self.shape, np.uint8)
        self.count += 1
        return (
            {"picture": self.picture, "count": np.float32([self.count])},
            self.count,
            False,
            False,
            {},
        )


def buffers(env, capacity, stacked="auto", **options):
    sizes = (capacity, env.observation_space, env.action_space)
    return sf.FrameBuffer(*sizes, stacked=stacked, **options), sf.ReplayBuffer(*sizes, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The replay buffer keeps only")
@settings(max_examples=12)
@given(
    st.sampled_from([(16, 16), (16, 16, 3), (2, 16, 16)]),
    st.sampled_from([0, 2, 4]),
    st.sampled_from([1, 3, 40]),
    st.sampled_from([1, 3]),
    st.sampled_from([7, 300]),
)
def test_it_gives_what_a_plain_buffer_does(shape, stack, limit, n_steps, capacity):
    env = sf.make(lambda: Screen(shape), 5, max_episode_steps=limit, seed=0)
    env = sf.transforms.FrameStack(env, stack) if stack else env
    ours, plain = buffers(env, capacity, n_steps=n_steps)
    for steps in (3, 70, 60):
        rollout = env.rollout(steps)
        ours.add(rollout), plain.add(rollout)
        env.reset(mask=np.arange(5) == 1)
        state, ours = ours.state_dict(), buffers(env, capacity, n_steps=n_steps)[0]
        ours.load_state_dict(state)
        rows = ours._draw_rows(3000).unique()
        assert len(rows) > 0.95 * len(ours)
        assert_same(ours.gather(rows), plain.gather(rows))
    assert len(ours) == capacity or limit < 40 or (len(shape) == 3 and not stack)


@pytest.mark.parametrize("stack", [0, 4])
def test_a_step_takes_one_picture_at_any_size(stack):
    env = sf.make(lambda: Screen((84, 84)), 4, max_episode_steps=50, seed=0)
    env = sf.transforms.FrameStack(env, stack) if stack else env
    for capacity in (10_000, 100_000):
        assert 1 < buffers(env, capacity)[0].nbytes / capacity / 84**2 < 1.11
    buffer = buffers(env, 1000)[0]
    buffer.add(env.rollout(100))
    (frames,) = buffer.get_extra_state()["frames"].values()
    assert frames.dtype == torch.uint8 and len(frames) == 400 + 8


def test_channels_that_were_taken_for_frames_are_refused():
    env = sf.make(lambda: Screen((4, 16, 16), still=0), 50, seed=0)
    rollout = env.rollout(30)
    with pytest.raises(sf.ConfigError, match="stacked_frames=False"):
        buffers(env, 1000)[0].add(rollout)
    buffer = buffers(env, 1000, stacked=False)[0]
    buffer.add(rollout)
    assert len(buffer) == 1000
