"""BatchNorm, Dropout and their like, in every algorithm."""

import importlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same, weights
from jax_doubles import Pendulum
from small_agents import ON_ANY_ENGINE, small
from stored_agents import users_algorithm
from torch import nn
from torch.nn import functional as F

import surefoot as sf
from surefoot.agents import registry


class TwoSteps(gym.Env):
    """The first action chooses x. The second step pays -2 |x + 0.5|, and ends far away."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, discrete=False):
        self.action_space = gym.spaces.Discrete(5) if discrete else gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.x = None
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if self.x is not None:
            return np.float32([30, 30]), -2 * abs(self.x + 0.5), True, False, {}
        self.x = float(action[0] if self.action_space.shape else action / 2 - 1)
        return np.float32([1, self.x]), 0.0, False, False, {}


class Centre(nn.Module):
    """A user's own statistics: the batch's mean in training mode, and otherwise a running one."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(size))

    def forward(self, x):
        if self.training:
            self.running_mean = self.running_mean.lerp(x.detach().mean(0), 0.1)
        return x - (x.mean(0) if self.training else self.running_mean)


class OwnDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.3, self.training)


def instance_norm():
    norm = nn.InstanceNorm1d(4, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (4, 8)), norm, nn.Flatten())


LAYERS = {
    "dropout": lambda: nn.Dropout(0.3),
    "own dropout": OwnDropout,
    "rrelu": nn.RReLU,
    "batch norm": lambda: nn.BatchNorm1d(32),
    "lazy batch norm": nn.LazyBatchNorm1d,
    "untracked batch norm": lambda: nn.BatchNorm1d(32, track_running_stats=False),
    "instance norm": instance_norm,
    "own norm": lambda: Centre(32),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
    "hooked spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(32, 32)),
}
NOISE = ["dropout", "own dropout", "rrelu"]


def network(layer, inputs=3):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(inputs, 32), LAYERS[layer]())


def pendulums(num_envs=4):
    return sf.make("Pendulum-v1", num_envs, seed=0)


def example_td3(monkeypatch):
    monkeypatch.setattr(registry, "_DEFINED", dict(registry._DEFINED))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("own_algorithm").TD3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3"])
def test_batch_norm_learns_the_best_of_two_steps(name, monkeypatch):
    torch.manual_seed(0)
    own = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 32), nn.ReLU())
    cls = example_td3(monkeypatch) if name == "TD3" else getattr(sf, name)
    settings = {"learning_rate": 3e-3, "batch_size": 64, "learning_starts": 200, "train_freq": 1}
    settings |= {"net_arch": (32,), "normalize_observations": False, "compile": False}
    settings |= {
        "DQN": {"target_update_interval": 80},
        "SAC": {"ent_coef": 0.01, "tau": 0.05},
        "TD3": {"activation": "relu", "tau": 0.05},
    }[name]
    env = sf.make(lambda: TwoSteps(name == "DQN"), 7, seed=0)
    networks = {"actor" if name == "DQN" else "critic": own}
    agent = cls(env, cls.Config(**settings), networks=networks, seed=0).learn(4000)
    action = agent.predict(np.zeros(2, np.float32))
    assert (action / 2 - 1 if name == "DQN" else action[0]) == pytest.approx(-0.5, abs=0.1)
    assert own[0].running_mean[0] == pytest.approx(0.5, abs=0.1)  # no final observation counts


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("more", [{}, {"recurrent": "gru"}])
def test_ppo_compares_probabilities_of_one_function(layer, more):
    settings = {"learning_rate": 1e-12, "log_std_init": -2, "ortho_init": False} | more
    shared, rows = network(layer), []
    for networks in ({"actor": network(layer)}, {"actor": shared, "critic": shared}):
        agent = small("PPO", pendulums(), networks=networks, **settings).learn(96, rows.append)
    assert [row["approx_kl"] for row in rows] == pytest.approx([0] * 6, abs=1e-6)
    obs = agent.env.observe()
    torch.testing.assert_close(agent.session(4)(obs)[:1], agent.session(1)(obs[:1]))


class Far(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, discrete=False):
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return self.np_random.normal(5, 2, 3).astype(np.float32), 0.0, False, False, {}


