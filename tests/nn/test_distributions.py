"""Distributions agree with PyTorch's, and stay finite."""

import pytest
import torch
from torch import distributions as D

import surefoot as sf

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_distributions_agree_with_pytorchs():
    x, log_std = torch.randn(7, 5), torch.randn(5) / 2
    normal = D.Independent(D.Normal(x, log_std.exp()), 1)
    for ours, theirs in [
        (sf.nn.Gaussian(x, log_std), normal),
        (sf.nn.Bernoulli(x), D.Independent(D.Bernoulli(logits=x), 1)),
    ]:
        action = ours.sample()
        close(ours.log_prob(action), theirs.log_prob(action))
        close(ours.entropy(), theirs.entropy())
    ours, parts = (
        sf.nn.Categorical(x, [2, 3]),
        [D.Categorical(logits=p) for p in x.split([2, 3], 1)],
    )
    action = ours.sample()
    close(ours.log_prob(action), parts[0].log_prob(action[:, 0]) + parts[1].log_prob(action[:, 1]))
    close(ours.entropy(), parts[0].entropy() + parts[1].entropy())
    squashed = sf.nn.SquashedGaussian(x / 2, log_std - 1)
    action, log_prob = squashed.sample_with_log_prob()
    theirs = D.TransformedDistribution(D.Normal(x / 2, (log_std - 1).exp()), D.TanhTransform())
    close(log_prob, theirs.log_prob(action).sum(-1), atol=1e-3, rtol=0)
    close(squashed.log_prob(action), log_prob, atol=1e-3, rtol=0)


def test_discrete_samples_follow_their_probabilities():
    p = torch.tensor([0.1, 0.2, 0.7]).expand(20_000, 3)
    close(
        sf.nn.Categorical(p.log(), [3]).sample().ravel().bincount() / 20_000,
        p[0],
        atol=0.01,
        rtol=0,
    )
    close(sf.nn.Bernoulli(p.logit()).sample().mean(0), p[0], atol=0.01, rtol=0)


@pytest.mark.parametrize("log_std", [-120.0, 0.0, 90.0])
@pytest.mark.parametrize("mean", [-20.0, 0.0, 20.0])
def test_extreme_parameters_give_finite_values_close_to_float64s(mean, log_std):
    def results(dtype):
        inputs = [torch.tensor([v], dtype=dtype, requires_grad=True) for v in (mean, log_std)]
        plain = sf.nn.Gaussian(*inputs).log_prob(torch.tensor([0.5], dtype=dtype))
        noise = torch.tensor([0.7], dtype=dtype)
        squashed = sf.nn.SquashedGaussian(*inputs).sample_with_log_prob(noise)[1]
        grads = [grad.sum() for y in (plain, squashed) for grad in torch.autograd.grad(y, inputs)]
        return torch.stack([plain, squashed, *grads]).double()

    assert results(torch.float32).isfinite().all()
    close(results(torch.float32), results(torch.float64), rtol=1e-4, atol=1e-5)
