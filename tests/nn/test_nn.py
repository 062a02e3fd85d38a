import copy

import numpy as np
import pytest
import torch
from doubles import counters
from gymnasium import spaces
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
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


@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_adam_agrees_with_pytorchs(max_norm):
    ours = sf.nn.mlp(3, [8], 2)
    theirs, x = copy.deepcopy(ours), torch.randn(16, 3)
    optimizer = sf.nn.Adam(ours.parameters(), 0.01, betas=(0.7, 0.95), max_grad_norm=max_norm)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, betas=(0.7, 0.95))
    for _ in range(20):
        optimizer.minimize(ours(x).square().mean())
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or np.inf)
        reference.step()
    close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_adam_never_applies_a_non_finite_update(poison):
    net = sf.nn.mlp(3, [], 1)
    optimizer = sf.nn.Adam(net.parameters(), 0.1)
    optimizer.minimize(net(torch.ones(1, 3)).sum())
    before = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
    optimizer.minimize(net(torch.ones(1, 3)).sum() * poison)
    before[1]["skipped"] += 1
    assert_same((net.state_dict(), optimizer.state_dict()), before)


@pytest.mark.slow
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


def test_actions_are_scaled_to_their_bounds_where_there_are_any():
    space = spaces.Box(np.float32([0, -np.inf, 1]), np.float32([4, np.inf, np.inf]))
    actions = sf.nn.ActionMap(space)(torch.tensor([[0.5, 7, -3], [9, -7, 3]]))
    assert actions.tolist() == [[3, 7, 1], [4, -7, 3]]


@pytest.mark.parametrize(
    "shape", [(84, 84, 3), (3, 40, 48), (4, 16, 16, 3), (4, 3, 16, 16), (20, 20)]
)
def test_images_of_every_layout_are_encoded(shape):
    encoder = sf.nn.Encoder(spaces.Box(0, 255, shape, np.uint8))
    assert (
        encoder(torch.zeros(2, *shape, dtype=torch.uint8)).shape
        == (2, encoder.features)
        == (2, 256)
    )


def test_the_order_of_dict_keys_does_not_matter():
    box = spaces.Box(-9, 9, (1,))
    one, other = (sf.nn.Encoder(spaces.Dict([(key, box) for key in keys])) for keys in ("ab", "ba"))
    obs = {"b": torch.tensor([[2.0]]), "a": torch.tensor([[1.0]])}
    assert one(obs).tolist() == other(obs).tolist() == [[1, 2]]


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
