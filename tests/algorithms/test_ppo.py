import math

import gymnasium
import pytest
import torch
from doubles import Match, counters
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformAction
from helpers import assert_same

import surefoot as sf
from surefoot.algorithms.ppo import Batch, ppo_loss
from surefoot.cli.main import main


def test_the_loss_by_hand():
    t = torch.tensor
    batch = Batch(
        None,
        None,
        torch.zeros(4),
        torch.zeros(4),
        t([1.0, -1, 1, 50]),
        t([1.0, 2, 3, 50]),
        t([True, True, True, False]),
        done=None,
        states={},
    )
    config = sf.PPOConfig(normalize_advantage=False, ent_coef=0.1)
    log_prob, entropy = t([2, 2, 0.5, 9]).log(), t([3.0, 3, 3, 9])
    loss, terms = ppo_loss(log_prob, entropy, torch.ones(4), batch, config, clip=0.2)
    assert terms["policy_loss"].item() == pytest.approx(-(1.2 - 2 + 0.5) / 3)
    assert terms["value_loss"].item() == pytest.approx(5 / 3)
    assert terms["approx_kl"].item() == pytest.approx((1.5 - math.log(2)) / 3)
    assert terms["clip_fraction"].item() == pytest.approx(1)
    assert loss.item() == pytest.approx(0.1 + 5 / 6 - 0.3)


def test_a_truncation_bootstraps_from_the_final_observation():
    env = sf.make(counters(None, 4), max_episode_steps=4)
    env.set_attr("pay", 0.0)
    config = sf.PPOConfig(
        n_steps=5, gamma=0.9, normalize_observations=False, normalize_rewards=False
    )
    agent = sf.PPO(env, config, seed=0)
    agent.critic = lambda obs: obs[:, 2]  # V(s) = s
    target = agent._training_batch(agent._collect()).target.view(5, 2)
    assert target[3].tolist() == pytest.approx([4 * 0.9, 0])


@pytest.mark.parametrize("center", [False, True])
def test_centred_values_have_their_targets_mean_without_any_learning(center):
    config = sf.PPOConfig(n_steps=32, n_epochs=1, normalize_rewards=False, center_values=center)
    agent = sf.PPO(sf.make("Pendulum-v1", 4, seed=0), config, seed=0)
    agent.optimizer.lr.zero_()
    rollout = agent._collect()
    target = agent._training_batch(rollout).target
    agent._learn_from(rollout, 0.2)
    error = (agent._training_batch(rollout).value - target).mean().abs()
    assert error < 1e-3 if center else error > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "observations", "options"),
    [
        ("discrete", "discrete", {}),
        ("multidiscrete", "dict", {}),
        ("multibinary", "image", {"learning_rate": 5e-4}),
        ("box", "vector", {"clip_range_vf": 0.5, "lr_schedule": "adaptive", "log_std_init": -1.5}),
        ("box", "dict", {"use_sde": True, "log_std_init": -2, "actor_keys": ["cue"]}),
    ],
)
def test_it_learns_in_every_kind_of_space(actions, observations, options):
    env = sf.make(lambda: Match(actions, observations), 16, seed=0)
    config = sf.PPOConfig(
        **{"n_steps": 8, "batch_size": 64, "n_epochs": 4, "learning_rate": 2e-3, **options}
    )
    agent = sf.PPO(env, config, seed=0)
    assert sf.evaluate(agent, env, 32).mean < 0.7
    assert sf.evaluate(agent.learn(4000), env, 32).mean > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("task", "goal"), [("CartPole-v1", 475), ("Pendulum-v1", -200)])
def test_the_shipped_recipe_learns(task, goal):
    assert main(f"train ppo {task} --seed=0 --compile=false --out=run --quiet".split()) == 0
    assert sf.evaluate(sf.load("run"), sf.make(task, 50), 50).mean >= goal


def metrics_of(steps=320, task="CartPole-v1", **options):
    agent, rows = sf.PPO(sf.make(task, 4, seed=0), sf.PPOConfig(n_steps=16, **options), seed=0), []
    agent.learn(steps, rows.append)
    return agent, rows


@pytest.mark.parametrize(
    "options", [{}, {"task": "Pendulum-v1", "use_sde": True, "sde_sample_freq": 3}]
)
def test_the_first_update_of_an_iteration_is_on_policy(options):
    _, rows = metrics_of(n_epochs=1, **options)
    assert max(row["approx_kl"] for row in rows) < 1e-6


def test_the_linear_schedule_follows_the_step_count():
    _, rows = metrics_of(256, learning_rate=1e-3, lr_schedule="linear", schedule_steps=256)
    assert [row["learning_rate"] for row in rows] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_the_adaptive_rate_follows_the_kl():
    _, rising = metrics_of(lr_schedule="adaptive", desired_kl=10.0)
    _, falling = metrics_of(lr_schedule="adaptive", desired_kl=1e-9)
    assert rising[-1]["learning_rate"] == pytest.approx(3e-4 * 1.2**4)
    assert falling[-1]["learning_rate"] == pytest.approx(3e-4 / 1.5**4)


def test_target_kl_ends_an_iterations_updates():
    assert metrics_of(64)[0].optimizer.steps == 10
    assert metrics_of(64, target_kl=1e-7, learning_rate=0.01)[0].optimizer.steps == 1


