"""The distributions that an `Actor` gives, and gSDE."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same
from torch import distributions as D

import surefoot as sf

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("feature", [0.0, 1e30])
@pytest.mark.parametrize("log_std", [-120.0, 0.0, 90.0])
def test_gsde_stays_finite_with_zero_and_huge_features(feature, log_std):
    box = spaces.Box(-1, 1, (3,))
    actor = sf.nn.Actor(sf.nn.Encoder(box), box, (), sde_slots=1, log_std_init=log_std)
    torch.nn.init.zeros_(actor.head.weight)
    log_prob = actor(torch.full((2, 3), feature)).log_prob(torch.full((2, 3), 0.5)).sum()
    assert log_prob.isfinite()
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(log_prob, [actor.log_std, actor.head.bias])
    )


def test_gsde_noise_has_the_stated_variance_and_holds_until_redrawn():
    box = spaces.Box(-np.inf, np.inf, (3,))
    actor = sf.nn.Actor(sf.nn.Encoder(box), box, (), sde_slots=20_000, log_std_init=np.log(0.5))
    obs = torch.tensor([1.0, 2.0, 2.0]).expand(20_000, 3)
    first = actor.explore(obs)
    close(first.std(0), torch.full((3,), 1.5), atol=0.03, rtol=0)
    close(actor(obs).log_std[0].exp(), torch.full((3,), 1.5))
    assert_same(actor.explore(obs), first)
    actor.resample_noise()
    assert (actor.explore(obs) != first).all()


def test_a_mixed_action_has_the_summed_log_probability_and_entropy_of_its_entries():
    box = spaces.Box(-1, 1, (2,))
    mixed = spaces.Tuple([spaces.MultiBinary(1), spaces.Discrete(3), box])
    actor, obs = sf.nn.Actor(sf.nn.Encoder(box), mixed, ()), torch.randn(5, 2)
    mean, logits, bit = actor.head(obs).split([2, 3, 1], 1)
    parts = [D.Normal(mean, 1), D.Categorical(logits=logits[:, None]), D.Bernoulli(logits=bit)]
    action = actor(obs).sample()
    pieces = zip(parts, action.split([2, 1, 1], 1), strict=True)
    close(actor(obs).log_prob(action), sum(part.log_prob(x).sum(1) for part, x in pieces))
    close(actor(obs).entropy(), sum(part.entropy().sum(1) for part in parts))


@pytest.mark.parametrize(("log_std", "sigma"), [(-1, np.exp(-1)), (3, 1 + np.log(4))])
def test_expln_slows_the_growth_of_gsdes_sigma_above_1(log_std, sigma):
    box = spaces.Box(-1, 1, (1,))
    options = {"sde_slots": 1, "sde_expln": True, "log_std_init": log_std}
    actor, one = sf.nn.Actor(sf.nn.Encoder(box), box, (), **options), torch.ones(1, 1)
    assert actor(one).log_std.exp().item() == pytest.approx(sigma, rel=1e-4)
    close(actor.explore(one) - actor(one).mean, float(sigma) * actor.noise[0])
