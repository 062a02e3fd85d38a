"""The plain data that a user's object holds, as a tree for a checkpoint, and putting it back.

It looks into containers, random generators, whatever has a `state_dict`, and the objects of the
user's own classes and of Gymnasium's. Anything else is left as it was built.
"""

import collections
import enum
import functools
import inspect
import io
import logging
import os
import pickle
import random
import sys
import types
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core.tree import Tree
from surefoot.core.users_code import Globals, is_users

KIND = "$kind"
CODE, FILE, FOREIGN = UNSAVED = "code", "file", "foreign"
"""The kinds of what is not saved: what holds no data, open files, and other libraries' objects."""
NOT_PLAIN = {*UNSAVED, "object", "stateful", "mapping"}

_CODE: Any = (type, types.ModuleType, functools.partial, io.IOBase, os.PathLike, logging.Logger)
_CODE += (gym.Space, gym.envs.registration.EnvSpec, np.dtype, range)
_OPEN = ("argparse", "gymnasium", "ml_collections", "stable_baselines3", "types")
_MOST_ELEMENTS = 2**18
_MAPPINGS: dict[type, str] = {collections.OrderedDict: "ordered", collections.Counter: "counter"}
_GENERATORS: dict[type, Any] = {
    np.random.Generator: lambda x: x.bit_generator.state,
    np.random.RandomState: np.random.RandomState.get_state,
    random.Random: random.Random.getstate,
}


def snapshot(value: Any, skip: tuple[object, ...] = (), outline: bool = False) -> Tree:
    """A copy made of arrays, JSON values, dicts, lists and tuples.

    Args:
        skip: Objects not to look into.
        outline: For finding changes within one process. It has only a sample of a large array,
            and tells apart the objects that are not saved.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value

    def inner(x: object) -> Tree:
        return snapshot(x, (*skip, value), outline)

    def tagged(tag: str, content: Tree, **more: Tree) -> Tree:
        return {KIND: tag, "value": content, **more}

    torch = sys.modules.get("torch")  # the workers of `parallel` import none of their own
    is_skipped = any(value is x for x in skip)
    if is_skipped or isinstance(value, _CODE) or inspect.isroutine(value):
        return tagged(
            FILE if isinstance(value, io.IOBase) else CODE, id(value) if outline else None
        )
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        if outline and value.size > _MOST_ELEMENTS:
            return tagged(CODE, value.flat[:: value.size // _MOST_ELEMENTS + 1])
        array = np.array(value, order="C")
        return array if isinstance(value, np.ndarray) else tagged("scalar", array)
    if torch and isinstance(value, torch.Tensor):
        array = (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()
        dtype = str(value.dtype).removeprefix("torch.")
        return tagged("tensor", inner(array), dtype=dtype, device=str(value.device))
    if torch and isinstance(value, torch.Generator):
        return tagged("torch random", value.get_state().numpy())
    if kind in _GENERATORS:
        return tagged("random", inner(_GENERATORS[kind](value)), name=kind.__name__)
    if isinstance(value, enum.Enum):
        return tagged("enum", value.name, name=_name(kind))
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return tagged("stateful", inner(value.state_dict()))
    if isinstance(value, dict) and all(map(_is_key, value)):
        items = {k.item() if isinstance(k, np.generic) else k: inner(x) for k, x in value.items()}
        return items if kind is dict else tagged(_MAPPINGS.get(kind, "mapping"), items)
    if kind is list and len(value) > 64 and set(map(type, value)) in ({float}, {int}):
        return tagged("numbers", inner(np.array(value)))  # a log, too long for a file's header
    if kind in (list, tuple, set, collections.deque):
        parts = [inner(x) for x in value]
        if any(isinstance(x, dict) and x.get(KIND) == FOREIGN for x in parts):
            return tagged(FOREIGN, fingerprint(parts) if outline else None)
        limit = getattr(value, "maxlen", None)
        return kind(parts) if kind in (list, tuple) else tagged(kind.__name__, parts, maxlen=limit)
    is_open = isinstance(value, gym.Env) or _name(kind).partition(":")[0].partition(".")[0] in _OPEN
    if is_open or _can_be_made(kind):
        if isinstance(value, tuple):
            return tagged("record", inner(tuple(value)), name=_name(kind))
        if own := fields(value):
            return tagged("object", inner(own), name=_name(kind))
    return tagged(FOREIGN, id(value) if outline else None)


def restore(current: Any, saved: Tree, device: Any = None) -> Any:
    """What `saved` describes. Containers and arrays are new, and objects are `current`'s, changed
    in place. A tensor that was not on the CPU goes to `device`, if one is given."""
    if isinstance(saved, (list, tuple)):
        old = dict(enumerate(current)) if isinstance(current, (list, tuple)) else {}
        return type(saved)(restore(old.get(i), x, device) for i, x in enumerate(saved))
    if isinstance(saved, np.ndarray) and _is_borrowed(current) and current.shape == saved.shape:
        current[...] = saved
        return current
    if not isinstance(saved, dict):
        return saved.copy() if isinstance(saved, np.ndarray) else saved
    if KIND not in saved:
        old = current if isinstance(current, dict) else {}
        return {key: restore(old.get(key), x, device) for key, x in saved.items()}
    kind, name = saved[KIND], saved.get("name")
    cls: Any = type(current) if _name(type(current)) == name else _defined(name)
    if kind == "object" and cls:
        current = current if type(current) is cls else object.__new__(cls)
        unshadow(current, saved["value"])
        for key, value in restore(fields(current), saved["value"], device).items():
            set_field(current, key, value)
        return current
    value = restore(current, saved["value"], device)
    match kind:
        case "scalar":
            return value[()]
        case "numbers":
            return value.tolist()
        case "set":
            return set(value)
        case "deque":
            return collections.deque(value, saved["maxlen"])
        case "ordered" | "counter" | "mapping":
            blanks: dict[str, Any] = {
                "ordered": collections.OrderedDict(),
                "counter": collections.Counter(),
            }
            mapping = blanks.get(kind, current if isinstance(current, dict) else {})
            mapping.clear()
            mapping.update(value)
            return mapping
        case "enum" | "record" if cls:
            return cls[value] if kind == "enum" else tuple.__new__(cls, value)
        case "tensor":
            import torch

            place = "cpu" if saved["device"] == "cpu" else device or saved["device"]
            return torch.tensor(value, device="cpu").to(getattr(torch, saved["dtype"])).to(place)
        case "torch random":
            import torch

            return (current or torch.Generator()).set_state(torch.from_numpy(value))
        case "random" if name == "Generator":
            current = current or np.random.default_rng()
            current.bit_generator.state = value
        case "random" if name == "RandomState":
            (current := current or np.random.RandomState()).set_state(value)
        case "random":
            (current := current or random.Random()).setstate(value)
        case "stateful" if current is not None:
            current.load_state_dict(value)
    return current


class Watch:
    """Finds the fields of an object that have changed since this was made."""

    def __init__(self, owner: object, skip: tuple[object, ...] = ()) -> None:
        self.owner, self._skip, self.values = owner, (owner, *skip), fields(owner)
        self.before = snapshot(self.values, self._skip, outline=True)

    def changed(self) -> dict[str, Any]:
        now = snapshot(values := fields(self.owner), self._skip, outline=True)
        same = {x for x in self.before if fingerprint(self.before[x]) == fingerprint(now.get(x))}
        return {name: value for name, value in values.items() if name not in same}


def kinds(saved: Tree) -> set[str]:
    """The kinds of all that a snapshot holds, beside arrays and JSON values."""
    if isinstance(saved, dict):
        return kinds(list(saved.values())) | ({saved[KIND]} if KIND in saved else set())
    return set().union(*map(kinds, saved)) if isinstance(saved, (list, tuple)) else set()


def is_plain(value: object) -> bool:
    """Whether its snapshot alone gives it back."""
    return not kinds(snapshot(value)) & NOT_PLAIN


def fingerprint(saved: Tree) -> bytes:
    """Equal for equal snapshots. Nothing loads these bytes."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True
    pickler.dump(saved)
    return buffer.getvalue()


