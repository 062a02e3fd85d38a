"""A user's data in the form that a saved state holds, and back again with its types."""

import collections
import sys
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.tree import Tree

if TYPE_CHECKING:
    import torch

_KIND = "$kind"


class NotPlainError(TypeError):
    """A value is an object, which could not be loaded without running its code."""


def pack(value: object) -> Tree:
    """A copy made of arrays, JSON values, dicts, lists and tuples."""
    try:
        return _pack(value)
    except RecursionError:
        raise NotPlainError("a container that holds itself is not plain data") from None


def _pack(value: object) -> Tree:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        array = np.array(value, order="C")
        return array if isinstance(value, np.ndarray) else {_KIND: "scalar", "value": array}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if type(value) is collections.OrderedDict:
        return {_KIND: "ordered", "value": _pack(dict(value))}
    if type(value) is dict:
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        _pack(keys)
        return dict(zip(keys, map(_pack, value.values()), strict=True))
    if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
        return type(value)(map(_pack, value))
    if isinstance(value, set):
        return {_KIND: "set", "value": _pack(list(value))}
    if isinstance(value, collections.deque):
        return {_KIND: "deque", "value": _pack(list(value)), "maxlen": value.maxlen}
    # Workers of `parallel` import no PyTorch of their own.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _pack_tensor(value)
    raise NotPlainError(f"a {type(value).__name__} is not plain data")


def is_plain(value: object) -> bool:
    try:
        pack(value)
    except NotPlainError:
        return False
    return True


def unpack(packed: Tree, device: "torch.device | None" = None) -> object:
    """The inverse of `pack`. A tensor that was not on the CPU goes to `device`, if one is given."""
    match packed:
        case {"$kind": "scalar", "value": array}:
            return array[()]
        case {"$kind": "ordered", "value": items}:
            return collections.OrderedDict({key: unpack(x, device) for key, x in items.items()})
        case {"$kind": "set", "value": items}:
            return {unpack(item, device) for item in items}
        case {"$kind": "deque", "value": items, "maxlen": maxlen}:
            return collections.deque([unpack(item, device) for item in items], maxlen)
        case {"$kind": "tensor", "value": array, "dtype": dtype, "device": place}:
            import torch

            place = place if place == "cpu" else device or place
            return torch.tensor(array).to(getattr(torch, dtype)).to(place)
        case dict():
            return {key: unpack(item, device) for key, item in packed.items()}
        case list() | tuple():
            return type(packed)(unpack(item, device) for item in packed)
        case np.ndarray():
            return packed.copy()
    return packed


def _pack_tensor(tensor: "torch.Tensor") -> Tree:
    from surefoot.bridge.host import to_host

    dtype = str(tensor.dtype).removeprefix("torch.")
    return {
        _KIND: "tensor",
        "value": pack(to_host(tensor)),
        "dtype": dtype,
        "device": str(tensor.device),
    }
