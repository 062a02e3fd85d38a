"""The settings that RL Zoo's recipes use have their meanings."""

import itertools

import pytest
import torch
from doubles import counters
from helpers import assert_same, weights
from small_agents import small

import surefoot as sf
from surefoot.cli.main import main


def pendulums():
    return sf.make("Pendulum-v1", 2, seed=0, max_episode_steps=7)


def test_the_clip_range_falls_and_the_loss_uses_it():
    options = {"learning_rate": 0.01, "n_epochs": 4, "clip_range": 0.4}
    falling, rows = (
        small("PPO", pendulums(), clip_schedule="linear", schedule_steps=64, **options),
        [],
    )
    constant = small("PPO", pendulums(), **options)
    torch.testing.assert_close(weights(falling.learn(16, rows.append)), weights(constant.learn(16)))
    falling.learn(48, rows.append)
    assert [row["clip_range"] for row in rows] == pytest.approx([0.4, 0.3, 0.2, 0.1])
    steady = []
    constant.learn(48, steady.append)
    assert rows[-1]["clip_fraction"] > steady[-1]["clip_fraction"]


@pytest.mark.slow
def test_the_command_line_lets_the_clip_range_fall_over_its_steps():
    flags = "--lr-schedule=constant --clip-schedule=linear --num-envs=2 --n-steps=8 --steps=32"
    assert main(f"train ppo Taxi-v4 {flags} --out=run --quiet".split()) == 0
    assert sf.load("run").config.schedule_steps == 32


def noise_draws(agent, steps):
    """The steps of a slot at which gSDE's noise was new."""
    actor, seen = agent.policy.actor, []
    explore = actor.explore
    actor.explore = lambda obs: seen.append(actor.noise.clone()) or explore(obs)
    agent.learn(2 * steps)
    return [t for t, (a, b) in enumerate(itertools.pairwise(seen), 1) if not torch.equal(a, b)]


@pytest.mark.parametrize("name", ["SAC", "PPO"])
@pytest.mark.parametrize(
    ("length", "period", "expected"),
    [
        (1, 5, [5, 10]),
        (4, 6, [6]),
        (4, -1, [4, 8]),
        (4, 2, [2, 4, 6, 8, 10]),
        (4, 3, [3, 4, 7, 8, 11]),
    ],
)
def test_gsde_noise_is_held_for_its_period(name, length, period, expected):
    options = {"n_steps": length} if name == "PPO" else {"train_freq": length, "learning_starts": 0}
    agent = small(name, pendulums(), use_sde=True, sde_sample_freq=period, **options)
    assert noise_draws(agent, 12) == expected
    assert "actor.noise" in agent.policy.state_dict()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PPO", {"clip_schedule": "linear", "schedule_steps": 99}),
        ("SAC", {"train_freq": 1, "normalize_rewards": True, "target_update_interval": 4}),
        ("SAC", {"train_freq": 1, "train_freq_unit": "episode", "use_sde_at_warmup": True}),
    ],
)
def test_a_run_resumes_exactly_within_a_long_noise_period(name, options):
    agent = small(name, pendulums(), use_sde=True, sde_sample_freq=13, **options).learn(32)
    agent.save("agent")
    assert_same(weights(sf.load("agent").learn(32)), weights(agent.learn(32)))


def test_gsde_at_warm_up_acts_by_the_policy_and_learns_nothing():
    options = {"use_sde": True, "log_std_init": -20, "normalize_observations": False}
    for at_warmup in (False, True):
        agent = small("SAC", pendulums(), use_sde_at_warmup=at_warmup, **options).learn(16)
        stored = agent.replay.gather(torch.arange(16))
        assert agent.updates == 0
        assert torch.allclose(2 * stored.action, agent.predict(stored.obs), atol=1e-5) == at_warmup
    with pytest.raises(sf.ConfigError, match="needs use_sde"):
        sf.SACConfig(use_sde_at_warmup=True)


def test_sac_can_train_after_each_episode_for_as_many_steps_as_it_took():
    options = {"train_freq_unit": "episode", "gradient_steps": -1, "learning_starts": 0}
    agent, rows = small("SAC", sf.make(counters(3)), train_freq=2, **options), []
    agent.learn(7, rows.append)
    assert [row["steps"] for row in rows] == [6, 12] and agent.updates == 12
    endless = small("SAC", sf.make(counters(None)), buffer_size=5, **options)
    assert endless.learn(1).steps == 5


def test_targets_move_once_an_interval():
    options = {"train_freq": 1, "gradient_steps": 1, "learning_starts": 0}
    agent, moved = small("SAC", pendulums(), target_update_interval=3, **options), []
    for _ in range(6):
        before = agent.target_critics.body[0].weight.clone()
        moved.append(not torch.equal(before, agent.learn(1).target_critics.body[0].weight))
    assert moved == [True, False, False] * 2


def test_with_normalized_rewards_sac_learns_the_same_at_any_scale():
    def trained(scale):
        env = sf.transforms.MapReward(pendulums(), lambda reward: scale * reward)
        return small("SAC", env, normalize_rewards=True).learn(48).critics.state_dict()

    torch.testing.assert_close(trained(1), trained(1024))


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_the_critic_can_have_sizes_of_its_own(name):
    agent = small(name, pendulums(), net_arch=(5,), critic_net_arch=(6, 7)).learn(32)
    critic = agent.critic[1] if name == "PPO" else agent.critics.body
    assert [layer.out_features for layer in critic[::2]] == [6, 7, 1]
    assert agent.policy.actor.head.in_features == 5
