"""A new run from another's networks and normalisers."""

import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from doubles import Match
from helpers import assert_same, weights
from small_agents import small
from stored_agents import RELEASES, users_algorithm

import surefoot as sf
from surefoot.cli.main import main

OBS = torch.linspace(-1, 1, 15).reshape(5, 3)


def pendulums(num_envs=4, **options):
    return sf.make("Pendulum-v1", num_envs, seed=0, **options)


@pytest.mark.parametrize("name", ["PPO", "SAC", "Sunrise"])
def test_it_takes_what_was_learnt_and_keeps_its_own_settings(name, capsys):
    old = small(name, pendulums(), use_sde=True).learn(96)
    old.save("old")
    env = pendulums(3, env_kwargs={"g": 2.0})
    new, fresh = (small(name, env, seed=1, use_sde=True, learning_rate=0.5) for _ in range(2))
    assert new.warm_start("old") is new and new.steps == 0
    assert "Did not fit" not in capsys.readouterr().err
    assert_same(new.predict(OBS), old.predict(OBS))
    now, before, own = weights(new), weights(old), weights(fresh)
    for part in now.keys() - {"policy", "reward_normalizer"}:
        assert_same(now[part], (before if "critic" in part and "optim" not in part else own)[part])
    assert not torch.equal(new.learn(48).predict(OBS), old.predict(OBS))


def test_a_temperature_is_taken_only_if_it_is_learnt():
    old = small("SAC", pendulums()).learn(64)
    old.save("old")
    assert_same(small("SAC", pendulums()).warm_start("old").log_alpha, old.log_alpha)
    fixed = small("SAC", pendulums(), ent_coef=0.25).warm_start("old")
    assert fixed.log_alpha.exp().item() == pytest.approx(0.25)


def test_the_reward_scale_is_taken_and_then_follows_new_rewards():
    old = small("PPO", pendulums()).learn(64)
    old.reward_normalizer.moments.count.fill_(10**9)
    old.save("old")
    env = sf.transforms.MapReward(pendulums(), lambda reward: 1000 * reward)
    new = small("PPO", env).warm_start("old")
    scale, before = new.reward_normalizer.moments.var, old.reward_normalizer.moments.var
    assert scale == before and not new.reward_normalizer.running_return.any()
    new.learn(64)
    assert scale > 1000 * before


def test_a_policy_alone_gives_no_critic_and_its_target_follows_it(capsys):
    td3 = users_algorithm()
    old = td3(pendulums(), td3.Config(net_arch=(8,), buffer_size=99, compile=False), seed=0)
    old.save("old", training_state=False)
    new = td3(pendulums(), old.config, seed=1).warm_start("old")
    assert_same(weights(new)["target_actor"], weights(old)["actor"])
    assert_same(weights(new)["target_critics"], weights(new)["critics"])
    said = capsys.readouterr().err
    assert "took policy, target_actor. Did not fit: critics (not in the file)" in said


def test_layers_that_do_not_fit_are_named(capsys):
    old = small("PPO", pendulums(), net_arch=(16, 16)).learn(32)
    old.save("old")
    new = small("PPO", pendulums(), seed=1, net_arch=(16, 8)).warm_start("old")
    assert "is [8, 16] here and [16, 16] there" in capsys.readouterr().err
    assert_same(new.policy.actor.body[0].weight, old.policy.actor.body[0].weight)
    assert not new.policy.actor.head.bias.any() and old.policy.actor.head.bias.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "relu"}, "activation='tanh'"),
        ({"normalize_observations": False}, "normalize_observations=True"),
    ],
)
def test_weights_that_fit_and_would_mean_something_else_are_refused(change, message, capsys):
    small("PPO", pendulums(), net_arch=(16, 16)).save("old")
    with pytest.raises(sf.CheckpointError, match=message):
        small("PPO", pendulums(), net_arch=(16, 16), **change).warm_start("old")
    small("PPO", pendulums(), net_arch=(16,)).warm_start("old")
    assert "has no policy/actor.body.2" in capsys.readouterr().err


def test_each_entry_of_an_observation_keeps_its_own_statistics():
    env = sf.make(lambda: Match("box", "dict"), 4, seed=0)
    old = small("PPO", env, actor_keys=("noise",)).learn(64)
    old.save("old")
    space = type(env.observation_space)(noise=env.observation_space["noise"])
    fewer = sf.transforms.MapObservation(env, lambda obs: {"noise": obs["noise"]}, space)
    new, obs = small("PPO", fewer, actor_keys=("noise",)).warm_start("old"), env.observe()
    assert_same(new.predict(obs), old.predict(obs))


def test_it_reaches_a_device_and_takes_a_released_run(device):
    path = RELEASES / "f70b393/files/run"
    old = sf.load(path)
    env = sf.make(old.env.name, 3, device=device)
    new, obs = type(old)(env, old.config).warm_start(path), old.env.observe()
    torch.testing.assert_close(new.predict(obs), old.predict(obs))


def test_what_cannot_be_a_warm_start_is_refused():
    small("PPO", sf.make("CartPole-v1", 4), net_arch=(5,)).save("other")
    new = small("SAC", pendulums())
    before = weights(new)
    with pytest.raises(sf.CheckpointError, match=r"Nothing in other \(PPO on CartPole-v1\) fits"):
        new.warm_start("other")
    with pytest.raises(sf.CheckpointError, match="no checkpoint"):
        new.warm_start("missing")
    assert_same(weights(new), before)
    with pytest.raises(sf.ConfigError, match="new agent"):
        new.learn(1).warm_start("other")


@pytest.mark.slow
def test_a_fine_tuned_run_resumes_without_its_source_and_overwrites_no_other(capsys):
    def train(*flags):
        small = ["--n-steps=8", "--n-epochs=1", "--no-compile", "--quiet", "--seed=0"]
        small += ["--lr-schedule=constant", "--normalize-observations=true"]
        return main(["train", "ppo", "Pendulum-v1", *small, *flags])

    assert train("--num-envs=4", "--steps=64", "--out=base") == 0
    assert train("--num-envs=4", "--steps=96", "--out=base", "--init=base") == 1
    assert "did not start from base" in capsys.readouterr().err
    assert train("--num-envs=2", "--steps=16", "--out=tuned", "--init=base") == 0
    assert sf.load("tuned").policy.normalizer.moments[0].count == 64 + 16
    shutil.rmtree("base")
    assert main(["resume", "tuned", "--steps=32", "--quiet"]) == 0
    assert sf.load("tuned").policy.normalizer.moments[0].count == 64 + 32
    assert tomllib.loads(Path("tuned/config.toml").read_text())["init"] == "base"


def test_nothing_of_soaps_state_is_taken():
    def soap():
        return small("PPO", sf.make("Pendulum-v1", 2, seed=0), optimizer="soap")

    soap().learn(64).save("old")
    new, fresh = soap().warm_start("old"), soap()
    torch.testing.assert_close(new.optimizer.state_dict(), fresh.optimizer.state_dict())