def fields(owner: object) -> dict[str, Any]:
    """An object's attributes, and under names like `.count` the data of the user's classes."""
    if isinstance(owner, Globals):
        return {name: vars(owner)[name] for name in owner.names if name in vars(owner)}
    found = {}
    for base in filter(is_users, reversed(type(owner).__mro__)):
        for name, value in vars(base).items():
            if inspect.ismemberdescriptor(value) and hasattr(owner, name):
                found[name] = getattr(owner, name)
            elif not (name.startswith(("__", "_abc")) or hasattr(type(value), "__get__")):
                found[f".{name}"] = value
    return found | getattr(owner, "__dict__", {})


def set_field(owner: object, name: str, value: object) -> None:
    if not name.startswith("."):
        object.__setattr__(owner, name, value)
    elif base := next((x for x in type(owner).__mro__ if name[1:] in vars(x)), None):
        setattr(base, name[1:], value)


def unshadow(owner: object, saved: Mapping[str, Tree]) -> None:
    """Remove the attributes that have since come to hide their class's, as by `self.count += 1`."""
    for name in getattr(owner, "__dict__", {}).keys() - saved.keys():
        if f".{name}" in saved:
            object.__delattr__(owner, name)


def _is_borrowed(array: Any) -> bool:
    """Whether it is a window onto another library's memory, which a copy would not be."""
    if not (isinstance(array, np.ndarray) and array.flags.writeable):
        return False
    base = array.base
    return _is_borrowed(base) if isinstance(base, np.ndarray) else base is not None


def _is_key(key: object) -> bool:
    plain = type(key) in (types.NoneType, bool, int, float, str) or isinstance(key, np.number)
    return all(map(_is_key, key)) if type(key) is tuple else plain


def _name(kind: type) -> str:
    return f"{getattr(kind, '__module__', '')}:{kind.__qualname__}"


def _defined(name: str | None) -> type | None:
    """A class of the user's, by its name. Nothing is imported."""
    module, _, inner = (name or "").partition(":")
    found = getattr(sys.modules.get(module), inner, None)
    return found if isinstance(found, type) and _can_be_made(found) else None


def _can_be_made(kind: type) -> bool:
    """Whether `restore` may make one: the user's own classes, and records such as `Rollout`."""
    is_record = (
        kind is types.SimpleNamespace or getattr(kind, "__module__", "") == "surefoot.core.records"
    )
    return is_record or is_users(kind)
