"""The builders give an algorithm of a user's own the networks that its config describes."""

import pytest
import torch
from gymnasium.spaces import Box, Dict
from torch import nn

import surefoot as sf

SPACE, ACTIONS = Dict(seen=Box(-1, 1, (2,)), secret=Box(-1, 1, (3,))), Box(0, 4, (1,))
OBS = {"seen": torch.ones(5, 2), "secret": torch.ones(5, 3)}


def widths(module):
    layers = [x for x in module.modules() if isinstance(x, nn.Linear | sf.nn.EnsembleLinear)]
    return [layers[0].in_features, *(x.out_features for x in layers)]


def test_each_network_has_its_own_keys_and_layers():
    config = sf.AgentConfig(
        net_arch=[6], critic_net_arch=[7, 8], actor_keys=["seen"], critic_keys=["secret"]
    )
    policy = sf.nn.policy_for(config, SPACE, ACTIONS, {}, squash=True)
    value = sf.nn.value_critic_for(config, policy, {})
    q = sf.nn.q_critics_for(config, policy, {}, members=3)
    assert [widths(x) for x in (policy, value, q)] == [[2, 6, 2], [3, 7, 8, 1], [4, 7, 8, 1]]
    assert (value(OBS).shape, q(OBS, policy(OBS)).shape) == ((5,), (3, 5))


@pytest.mark.parametrize("symmetry", [False, True])
def test_recurrence_finds_the_memory_within_each_network(symmetry):
    config = sf.AgentConfig(symmetry=symmetry)
    policy = sf.nn.policy_for(config, SPACE, ACTIONS, {}, memory=("gru", 4))
    value = sf.nn.value_critic_for(config, policy, {}, memory=("lstm", 3))
    seen, states = sf.nn.Recurrence({"actor": policy.actor, "critic": value}, 5, 8).advance(OBS)
    sides = 2 if symmetry else 1
    assert [x.shape[1] for x in states.values()] == [4 * sides, 6 * sides]
    assert isinstance(policy, sf.nn.RecurrentPolicy) and value(seen["critic"]).shape == (5,)


def test_orthogonal_weights_have_their_gains_and_spare_a_users_network():
    config, own = sf.AgentConfig(net_arch=[8]), nn.Linear(2, 8)
    before, networks = own.weight.clone(), {"actor": own}
    policy = sf.nn.policy_for(config, SPACE["seen"], ACTIONS, networks)
    value = sf.nn.value_critic_for(config, policy, networks)
    sf.nn.init_actor_critic(policy.actor, value)
    layers = [policy.actor.body[0], policy.actor.head, value[1][0], value[1][-1]]
    for layer, gain in zip(layers, [2**0.5, 0.01, 2**0.5, 1], strict=True):
        singular_values = torch.linalg.svdvals(layer.weight)
        torch.testing.assert_close(singular_values, torch.full_like(singular_values, gain))
    assert torch.equal(own.weight, before)
