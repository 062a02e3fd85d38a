"""PyTorch's global modes change nothing in what an agent learns."""

import contextlib

import pytest
import torch
from helpers import assert_same, weights
from jax_doubles import Pendulum
from small_agents import ON_ANY_ENGINE, small

import surefoot as sf


@contextlib.contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "float64": float64,
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "device": lambda: torch.device("simulated"),
}


def env_for(name):
    if name == "SHAC":
        return sf.make(Pendulum(), 4, seed=0, requires_grad=True)
    return sf.make("CartPole-v1" if name == "DQN" else "Pendulum-v1", 4, seed=0)


@pytest.mark.parametrize(
    "name", [*ON_ANY_ENGINE, "DQN", "Distill", pytest.param("SHAC", marks=pytest.mark.slow)]
)
def test_it_learns_the_same_in_every_mode(name):
    expected = weights(small(name, env_for(name)).learn(32).learn(32).learn(32))
    for mode in MODES.values():
        with mode():
            agent = small(name, env := env_for(name)).learn(32)
            agent.save("agent")
            agent = sf.load("agent", env_for(name)).learn(32)
            action = agent.session(1, deterministic=False)(env.observation_space.sample())
        assert env.action_space.contains(action)
        assert_same(weights(agent.learn(32)), expected)


def test_a_network_that_was_made_in_float64_learns():
    with float64():
        own = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        before = own[0].weight.float().clone()
        small("PPO", env_for("PPO"), networks={"actor": own}).learn(64)
    assert not torch.equal(own[0].weight, before) and own[1].running_mean.any()


def test_it_is_exported_under_float64():
    with float64():
        agent = small("PPO", env_for("PPO")).learn(32)
        sf.export(agent, "policy.pt2")
        exported, obs = torch.export.load("policy.pt2").module(), agent.env.observe()
        torch.testing.assert_close(exported(obs), agent.predict(obs))
