"""Gives effect to an agent's settings, when it is new and when they change, or refuses them."""

import dataclasses
from collections.abc import Collection

from torch import nn

from surefoot.agents import recipe, registry
from surefoot.agents.config import AgentConfig, changes, defaults_of, has_schedule
from surefoot.agents.state import Learner
from surefoot.core.errors import ConfigError

_HELD_BY_PARTS = ("learning_rate", "gamma", "max_grad_norm")
"""Settings that optimisers, buffers and normalisers keep under the same names."""


def check_settings(agent: Learner) -> None:
    """Refuse what has no effect on a new agent. A default or a recipe's value is never refused."""
    config, state, env = agent.config, agent._training_state, agent.env
    tuned = recipe.for_env(type(agent), env), state.recipe or {}
    state.settings.chosen = set(changes(config, defaults_of(config), *tuned))
    _check_used(agent, config, state.settings.chosen)
    if config.symmetry and isinstance(why := env._spec.mirror, str):
        raise ConfigError(f"symmetry has no effect on {env.name}: {why}. Leave it out.")


def change_config(agent: Learner, config: AgentConfig) -> AgentConfig:
    """Give effect to an assigned config. What `build` has read can change only in its parts."""
    old = agent.config
    if not isinstance(config, agent.Config):
        raise ConfigError(f"agent.config must be a {agent.Config.__name__}, not {config!r}.")
    # The agent has filled these in, so a config that lacks them asks for no change.
    filled = ["actor_keys", *["schedule_steps"] * has_schedule(config)]
    kept = {name: getattr(old, name) for name in filled if getattr(config, name) is None}
    config = dataclasses.replace(config, **kept)
    _check_used(agent, config, changes(config, vars(old), defaults_of(config)))
    built_in = agent._training_state.settings.in_build - old.adjustable()
    for name in changes(config, vars(old)):
        if name in built_in and not _holders(agent, name):
            raise ConfigError(
                f"{name} cannot change, since this agent was built with {getattr(old, name)!r}. "
                "Make a new agent, and begin it from this one's checkpoint with warm_start."
            )
    restore_config(agent, config)
    return config


def restore_config(agent: Learner, config: AgentConfig) -> None:
    """Give an agent a changed config, unchecked, and pass the changes on to its parts."""
    for name in changes(config, vars(agent.config)):
        for part in _holders(agent, name):
            setattr(part, name, getattr(config, name))
    vars(agent)["config"] = config


def _check_used(agent: Learner, config: AgentConfig, names: Collection[str]) -> None:
    """Only our own algorithms are held to `unused`, since a subclass may have other uses."""
    unused = config.unused() if registry.owner_of(type(agent)) == "surefoot" else {}
    unused |= {"stagger_steps": "with one env"} if agent.num_envs == 1 else {}
    if name := min(unused.keys() & names, default=None):
        value = getattr(config, name)
        raise ConfigError(f"{name}={value!r} has no effect {unused[name]}. Leave it out.")


def _holders(agent: Learner, name: str) -> list[nn.Module]:
    """The parts that hold this setting's present value, and can take another."""
    modules = agent._training_state.inventory.modules if name in _HELD_BY_PARTS else []
    value = getattr(agent.config, name, None)
    return [x for x in modules if hasattr(x, name) and getattr(x, name) == value]
