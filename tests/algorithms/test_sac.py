import math

import pytest
import torch
from doubles import Match
from gymnasium.spaces import Box
from helpers import assert_same, weights
from small_agents import small

import surefoot as sf
from surefoot.algorithms import sac, sunrise

t = torch.tensor


def test_the_losses_by_hand():
    batch = sf.Transitions(None, None, t([1.0, 2]), None, t([0.5, 0]), None, {})
    alpha, log_prob, weight = t([[0.1]]), t([[-2.0, 4]]), t([[0.5, 0.5]])
    target = sac.soft_target(batch, t([[[3.0, 9], [5, 7]]]), log_prob, alpha)
    assert target[0].tolist() == pytest.approx([1 + 0.5 * (3 + 0.2), 2])
    assert sac.critic_loss(t([[[2.0, 2], [3, 0]]]), t([[1.0, 2]]), weight) == 0.25 * (1 + 0 + 4 + 4)
    assert sac.actor_loss(t([[1.0, 3]]), log_prob, alpha, weight).item() == pytest.approx(
        (-1.2 - 2.6) / 2
    )
    assert sac.temperature_loss(t([[2.0]]), log_prob, -3, weight) == -2 * (-5 + 1) / 2


def test_sunrises_parts_by_hand():
    q = t([[[5.0, 0, 0]], [[5, 0.1, 100]]])
    expected = [1, 0.5 + 1 / (1 + math.exp(20 * 0.1 / math.sqrt(2))), 0.5]
    assert sunrise.confidence(q, 20).tolist() == pytest.approx(expected)
    candidates, q = torch.arange(4.0).view(2, 2, 1), t([[[2.0, 9], [0, 1]], [[2, 9], [3, 1]]])
    assert sunrise.most_promising(candidates, q, 0).ravel().tolist() == [0, 1]
    assert sunrise.most_promising(candidates, q, 1).ravel().tolist() == [2, 1]
    torch.manual_seed(0)
    masks = sunrise.bootstrap_masks(20_000, 5, 0.5, "cpu")
    assert masks.any(1).all() and masks.float().mean(0).tolist() == pytest.approx(
        [0.5 + 1 / 160] * 5, abs=0.015
    )


def test_five_members_start_different_each_with_twin_critics_of_its_own():
    agent = small("Sunrise", sf.make("Pendulum-v1"), n_members=5)
    obs = torch.randn(1, 3)
    actions = agent.policy.actor(obs).mode().detach().requires_grad_()
    assert len(actions.unique()) == 5 and len(agent.critics(obs, actions[0]).unique()) == 10
    torch.testing.assert_close(agent.predict(obs), 2 * actions.mean(0))
    (reached,) = torch.autograd.grad(agent.critics(obs, actions)[4:6].sum(), actions)
    assert (reached.ravel() != 0).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("name", ["SAC", "Sunrise"])
def test_a_terminal_target_equals_the_reward(name, monkeypatch):
    seen, real = [], sac.soft_target
    monkeypatch.setattr(
        sac,
        "soft_target",
        lambda batch, *rest: seen.append((batch, real(batch, *rest))) or seen[-1][1],
    )
    small(name, sf.make(lambda: Match("box"), 4, seed=0)).learn(32)
    batch, target = seen[0]
    assert_same(target, batch.reward.expand_as(target))


def test_a_member_learns_nothing_from_what_its_mask_leaves_out():
    agent = small("Sunrise", sf.make("Pendulum-v1", 4, seed=0)).learn(16)
    agent.replay.get_buffer("extras/mask")[:16] = t([True, False, True])
    before = {**weights(agent), "alpha": agent.log_alpha.detach().clone()}
    agent._update(True, True)
    after = {**weights(agent), "alpha": agent.log_alpha}

    def moved(*path):
        old, new = (sf.tree.paths(state)["/".join(path)] for state in (before, after))
        return (old != new).flatten(1).any(1).tolist()

    assert moved("policy", "actor.head.weight") == moved("alpha") == [True, False, True]
    assert moved("critics", "body.0.weight") == [True, True, False, False, True, True]


def test_updates_follow_their_ratio_and_delay():
    env = sf.make("Pendulum-v1", 4, seed=0)
    agent = small("SAC", env, gradient_steps=-1, policy_delay=4, ent_coef=0.3).learn(48)
    assert (agent.critic_optimizer.steps, agent.actor_optimizer.steps) == (32, 8)
    assert agent.log_alpha.exp().item() == pytest.approx(0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "observations", "options"),
    [
        ("SAC", "dict", {"n_critics": 4, "n_target_critics": 2, "layer_norm": True}),
        ("SAC", "image", {"learning_rate": 1e-3}),
        ("SAC", "vector", {"use_sde": True}),
        ("Sunrise", "discrete", {"n_candidates": 2, "gradient_steps": 3}),
    ],
)
def test_it_learns_in_every_kind_of_observation(name, observations, options):
    env = sf.make(lambda: Match("box", observations), 4, seed=0)
    settings = {
        "net_arch": (32, 32),
        "learning_rate": 5e-3,
        "ent_coef_init": 0.02,
        "batch_size": 32,
        "policy_delay": 1,
    }
    agent = small(name, env, **settings | options)
    assert sf.evaluate(agent, env, 16).mean < 0.6
    assert sf.evaluate(agent.learn(2000), env, 16).mean > 0.8


@pytest.mark.slow
def test_sac_learns_pendulum_with_its_compiled_update(capsys):
    config = sf.SACConfig(
        net_arch=(64, 64), learning_rate=2e-3, tau=0.02, gamma=0.98, gradient_steps=2, compile=True
    )
    agent = sf.SAC(sf.make("Pendulum-v1", 4, seed=0), config, seed=0).learn(6000)
    agent.save("agent")
    assert_same(weights(sf.load("agent").learn(200)), weights(agent.learn(200)))
    assert "eagerly" not in capsys.readouterr().err
    assert sf.evaluate(agent.learn(10_000), sf.make("Pendulum-v1", 50), 50).mean > -200


@pytest.mark.parametrize("name", ["SAC", "Sunrise"])
def test_the_constructor_says_why_an_action_space_cannot_work(name):
    unbounded = sf.transforms.MapAction(
        sf.make("Pendulum-v1"), torch.tanh, Box(-math.inf, math.inf, (1,))
    )
    for env in (sf.make("CartPole-v1"), unbounded):
        with pytest.raises(sf.ConfigError, match=r"finite bounds.*Use PPO"):
            small(name, env)
