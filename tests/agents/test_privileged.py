"""An entry called `privileged` reaches an actor only if `actor_keys` names it."""

import dataclasses

import pytest
import torch
from gymnasium.spaces import Box, Dict
from jax_doubles import Pendulum
from small_agents import ON_ANY_ENGINE, small

import surefoot as sf


def with_secret(env, name="privileged"):
    space = Dict({"state": env.observation_space, name: Box(-9, 9, (1,))})
    return sf.transforms.MapObservation(env, lambda x: {"state": x, name: x[:, :1] * 2}, space)


def inputs(module):
    return next(x for x in module.modules() if isinstance(x, sf.nn.Encoder)).features


@pytest.mark.parametrize(
    "name", [*ON_ANY_ENGINE, "DQN", "Distill", pytest.param("SHAC", marks=pytest.mark.slow)]
)
def test_the_actor_does_without_it_and_the_critic_sees_it(name):
    if name == "SHAC":
        plain = sf.make(Pendulum(), 4, seed=0, requires_grad=True)
    else:
        plain = sf.make("CartPole-v1" if name == "DQN" else "Pendulum-v1", 4, seed=0)
    (size,), env = plain.observation_space.shape, with_secret(plain)
    agent, obs = small(name, env).learn(32), env.observe()
    assert torch.equal(agent.session(4)({"state": obs["state"]}), agent.session(4)(obs))
    critics = [x for key, x in vars(agent).items() if key in ("critic", "critics")]
    assert [inputs(x) for x in (agent.policy, *critics)] == [size] + [size + 1] * len(critics)
    assert inputs(small(name, env, actor_keys=("privileged", "state")).policy) == size + 1
    agent.config = dataclasses.replace(agent.config, actor_keys=None)
    assert agent.config.actor_keys == ("state",)


def test_an_algorithm_that_would_show_it_to_its_actor_is_refused():
    class Bare(sf.Agent):
        def build(self, networks):
            self.policy = sf.nn.Encoder(self.observation_space)

        def iterate(self):
            raise NotImplementedError

    env = with_secret(sf.make("Pendulum-v1"), "privileged_state")
    with pytest.raises(sf.ConfigError, match="does not read actor_keys"):
        Bare(env)
    assert Bare(env, sf.AgentConfig(actor_keys=("privileged_state", "state"))).policy.features == 4
