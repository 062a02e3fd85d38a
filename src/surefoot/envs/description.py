"""An env as plain data: what a checkpoint keeps in order to recognise it, or to build it again."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import torch

from surefoot.core import references, tree
from surefoot.core.errors import CheckpointError, ConfigError, notify
from surefoot.core.tree import Tree
from surefoot.engines import attributes
from surefoot.envs import table
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.envs.world import files, parts, record
from surefoot.envs.world.parts import World

_SET = "what set_attr changed|"
_OF_EVERY_ENV = ("env", "name", "engine", "requires_grad", "dt", "_expected", "_action_spaces")


class Description(TypedDict):
    name: str
    engine: str
    num_envs: int
    arguments: dict[str, Any]
    rebuildable: bool
    on_agent_device: bool
    deployment: Mapping[str, Any] | None
    world: World
    """As training began. It is empty in the files of releases that kept none."""
    attributes: dict[str, Tree]
    """What `set_attr` and `call` have changed by now, packed."""
    unsaved: list[str]
    """The names of those that are not plain data."""
    begun_in: str | None
    """The working folder, if the env named files relative to it."""
    relative_files: dict[str, str]
    """Those files' digests."""


def describe(env: Env, agent_device: torch.device, world: World | None = None) -> Description:
    """`world` is by default the one that `env` is now."""
    spec, changed = env._spec, env._root._changed_attributes()
    plain = {name: attributes.pack(x) for name, x in changed.items() if attributes.is_plain(x)}
    relative = {x.named: x.digest for x in spec.record.files if not os.path.isabs(x.named)}
    world = as_built(env) | as_set(env) if world is None else world
    return {
        "name": env.name,
        "engine": env.engine,
        "num_envs": env.num_envs,
        "arguments": spec.arguments,
        "rebuildable": spec.rebuildable,
        "on_agent_device": env.device == agent_device,
        "deployment": deployment(env),
        "world": spec.record.less_outputs(world),
        "attributes": plain,
        "unsaved": sorted((changed.keys() | env._root._unsaved) - plain.keys()),
        "begun_in": spec.record.begun_in if relative else None,
        "relative_files": relative,
    }


def deployment(env: Env) -> Mapping[str, Any] | None:
    """The task's `deployment`, with what `set_attr` and `call` have changed."""
    spec, changed = env._spec, env._root._changed_attributes()
    if spec.deployment and spec.deployment_with and changed:
        return spec.deployment_with(changed)
    return spec.deployment


def as_built(env: Env) -> World:
    """The world of an env and its transforms, before any `set_attr`."""
    layers = [env]
    while isinstance(inner := vars(layers[0]).get("env"), Env):
        layers.insert(0, inner)
    own = record.of_objects("transforms", layers[1:], ignored=_OF_EVERY_ENV)
    own.doubtful.clear()
    return env._spec.record.world(env._root) | own.world(env)


def as_set(env: Env) -> World:
    """The parts of its world that `set_attr` and `call` have made."""
    return _as_set(env._root._changed_attributes())


def first_set(saved: Description) -> World:
    """Those parts, as they were when a run began."""
    return {key: part for key, part in saved["world"].items() if key.startswith(_SET)}


def _as_set(changed: Mapping[str, object]) -> World:
    named = {_SET + name: value for name, value in changed.items()}
    return record.of_values({_SET: sorted(changed), **named})


def differences(one: Description, other: Description) -> list[str]:
    """How two runs' worlds differ, in words. The arguments of `make` are not compared."""
    return parts.differences(one["world"], other["world"])


def departures(saved: Description, world: World) -> str:
    """How a world is not the one in which a run goes on, in words. It is empty if it is that one.

    The run brings back what `set_attr` had changed. So an attribute may be left unset, or be set
    as it was when the run began, or as the run left it.
    """
    began = saved["world"]
    left = _as_set({name: attributes.unpack(x) for name, x in saved["attributes"].items()})
    found = parts.differences(began, {x: world[x] for x in world if not x.startswith(_SET)})
    for key in [x for x in world if x.startswith(_SET) and x != _SET and _SET in began]:
        name = key.removeprefix(_SET)
        is_known = any(key in x and parts.same(x[key], world[key]) for x in (began, left))
        if not is_known and (key in began or name not in saved["unsaved"]):
            found.append(f"what set_attr has made of {name}")
    if not found:
        return ""
    listed = ", ".join(found[:4]) + (f" and {len(found) - 4} more" if found[4:] else "")
    versions = parts.other_versions(began, world)
    return listed + (f" (it was trained on {versions})" if versions else "")


