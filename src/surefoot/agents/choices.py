"""Refuses the settings that a user has chosen, and that would have no effect."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TypeVar

from gymnasium import Space
from gymnasium.spaces import Dict

from surefoot.agents import recipe
from surefoot.agents.config import AgentConfig, defaults_of, has_schedule
from surefoot.agents.learner import Learner
from surefoot.agents.watch import READS
from surefoot.core.errors import ConfigError, warn
from surefoot.nn.encoder import without_privileged

ConfigT = TypeVar("ConfigT", bound=AgentConfig)

_READ_BY_AGENT = {"compile", "compile_after", "stagger_steps"}


_is_stored = ContextVar("is_stored", default=False)


@contextlib.contextmanager
def as_stored() -> Iterator[None]:
    """Within, an agent is made for a stored run, so `actor_keys=None` means all entries."""
    outer = _is_stored.set(True)
    try:
        yield
    finally:
        _is_stored.reset(outer)


def with_actor_keys(config: ConfigT, space: Space) -> ConfigT:
    """A config that keeps `privileged` from the actor, unless it names the actor's entries."""
    if config.actor_keys is None and not _is_stored.get() and (keys := without_privileged(space)):
        return dataclasses.replace(config, actor_keys=keys)
    return config


def check_actor_keys(agent: Learner) -> None:
    """Refuse an algorithm whose actor would see more than its config says."""
    keys, space = agent.config.actor_keys, agent.observation_space
    hides_some = keys is not None and isinstance(space, Dict) and set(keys) != set(space)
    watch = agent._training_state.settings
    if hides_some and "actor_keys" not in watch.in_build | watch.in_constructor:
        raise ConfigError(
            f"{type(agent).__name__}.build does not read actor_keys, so its actor would see more "
            f"than {keys}. Pass config.actor_keys to its Encoder, or name all entries there."
        )


def check_settings(agent: Learner) -> None:
    """For an agent that has taken no step. A default, or a value of its recipe, is no choice."""
    config, state, env = agent.config, agent._training_state, agent.env
    chosen = set(changes(defaults_of(config), config))
    for tuned in (recipe.for_env(type(agent), env), state.recipe or {}):
        chosen &= changes(tuned, config).keys()
    _check_used(agent, config, sorted(chosen))
    state.settings.to_check = chosen - state.settings.in_build - _READ_BY_AGENT
    if config.symmetry and isinstance(why := env._spec.mirror, str):
        raise ConfigError(f"symmetry has no effect on {env.name}: {why}. Leave it out.")


def check_read(agent: Learner) -> None:
    """After the first update: refuse a choice that the algorithm has neither read nor can."""
    watch = agent._training_state.settings
    if watch.to_check:
        watch.to_check -= watch.in_constructor
        if unread := watch.to_check - watch.named():
            raise _no_effect(agent.config, min(unread), f"in {type(agent).__name__}")


def warn_of_unread(agent: Learner) -> None:
    """A user's algorithm may yet read a setting that its code names, so none is refused."""
    watch = agent._training_state.settings
    unread, watch.to_check = watch.to_check, set()
    for name in sorted(unread):
        warn(
            f"{type(agent).__name__} has not read {name}={getattr(agent.config, name)!r} so far. "
            "See whether it needs another setting switched on."
        )


def completed(agent: Learner, config: AgentConfig) -> AgentConfig:
    """An assigned config, with the values that the agent had worked out in place of None."""
    old, kind = agent.config, agent.Config
    if not isinstance(config, kind):
        raise ConfigError(f"agent.config must be a {kind.__name__}, not {type(config).__name__}.")
    if config.schedule_steps is None and old.schedule_steps and has_schedule(config):
        config = dataclasses.replace(config, schedule_steps=old.schedule_steps)
    return with_actor_keys(config, agent.observation_space) if old.actor_keys else config


def changes(old: Mapping[str, object], new: AgentConfig) -> dict[str, object]:
    """The settings of `new` that do not have these values."""
    before = {name: tuple(x) if isinstance(x, list) else x for name, x in old.items()}.items()
    return {name: x for name, x in vars(new).items() if (name, x) not in before}


def check_changes(agent: Learner, config: AgentConfig, changed: Mapping[str, object]) -> None:
    """Refuse a change that nothing would read. Those that `build` reads are `reconfigure`'s."""
    state, defaults = agent._training_state, defaults_of(config)
    watch, chosen = state.settings, [k for k, x in changed.items() if x != defaults[k]]
    _check_used(agent, config, chosen)
    for name in changed.keys() - watch.in_iterations - watch.in_build - _READ_BY_AGENT:
        if name in watch.in_constructor:
            raise built_in(agent.config, name, changed[name])
        if name in chosen and state.has_learnt and name not in watch.named():
            raise _no_effect(config, name, f"in {type(agent).__name__}")
        if name in chosen and not state.has_learnt:
            watch.to_check.add(name)


def check_attribute(agent: Learner, name: str) -> None:
    """Refuse a new attribute that is meant as a setting, unless the algorithm itself sets it."""
    if READS.get() is None and name in vars(agent.config) and not hasattr(type(agent), name):
        watch = agent._training_state.settings
        if name not in watch.in_constructor:
            raise ConfigError(
                f"agent.{name} is no setting, so assigning to it has no effect. Write "
                f"agent.config = dataclasses.replace(agent.config, {name}=...)."
            )


def built_in(config: AgentConfig, name: str, value: object) -> ConfigError:
    return ConfigError(
        f"{name} cannot become {value!r}, since this agent was built with "
        f"{getattr(config, name)!r}. Make a new agent with that setting, and begin it from this "
        "one's checkpoint with warm_start."
    )


def _check_used(agent: Learner, config: AgentConfig, names: list[str]) -> None:
    unused = config.unused() | ({"stagger_steps": "with one env"} if agent.num_envs == 1 else {})
    for name in filter(unused.__contains__, names):
        watch = agent._training_state.settings
        # A user's subclass may have a use for what its parent has none for.
        if name not in watch.in_constructor | watch.named(by_users=True):
            raise _no_effect(config, name, unused[name])


def _no_effect(config: AgentConfig, name: str, why: str) -> ConfigError:
    return ConfigError(f"{name}={getattr(config, name)!r} has no effect {why}. Leave it out.")
