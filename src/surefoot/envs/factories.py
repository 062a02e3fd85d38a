"""Envs that are stepped one by one: from factories of Gymnasium's or PettingZoo's, or an object."""

import dataclasses
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np

from surefoot.core.errors import ConfigError, notify
from surefoot.engines.serial import Factory
from surefoot.envs import given, groups, table, trials, upstream
from surefoot.envs.env import Env
from surefoot.envs.games import members_of
from surefoot.envs.host import HostEnv
from surefoot.envs.table import Kind, Request
from surefoot.envs.world import World

_IN_USE = weakref.WeakValueDictionary[int, Env]()
"""The envs that step a user's own object, by its id."""


def env_that_steps(source: object) -> Env | None:
    """The open env whose slot is this very object, if there is one."""
    env = _IN_USE.get(id(source))
    return env if env and not env._root._closed else None


def release(source: object) -> None:
    """Give an object back to its user, without closing it."""
    _IN_USE.pop(id(source), None)


def from_object(source: Any, copies: given.Copies | None, request: Request) -> Env:
    slots = len(getattr(source, "possible_agents", [source]))
    if copies and (request.num_envs > slots or env_that_steps(source)):
        if request.num_envs > slots:
            notify(f"the slots are copies of this {request.name}. Change them with env.set_attr.")
        return from_copies(copies, request)
    if request.num_envs > slots or env_that_steps(source):
        raise ConfigError(
            f"This {request.name} cannot be copied as it is, so it can fill only one slot of one "
            "env. Pass its class, or a function that builds a new one."
        )
    env = _IN_USE[id(source)] = from_factories([lambda: source], request, spare=copies)
    return env


def from_copies(copies: given.Copies, request: Request) -> Env:
    each = [functools.partial(copies, slot) for slot in range(request.num_envs)]
    return from_factories(each, request, spare=copies)


def from_callables(source: object, request: Request) -> Env:
    if isinstance(source, list | tuple):
        return from_factories([_with_options(x, request) for x in source], request, is_list=True)
    return from_factories([_with_options(source, request)] * request.num_envs, request)


def from_factories(
    factories: Sequence[Factory],
    request: Request,
    *,
    limit: int | None = None,
    obstacle: str | None = None,
    is_list: bool = False,
    spare: Factory | None = None,
) -> Env:
    """Unless they are the user's list, they are alike, and a game needs only some of them.

    For a user's object, `spare` makes the copies that are tried for the env's world.
    """
    build = table.choose(Kind.GYMNASIUM, request, obstacle).builders[Kind.GYMNASIUM]
    *ready, tried = [
        functools.partial(upstream.build_from, x, request.action_mask)
        for x in (*factories, spare or factories[0])
    ]
    env = build(request, ready, limit)
    (members,) = env._visit(members_of, np.arange(len(ready)) == 0)
    if members:
        if request.action_repeat > 1:
            env.close()
            raise ConfigError("Agents may leave at any step, so action_repeat cannot be above 1.")
        if not is_list and (games := math.ceil(request.num_envs / members[0])) < len(ready):
            env.close()
            env = build(request, ready[:games], limit)
        env = groups.GroupEnv(cast(HostEnv, env), *members)
    return _with_trial(env, tried, is_list, is_used=spare is not None)


def _with_trial(env: Env, factory: Factory, is_list: bool, is_used: bool) -> Env:
    """The envs are read and copied in whichever process runs the first."""
    first = np.arange(env.num_envs) == 0
    built = env._visit(trials.content_of, first | is_list)
    trial = functools.partial(trials.of_gymnasium, factory=factory, built=built[0], is_used=is_used)

    def world(env: Env) -> World:
        (found,) = env._visit(trial, first)
        return found | trials.of_other_slots([whole for whole, _ in built], found)

    env._spec = dataclasses.replace(env._spec, world=world)
    return env


def _with_options(source: object, request: Request) -> Callable[[], gym.Env]:
    """A function of no arguments, from one that takes the `env_kwargs`."""
    if not callable(source):
        raise ConfigError(
            f"An env cannot be made from a {type(source).__name__}. Pass a task's name, a Task, a "
            "Simulator, a Brax or Playground env, a gymnasium.Env, or a function that builds one."
        )
    try:
        inspect.signature(source).bind(**request.env_kwargs)
    except TypeError as error:
        raise ConfigError(
            f"{request.name} cannot be called with the env_kwargs {request.env_kwargs}: {error}."
        ) from error
    except ValueError:  # it has no signature to check
        pass
    return functools.partial(source, **request.env_kwargs)