@pytest.mark.parametrize("recompute", [False, True])
def test_recomputed_advantages_follow_the_critic_and_keep_the_acting_policy(recompute):
    config = sf.PPOConfig(n_steps=16, n_epochs=2, gae_lambda=0, recompute_advantages=recompute)
    agent, epochs = sf.PPO(sf.make("Pendulum-v1", 2, seed=0), config, seed=0), []
    update = agent._update

    def watched(data, *rest):
        epochs.append((data, agent.critic(data.obs).detach()))
        return update(data, *rest)

    agent._update = watched
    agent.learn(32)
    (first, old_value), (second, new_value) = epochs
    assert (new_value - old_value).abs().max() > 1e-3
    value = new_value if recompute else old_value
    torch.testing.assert_close(second.target - second.advantage, value)
    # With no trace, a target is the reward and the discounted value of the slot's next step.
    torch.testing.assert_close((second.target - first.target)[:-2], 0.99 * (value - old_value)[2:])
    assert_same((second.log_prob, second.value), (first.log_prob, first.value))
    assert agent.reward_normalizer.moments.count == 32


@pytest.mark.parametrize(("coefficient", "comes_back"), [(0.0, False), (1.0, True)])
def test_the_bound_loss_brings_back_a_mean_whose_actions_are_all_clipped(coefficient, comes_back):
    config = sf.PPOConfig(
        n_steps=16, net_arch=(), learning_rate=0.02, log_std_init=-2, bound_coef=coefficient
    )
    agent = sf.PPO(sf.make("Pendulum-v1", 4, seed=0), config, seed=0)
    agent.policy.actor.head.bias.data.fill_(3.0)
    obs = agent.learn(64 * 20).env.observe()
    mean = agent.policy.actor(agent.policy.normalizer(obs)).mode()
    assert (mean.abs().max() < 1.5) == comes_back


@pytest.mark.parametrize(("mean", "loss"), [(0.9, 0), (-3.0, 4)])
def test_the_bound_loss_counts_real_actions_alone(mean, loss):
    space = Dict(gear=Discrete(5), push=Box(0, 10, (2,)))
    env = TransformAction(gymnasium.make("Pendulum-v1"), lambda x: x["push"][:1] / 5, space)
    config = sf.PPOConfig(n_steps=8, n_epochs=1, bound_coef=0.1)
    agent, rows = sf.PPO(sf.make(lambda: env), config, seed=0), []
    agent.policy.actor.head.weight.data.zero_()
    agent.policy.actor.head.bias.data.copy_(torch.tensor([mean, 0, 0, 0, 0, 0, 9]))
    agent.learn(8, rows.append)
    assert rows[0]["bound_loss"] == pytest.approx(loss)


def test_the_bound_loss_is_refused_for_actions_with_no_bounds():
    space = Box(-math.inf, math.inf, (1,))
    env = sf.make(lambda: TransformAction(gymnasium.make("Pendulum-v1"), lambda x: x, space))
    with pytest.raises(sf.ConfigError, match="bound_coef needs Box actions with bounds"):
        sf.PPO(env, sf.PPOConfig(bound_coef=0.1))


@pytest.mark.parametrize(("after", "seen"), [(None, 320), (1, 64), (128, 128), (129, 192)])
def test_the_normaliser_freezes_with_the_iteration_that_reaches_its_step(after, seen):
    agent, _ = metrics_of(n_epochs=1, freeze_normalizer_after=after)
    assert agent.policy.normalizer.moments[0].count == seen


def test_each_network_sees_only_its_keys():
    env = sf.make(lambda: Match("box", "dict"), 2, seed=0)
    agent = sf.PPO(
        env, sf.PPOConfig(n_steps=4, actor_keys=["cue"], critic_keys=["noise", "extra"]), seed=0
    )
    obs = agent.learn(8).env.observe()
    assert_same(agent.predict({"cue": obs["cue"]}), agent.predict(obs))
    assert agent.critic({"noise": obs["noise"], "extra": obs["extra"]}).shape == (2,)
    with pytest.raises(sf.ConfigError, match="Did you mean 'noise'"):
        sf.PPO(env, sf.PPOConfig(actor_keys=["noize"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.5}, "gamma must be at most 1"),
        ({"learning_rate": lambda _: 1e-3}, "learning_rate must be a finite number"),
        ({"learning_rate": float("nan")}, "finite number"),
        ({"n_steps": True}, "whole number"),
        ({"net_arch": [64, 0]}, "net_arch must be above 0"),
        ({"net_arch": {"pi": [64]}}, "a list"),
        ({"activation": "swish"}, "'tanh' or 'relu'"),
        ({"n_epoch": 3}, "Did you mean 'n_epochs'"),
        ({"use_sde": True}, "need Box actions"),
        ({"bound_coef": 0.1}, "needs Box actions with bounds"),
        ({"n_steps": 10**11}, "GiB.*Lower n_steps"),
        ({"net_arch": [10**6, 10**6]}, "GiB.*smaller net_arch"),
    ],
)
def test_an_impossible_setting_is_refused(options, message):
    with pytest.raises(sf.SurefootError, match=message):
        sf.PPO(sf.make("CartPole-v1"), sf.PPOConfig(**options))
