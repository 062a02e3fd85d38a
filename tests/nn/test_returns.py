"""Discounted sums, and generalised advantage estimation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@given(st.integers(1, 20))
def test_the_scan_has_the_values_and_gradients_of_its_recurrence(steps):
    value, decay = (torch.randn(steps, 2, dtype=torch.float64, requires_grad=True) for _ in "vd")
    expected = [torch.zeros(2)]
    for t in reversed(range(steps)):
        expected.insert(0, value[t] + decay[t] * expected[0])
    results, weights = (sf.nn.linear_scan(value, decay), torch.stack(expected[:-1])), value.detach()
    close(*results)
    close(
        *(torch.autograd.grad(x, (value, decay), weights, materialize_grads=True) for x in results)
    )


def gae(reward, value, final_value, terminated, done, **options):
    columns = [torch.tensor(x)[:, None] for x in (reward, value, final_value, terminated, done)]
    return [x.ravel().tolist() for x in sf.gae(*columns, **options)]


def test_only_termination_stops_bootstrapping_and_every_end_stops_the_trace():
    ends = [False, True, True], [True, True, True]  # by truncation, by termination, by both
    _, target = gae([1.0] * 3, [10.0] * 3, [10.0] * 3, *ends, gamma=0.9, gae_lambda=0.95)
    assert target == pytest.approx([10, 1, 1])


@given(st.integers(1, 70), st.floats(0, 1), st.floats(0, 1))
def test_gae_satisfies_its_recurrence(steps, gamma, gae_lambda):
    reward, value, final = torch.randn(3, steps, 2)
    terminated, truncated = torch.rand(2, steps, 2) < 0.1
    done = terminated | truncated
    advantage, _ = sf.gae(
        reward, value, final, terminated, done, gamma=gamma, gae_lambda=gae_lambda
    )
    later = torch.cat([advantage[1:], torch.zeros(1, 2)])
    expected = reward + gamma * final * ~terminated - value + gamma * gae_lambda * later * ~done
    close(advantage, expected, atol=1e-4, rtol=1e-4)


def test_an_invalid_step_has_no_advantage_and_passes_none_back():
    flags, valid = [False, False], torch.tensor([[True], [False]])
    advantage, _ = gae(
        [1.0, np.nan], [0.0, 2], [2.0, np.nan], flags, flags, gamma=0.5, gae_lambda=1, valid=valid
    )
    assert advantage == [2, 0]
