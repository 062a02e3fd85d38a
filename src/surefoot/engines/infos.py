"""Info entries as arrays with a leading batch axis.

An entry that only some slots or steps report is zero elsewhere, and comes with a mask under the
same name with a leading underscore, as in Gymnasium's vector envs.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

RESERVED = ("step_count", "episode_return", "diverged")


def flatten(info: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested entries under names like `"episode/r"`. Names of our own get the prefix `sim/`."""
    flat = {}
    for key, value in info.items():
        name = f"{prefix}{key}"
        if type(value) is not np.ndarray and hasattr(value, "items"):
            flat.update(flatten(value, f"{name}/"))
        else:
            flat[f"sim/{name}" if name in RESERVED else name] = value
    return flat


def gather(infos: Sequence[Mapping[Any, Any]]) -> dict[str, np.ndarray]:
    """The numeric entries of one info a slot, as arrays. Text and objects are left out."""
    if not any(infos):
        return {}
    keys = infos[0].keys()
    if all(info.keys() == keys for info in infos):
        columns = {key: _numeric([info[key] for info in infos]) for key in keys}
        if all(column is not None for column in columns.values()):
            return flatten(columns)
    rows = [{key: _numeric([value]) for key, value in flatten(info).items()} for info in infos]
    rows = [{key: value for key, value in row.items() if value is not None} for row in rows]
    return concatenate(rows, [1] * len(rows))


def concatenate(parts: Sequence[Mapping[str, Any]], sizes: Sequence[int]) -> dict[str, Any]:
    """Join the infos of consecutive groups of slots."""
    if all(part.keys() == parts[0].keys() for part in parts):
        with contextlib.suppress(ValueError):  # unless a shape varies
            return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    columns = align(np, parts, [np.ones(size, bool) for size in sizes])
    return {key: np.concatenate(column) for key, column in columns.items()}


def align(xp: Any, parts: Sequence[Mapping[str, Any]], like: Sequence[Any]) -> dict[str, list[Any]]:
    """Each entry's value in every part, with gaps filled and masked.

    `xp` is NumPy or PyTorch, and `like` holds a bool array `[n]` for each part. An entry whose
    shape varies cannot be an array, and is left out.
    """
    columns: dict[str, list[Any]] = {}
    keys = dict.fromkeys(itertools.chain.from_iterable(parts))
    for key in keys:
        if key in columns:  # a mask, filled along with its entry
            continue
        present = [part[key] for part in parts if key in part]
        if len({shape[1:] for shape in {value.shape for value in present}}) > 1:
            continue
        if len(present) == len(parts) and f"_{key}" not in keys:
            columns[key] = present
            continue
        first = present[0]
        columns[key], columns[f"_{key}"] = [], []
        for part, rows in zip(parts, like, strict=True):
            blank = xp.zeros((len(rows), *first.shape[1:]), dtype=first.dtype, device=first.device)
            columns[key].append(part.get(key, blank))
            columns[f"_{key}"].append(part.get(f"_{key}", xp.full_like(rows, key in part)))
    return columns


def _numeric(values: list[Any]) -> Any:
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None
