"""Info entries as arrays with a leading batch axis.

An entry that only some slots or steps report is zero elsewhere, and comes with a mask under the
same name with a leading underscore, as in Gymnasium's vector envs.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from surefoot.core.records import IDLE
from surefoot.tasks.task import Array

RESERVED = ("step_count", "episode_return", "diverged", IDLE)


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
        columns = {key: numeric([info[key] for info in infos]) for key in keys}
        if all(column is not None for column in columns.values()):
            return flatten(columns)
    rows = [
        {key: x for key, value in flatten(info).items() if (x := numeric([value])) is not None}
        for info in infos
    ]
    return concatenate(rows, [1] * len(rows))


def concatenate(
    parts: Sequence[Mapping[str, np.ndarray]], sizes: Sequence[int]
) -> dict[str, np.ndarray]:
    """Join the infos of consecutive groups of slots."""
    if all(part.keys() == parts[0].keys() for part in parts):
        with contextlib.suppress(ValueError):  # unless a shape varies
            return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    columns = align(np, parts, [np.ones(size, bool) for size in sizes])
    return {key: np.concatenate(column) for key, column in columns.items()}


def align(
    xp: ModuleType, parts: Sequence[Mapping[str, Array]], like: Sequence[Array]
) -> dict[str, list[Array]]:
    """Each entry's value in every part, with gaps filled and masked.

    `xp` is NumPy or PyTorch, and `like` holds a bool array `[n]` for each part. An entry whose
    shape varies cannot be an array, and is left out.
    """
    columns: dict[str, list[Array]] = {}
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
            shape = (len(rows), *first.shape[1:])
            columns[key].append(
                part[key]
                if key in part
                else xp.zeros(shape, dtype=first.dtype, device=first.device)
            )
            columns[f"_{key}"].append(part.get(f"_{key}", xp.full_like(rows, key in part)))
    return columns


def reported(info: Mapping[str, Array], key: str) -> Array | None:
    """The mask of an entry, or the entry itself if it is one. None if every slot reports it."""
    is_mask = key.startswith("_") and key[1:] in info
    mask = info.get(key if is_mask else f"_{key}")
    is_bool = mask is not None and str(mask.dtype).removeprefix("torch.") == "bool"
    return mask if is_bool and mask.ndim == 1 else None  # type: ignore[union-attr]


def numeric(values: object) -> np.ndarray | None:
    """An array of real numbers, which may be no copy, or None if the values are anything else."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None
