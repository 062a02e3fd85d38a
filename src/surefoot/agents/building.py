"""Builds an agent from its config and its spaces."""

from collections.abc import Mapping

import torch
from gymnasium import Space
from torch import nn

from surefoot.agents import attributes
from surefoot.agents import networks as users_networks
from surefoot.agents.learner import Learner
from surefoot.agents.metrics import Statistics
from surefoot.agents.state import TrainingState
from surefoot.agents.watch import SettingsWatch
from surefoot.bridge import host
from surefoot.compiling.compiler import Compiler
from surefoot.core import machine, seeding, settings
from surefoot.core.errors import ConfigError
from surefoot.nn import modes
from surefoot.nn.streams import Stream


def set_up(
    agent: Learner,
    observation_space: Space,
    action_space: Space,
    num_envs: int,
    networks: Mapping[str, nn.Module] | None,
    device: torch.device,
    seed: int | None,
) -> None:
    """Build an agent that has only its config. It needs no env, since a loaded one has none."""
    if not isinstance(networks, Mapping | None):
        raise ConfigError(f"networks must be a dict with keys among {agent.network_names}.")
    networks = dict(networks or {})
    settings.check_names(networks, agent.network_names, "networks")
    agent.observation_space, agent.action_space = observation_space, action_space
    agent.device, agent.num_envs = device, num_envs
    agent.seed, agent.steps = seeding.resolve(seed), 0
    where = device if device.type == "meta" else host.CPU
    with modes.plain_torch(modes.Defaults(torch.float32, where)):
        agent._training_state = TrainingState(
            device,
            Stream(seeding.derive(agent.seed, "learning", machine.rank()), device),
            Compiler(device),
            Statistics(num_envs),
            SettingsWatch(type(agent), agent.config),
            seed_given=seed is not None,
            network_names=sorted(networks),
            networks=networks,
            reserved={*vars(agent), "_training_state"},
        )

        _build(agent)


def _build(agent: Learner) -> None:
    state, device = agent._training_state, agent.device
    for name, network in state.networks.items():
        if isinstance(network, nn.Module):  # or else its encoder refuses it
            users_networks.adopt(name, network)
    watching = state.settings.watching(agent.config, building=True)
    with Stream(seeding.derive(agent.seed, "weights"), host.CPU), watching:
        agent.build(dict(state.networks))
    if not isinstance(getattr(agent, "policy", None), nn.Module):
        raise ConfigError(f"{type(agent).__name__}.build must set self.policy to an nn.Module.")
    modules = attributes.Inventory(state.attributes(agent)).modules
    users_networks.adopt_encoded(modules, agent.observation_space)
    if not agent.dropout_in_policy:
        users_networks.silence(agent.policy)
    for name, value in state.attributes(agent).items():
        vars(agent)[name] = attributes.to_device(value, device)
    for module in modules:  # so that an `eval()` in `build` lasts
        vars(module).setdefault(users_networks.TRAINS, module.training)
    if users_networks.with_statistics(modules):
        sample = users_networks.ObservationSample(agent.observation_space, device)
        agent._observation_sample = sample
