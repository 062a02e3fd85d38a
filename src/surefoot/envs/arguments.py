"""The arguments of `make` as plain data."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from surefoot.core.tree import Tree
from surefoot.envs.given import is_built_env, name_of_built
from surefoot.tasks import draws


def name_of(source: object) -> str:
    while isinstance(source, partial) or (isinstance(source, (list, tuple)) and source):
        source = source.func if isinstance(source, partial) else source[0]
    if isinstance(source, str):
        return source
    if is_built_env(source):
        return name_of_built(source)
    return getattr(source, "__name__", type(source).__name__)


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
