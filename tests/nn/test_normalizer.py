"""Running statistics of observations and returns."""

import numpy as np
import pytest
import torch
from doubles import counters
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.sampled_from([0.0, 1000.0]))
def test_the_normalizer_has_the_statistics_of_all_valid_rows(sizes, offset):
    normalizer = sf.nn.Normalizer(
        spaces.Dict({"x": spaces.Box(-1, 1, (2,)), "n": spaces.Discrete(3)})
    )
    batches = [torch.randn(size, 2) * 3 + offset for size in sizes]
    for x in batches:
        padded = torch.cat([x, torch.full((1, 2), np.nan)])
        normalizer.update({"x": padded}, valid=padded.isfinite().all(1))
    normalizer.update({"x": torch.ones(2, 2)}, valid=torch.zeros(2, dtype=torch.bool))
    everything, (moments,) = torch.cat(batches).double(), normalizer.moments
    close(moments.mean.double(), everything.mean(0), atol=1e-3, rtol=0)
    close(moments.var.double(), everything.var(0, correction=0), atol=1e-3, rtol=1e-3)
    assert normalizer({"n": torch.tensor([2])})["n"].tolist() == [2]


def test_the_running_return_clears_at_each_truncation():
    env, normalizer = sf.make(counters(None), max_episode_steps=3), sf.nn.RewardNormalizer(1, 0.5)
    for steps in (2, 5, 2):
        normalizer.update(env.rollout(steps))
    returns = torch.tensor([1, 1.5, 1.75])
    close(normalizer.moments.mean, returns.mean())
    close(normalizer.moments.var, returns.var(correction=0))
    assert normalizer.running_return.tolist() == [0]


def test_a_rollout_becomes_one_normalised_batch_with_zeros_where_it_is_not_valid():
    normalizer = sf.nn.Normalizer(spaces.Box(-9, 9, (1,)))
    normalizer.update(torch.tensor([[0.0], [4.0]]))
    obs = torch.tensor([[[2.0], [4.0]], [[np.nan], [8.0]]])
    assert normalizer.as_batch(obs, ~obs[..., 0].isnan()).tolist() == [[0], [1], [0], [3]]