@pytest.mark.parametrize("name", [*ON_ANY_ENGINE, "DQN", "Distill", "TD3"])
def test_statistics_are_learnt_and_targets_follow(name):
    env = sf.make(lambda: Far(name == "DQN"), 8, seed=0)
    cls = users_algorithm() if name == "TD3" else getattr(sf, name)
    networks = {x: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 4)) for x in cls.network_names}
    settings = {"networks": networks, "normalize_observations": False}
    if name == "TD3":
        config = cls.Config(normalize_observations=False, learning_starts=300, batch_size=8)
        agent = cls(env, config, networks=networks, seed=0)
    else:
        agent = small(name, env, **settings)
    found = sf.tree.paths(weights(agent.learn(384)))
    for statistic, value in [("running_mean", 5), ("running_var", 4)]:
        learnt = [x for path, x in found.items() if path.endswith(statistic)]
        assert len(learnt) >= len(networks)
        torch.testing.assert_close(
            torch.cat(learnt).mean(), torch.tensor(value * 1.0), atol=0.4, rtol=0
        )


@pytest.mark.parametrize("layer", NOISE)
@pytest.mark.parametrize(
    ("name", "role", "is_on"),
    [
        ("PPO", "actor", False),
        ("PPO", "critic", True),
        ("SAC", "critic", True),
        ("Distill", "actor", True),
        ("TD3", "critic", True),
    ],
)
def test_noise_is_on_only_where_gradients_are_taken(layer, name, role, is_on):
    own, seen = network(layer), set()
    env = pendulums()
    if name == "TD3":
        cls = users_algorithm()
        agent = cls(env, cls.Config(learning_starts=8, batch_size=8), networks={role: own})
    else:
        agent = small(name, env, networks={role: own})

    def note(module, inputs, output):
        noisy = not torch.equal(output, type(module).forward(module, *inputs))
        seen.add((torch.is_grad_enabled(), noisy))

    roots = [x for x in vars(agent).values() if isinstance(x, nn.Module)]
    for module in {x for root in roots for x in root.modules() if type(x) is type(own[1])}:
        module.register_forward_hook(note)
    agent.learn(64)
    assert (True, is_on) in seen and (True, not is_on) not in seen
    assert (False, True) not in seen


@pytest.mark.parametrize("layer", ["batch norm", "dropout", "own norm"])
def test_it_resumes_exactly_with_one_env(layer):
    def networks():
        return {"actor": network(layer), "critic": network(layer)}

    agent = small("SAC", pendulums(1), networks=networks(), train_freq=1).learn(20)
    agent.save("agent")
    loaded = sf.load("agent", networks=networks())
    assert_same(weights(loaded.learn(8)), weights(agent.learn(8)))


def test_the_export_is_the_policy_that_acts():
    agent = small("PPO", pendulums(), networks={"actor": network("batch norm")}, ortho_init=False)
    obs = agent.learn(64).env.observe()
    sf.export(agent, "policy.pt2")
    torch.testing.assert_close(torch.export.load("policy.pt2").module()(obs), agent.predict(obs))


@pytest.mark.slow
def test_gradients_pass_through_the_network_of_one_slot():
    networks = {"actor": network("batch norm", 2), "critic": network("batch norm", 2)}
    env, rows = sf.make(Pendulum(), 1, seed=0, requires_grad=True), []
    small("SHAC", env, networks=networks).learn(16, rows.append)
    assert all(row["grad_norm"] > 0 for row in rows)
    assert all(x[1].num_batches_tracked == 3 for x in networks.values())


@pytest.mark.slow
def test_it_compiles_whole(capsys):
    def both():
        return nn.Sequential(*network("batch norm"), nn.Dropout(0.3))

    networks, rows = {"actor": both(), "critic": both()}, []
    settings = {"learning_rate": 1e-12, "ortho_init": False, "compile": True}
    small("PPO", pendulums(), networks=networks, **settings).learn(96, rows.append)
    assert [row["approx_kl"] for row in rows] == pytest.approx([0] * 3, abs=1e-6)
    assert networks["actor"][1].running_mean.any() and "eagerly" not in capsys.readouterr().err


def test_the_rule_holds_for_networks_that_a_subclass_makes():
    class Normalised(sf.PPO):
        def build(self, networks):
            super().build({"actor": network("batch norm"), "critic": network("batch norm")})

    config = sf.PPOConfig(n_steps=8, learning_rate=1e-12, log_std_init=-2, ortho_init=False)
    agent = Normalised(pendulums(), config, seed=0).learn(64, (rows := []).append)
    assert [row["approx_kl"] for row in rows] == pytest.approx([0, 0], abs=1e-6)
    agent.save("agent")
    assert_same(weights(sf.load("agent").learn(32)), weights(agent.learn(32)))
    assert agent.policy.actor.encoder.module[1].running_mean.any()
