"""An env as plain data: what a checkpoint keeps in order to recognise it, or to build it again."""

import json
import os
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import torch

from surefoot.core import tree
from surefoot.core.errors import CheckpointError, notify
from surefoot.core.references import named, names_code
from surefoot.core.snapshot import is_plain, restore, snapshot
from surefoot.core.tree import Tree
from surefoot.envs import table, trials, world
from surefoot.envs.env import Env
from surefoot.envs.world import VERSION, Content, World

SET = "what set_attr changed|"
"""Begins the keys of the parts of a world that `set_attr` and `call` have made."""
_HARMLESS = ("command_range", "trained_on")
"""Entries of a task's `deployment` that change the meaning of no observation or action."""


class Description(TypedDict):
    name: str
    engine: str
    num_envs: int
    arguments: dict[str, Any]
    rebuildable: bool
    on_agent_device: bool
    deployment: Mapping[str, Any] | None
    uncompared: NotRequired[list[str]]
    """Entries of it that meant something else in the release that wrote the file."""
    world: World
    """As training began. It is empty in the files of releases that kept none."""
    attributes: dict[str, Tree]
    """Snapshots of what `set_attr` and `call` have changed by now."""
    unsaved: list[str]
    """The names of those that are not plain data."""


def describe(env: Env, agent_device: torch.device, known: World | None = None) -> Description:
    """Unless its world is `known`, that is as `env` is now."""
    changed = env._root._changed_attributes()
    return {
        "name": env.name,
        "engine": env.engine,
        "num_envs": env.num_envs,
        "arguments": env._spec.arguments,
        "rebuildable": env._spec.rebuildable,
        "on_agent_device": env.device == agent_device,
        "deployment": deployment(env),
        "world": as_built(env) | as_set(env) if known is None else known,
        "attributes": {name: snapshot(x) for name, x in changed.items() if is_plain(x)},
        "unsaved": [name for name, x in changed.items() if not is_plain(x)],
    }


def deployment(env: Env) -> Mapping[str, Any] | None:
    """The task's `deployment`, with what `set_attr` and `call` have changed."""
    spec, changed = env._spec, env._root._changed_attributes()
    is_stale = spec.deployment and changed
    return spec.deployment_with(changed) if is_stale and spec.deployment_with else spec.deployment


def other_controls(saved: Description, env: Env) -> list[str]:
    """The entries in which the tasks' `deployment` differs, if both have one."""
    both = json.dumps([saved["deployment"], deployment(env)])
    then, now = json.loads(both, parse_float=lambda x: round(float(x), 4))  # machines round apart
    ignored = (*_HARMLESS, *saved.get("uncompared", ()))
    return [key for key in then or () if now and key not in ignored and then[key] != now.get(key)]


def as_built(env: Env) -> World:
    """The world of an env and its transforms, before any `set_attr`."""
    transforms = Content(trials.layers_of(env)[1:], attributes=False).world()
    return env._spec.world(env._root) | {f"{key}|transform": x for key, x in transforms.items()}


def as_set(env: Env) -> World:
    return _as_set(env._root._changed_attributes())


def _as_set(changed: Mapping[str, object]) -> World:
    return world.of_values({SET: sorted(changed)} | {SET + x: changed[x] for x in changed})


def differences(one: Description, other: Description) -> list[str]:
    """How two runs' worlds differ, in words. The arguments of `make` are not compared."""
    return world.differences(one["world"], other["world"])


def departures(saved: Description, now: World) -> list[str]:
    """How a world is not the one in which a run goes on.

    The run brings back what `set_attr` had changed. So an attribute may be left unset, or be set
    as it was when the run began, or as the run left it.
    """
    began, left = saved["world"], _as_set(restore(None, saved["attributes"]))
    found = world.differences(began, {x: now[x] for x in now if not x.startswith(SET)})
    for key in [x for x in now if x.startswith(SET) and x != SET and SET in began]:
        known = [x[key] for x in (began, left) if key in x]
        is_unknown = not known and key.removeprefix(SET) in saved["unsaved"]
        if not (is_unknown or any(world.same(part, now[key]) for part in known)):
            found.append(f"what set_attr has made of {key.removeprefix(SET)}")
    return found


def require_same(saved: Description, now: World, cure: str) -> None:
    """Refuse another world. Of a simulator's new version, which may yet matter, say a word."""
    for key, (then, *_) in saved["world"].items():
        if key.startswith(VERSION) and key in now and then != now[key][0]:
            notify(f"this run used {key.removeprefix(VERSION)} {then}, and this is {now[key][0]}.")
    if found := departures(saved, now):
        raise CheckpointError(
            f"{saved['name']} is not the world that the agent was trained in. It differs in "
            f"{', '.join(found[:5])}. {cure}"
        )


def enter(env: Env, saved: Description, cure: str) -> None:
    """Make a new env, built from a run's own arguments, the world of that run, or refuse."""
    require_same(saved, as_built(env), cure)
    set_attributes(env, saved)


def set_attributes(env: Env, saved: Description) -> None:
    """Change in `env` what `set_attr` and `call` had changed in the env that was described."""
    if saved["unsaved"]:
        raise CheckpointError(
            f"The agent was trained with {saved['unsaved'][0]} set to an object, which a file "
            "cannot hold. Make the env in Python, set that again, and pass the env to Surefoot."
        )
    for name, value in saved["attributes"].items():
        env._root._restore_attr(name, restore(None, value, env.device))


def can_rebuild(described: Description) -> bool:
    """Never from `module:id`, whatever a file says: that would import code."""
    names = described["name"], described["arguments"].get("source", "")
    return described["rebuildable"] and not any(map(names_code, names))


def without_folders(settings: Tree) -> Tree:
    """With each absolute path or robot's file cut to its last name. The world knows its content."""
    return tree.map(lambda x: os.path.basename(x) if os.path.isabs(str(x)) else named(x), settings)


def identity(described: Description) -> dict[str, Any]:
    """What two envs must share for the state of one to fit the other."""
    shared = without_folders(json.loads(json.dumps(described["arguments"])))
    shared.update(engine=table.family(described["engine"]), num_envs=described["num_envs"])
    incidental = ("source", "seed", "workers", "timeout")
    return {key: shared[key] for key in shared if key not in incidental} | {
        "task": described["name"]
    }
