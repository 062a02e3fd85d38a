"""An env as plain data: what a checkpoint keeps in order to recognise it, or to build it again."""

import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from surefoot.core.tree import Tree
from surefoot.envs import table
from surefoot.envs.env import Env
from surefoot.tasks import draws


class Description(TypedDict):
    name: str
    engine: str
    num_envs: int
    arguments: dict[str, Any]
    rebuildable: bool
    on_agent_device: bool
    deployment: NotRequired[Mapping[str, Any] | None]


def name_of(source: object) -> str:
    while isinstance(source, partial) or (isinstance(source, (list, tuple)) and source):
        source = source.func if isinstance(source, partial) else source[0]
    return source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)


def as_plain_data(arguments: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The arguments of `make`, and whether they are still exact. An object is only named."""
    if isinstance(arguments["randomize"], Mapping):
        parsed = draws.parse(arguments["randomize"]).items()
        tables = {field: [draws.as_table(x) for x in specs] for field, specs in parsed}
        arguments = arguments | {"randomize": tables}
    inexact = []

    def plain(value: object) -> Tree:
        value = value.item() if isinstance(value, np.generic) else value
        if type(value) is dict:
            return {plain(key): plain(item) for key, item in value.items()}
        if type(value) is list or type(value) is tuple:
            return type(value)(map(plain, value))
        if value is None or type(value) in (bool, int, float, str):
            return value
        inexact.append(value)
        return str(value) if isinstance(value, (np.ndarray, os.PathLike)) else name_of(value)

    return plain(arguments), not inexact


def describe(env: Env, agent_device: torch.device) -> Description:
    return {
        "name": env.name,
        "engine": env.engine,
        "num_envs": env.num_envs,
        "arguments": env._spec.arguments,
        "rebuildable": env._spec.rebuildable,
        "on_agent_device": env.device == agent_device,
        "deployment": env._spec.deployment,
    }


def can_rebuild(described: Description) -> bool:
    """Never from `module:id`, whatever a file says: that would import code."""
    return described["rebuildable"] and ":" not in described["arguments"]["source"]


def identity(described: Description) -> dict[str, Any]:
    """What two envs must share for the state of one to fit the other."""
    shared = {**json.loads(json.dumps(described["arguments"])), "task": described["name"]}
    shared.update(engine=table.family(described["engine"]), num_envs=described["num_envs"])
    incidental = ("source", "seed", "workers", "timeout")
    return {key: value for key, value in shared.items() if key not in incidental}