def require_same(saved: Description, world: World, cure: str) -> None:
    """Refuse another world. Of a simulator's new version, which may yet matter, say a word."""
    if found := departures(saved, world):
        raise CheckpointError(
            f"{saved['name']} is not the world that the agent was trained in. It differs in "
            f"{found}. {cure}"
        )
    if versions := parts.other_versions(saved["world"], world):
        notify(f"{saved['name']} was trained on {versions}. No difference was found.")


def enter(env: Env, saved: Description, cure: str) -> None:
    """Make a new env, built from a run's own arguments, the world of that run, or refuse."""
    require_same(saved, as_built(env), cure)
    set_attributes(env, saved)


def set_attributes(env: Env, saved: Description) -> None:
    """Change in `env` what `set_attr` and `call` had changed in the env that was described."""
    if lacking := set(saved["unsaved"]) - env._root._attributes.keys():
        raise CheckpointError(
            f"The agent was trained with {', '.join(sorted(lacking))} set to an object, which a "
            f"checkpoint cannot hold. Make {saved['name']} in Python, set that again, and pass "
            "that env to surefoot.load or surefoot.evaluate."
        )
    for name, value in saved["attributes"].items():
        env._root._restore_attr(name, attributes.unpack(value, env.device))


def can_rebuild(described: Description) -> bool:
    """Never from `module:id`, whatever a file says: that would import code."""
    names = described["name"] + described["arguments"].get("source", "")
    return described["rebuildable"] and ":" not in names


def rebuild(saved: Description, **changes: Any) -> Env:
    """A new env of the described world, with `changes` to how it runs, such as its `num_envs`."""
    if not can_rebuild(saved):
        raise ConfigError(
            f"This agent's env ({saved['name']}) was not made from a plain name, so it cannot be "
            "rebuilt. Make it in Python, and use surefoot.load(path, env=...)."
        )
    options, found = saved["arguments"]["env_kwargs"], saved["relative_files"]
    if home := _home(saved):
        options = tree.map(lambda x: os.path.join(home, x) if x in found else x, options)
    env = make(**saved["arguments"] | {"env_kwargs": options} | changes)
    try:
        enter(env, saved, "Undo that, or ask for another world with surefoot.load(path, env=...).")
    except BaseException:
        env.close()
        raise
    return env


@contextlib.contextmanager
def where_begun(saved: Description) -> Iterator[bool]:
    """Work in the folder that a run began in, unless the files that it read are here too.

    It gives whether the working folder has changed.
    """
    with contextlib.ExitStack() as stack:
        if home := _home(saved):  # the checkpoint names it, so nothing may be imported from there
            sys.path[:] = map(os.path.abspath, sys.path)
            stack.enter_context(references.without_current_folder())
            stack.enter_context(contextlib.chdir(home))
        yield home is not None


def _home(saved: Description) -> str | None:
    folder, wanted = saved["begun_in"], saved["relative_files"].items()
    if not (folder and os.path.isdir(folder)) or os.path.samefile(folder, "."):
        return None
    are_here = all(os.path.isfile(x) and files.digest(x) == digest for x, digest in wanted)
    return None if are_here else folder


def identity(described: Description) -> dict[str, Any]:
    """The arguments that two envs must share for the state of one to fit the other."""
    text = json.dumps(described["arguments"])
    shared = {**files.without_folders(json.loads(text)), "task": described["name"]}
    shared.update(engine=table.family(described["engine"]), num_envs=described["num_envs"])
    incidental = ("source", "seed", "workers", "timeout")
    return {key: value for key, value in shared.items() if key not in incidental}
