"""Saves and restores the attributes of an algorithm, whatever they hold, as plain data."""

import dataclasses
import enum
import functools
import inspect
import io
import os
import random
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.agents.config import AgentConfig
from surefoot.bridge import host
from surefoot.core import tree
from surefoot.core.errors import CheckpointError
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree

_PLAIN = (bool, int, float, str, np.generic, np.ndarray, Tensor)
_KIND = "surefoot class"
"""The key under which saved state names its class, where that is no plain container."""
_AS_BUILT = {_KIND: None}
"""Stands for code, or for a resource such as an open file, which `build` makes again."""
_CONSTANT = (type, ModuleType, io.IOBase, os.PathLike, Space, AgentConfig)
_CONTAINERS = (deque, set, frozenset, OrderedDict, Counter, SimpleNamespace, torch.Size, Rollout)
_GENERATORS: dict[type, tuple[Callable[[Any], Tree], Callable[[Any, Tree], object]]] = {
    torch.Generator: (torch.Generator.get_state, lambda x, state: x.set_state(state.cpu())),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda x: x.bit_generator.state,
        lambda x, state: setattr(x.bit_generator, "state", state),
    ),
}
"""How to read and to set the state of each."""


def capture(attributes: Mapping[str, Tree]) -> dict[str, Tree]:
    """The attributes' state, as trees of tensors and plain values. The tensors are not copies."""
    captured = {name: _state_of(value, ()) for name, value in attributes.items()}
    return {name: state for name, state in captured.items() if state is not _AS_BUILT}


def restore(current: Tree, saved: Tree, device: torch.device, *, resized: bool = False) -> Tree:
    """An attribute with its saved state, loaded in place where it is a module or a tensor.

    With `resized`, the number of envs has changed, and buffers that depend on it stay fresh.
    """
    inner = functools.partial(restore, device=device, resized=resized)
    if isinstance(saved, dict) and _KIND in saved:
        return _rebuilt(current, saved, inner)
    if isinstance(current, nn.Module):
        fresh = {name: x for name, x in current.named_buffers(remove_duplicate=False) if resized}
        kept = {
            name: x for name, x in fresh.items() if name in saved and x.shape != saved[name].shape
        }
        current.load_state_dict(saved | kept)
    elif _stateful(current):
        current.load_state_dict(saved)
    elif isinstance(current, Tensor) and current.shape == saved.shape:
        with torch.no_grad():
            current.copy_(saved)
    elif isinstance(current, Tensor) and resized:
        pass  # its shape follows the number of envs
    elif any(path.endswith(_KIND) for path in tree.paths(saved)):
        return _with_items(current, saved, inner)
    elif any(_stateful(x) or isinstance(x, nn.Parameter) for x in tree.leaves(current)):
        if isinstance(current, Tensor):
            raise ValueError(f"a parameter has shape {current.shape}, not {saved.shape}")
        return tree.map(inner, current, saved)
    else:
        return tree.map(lambda x: host.to_tensor(x, device) if torch.is_tensor(x) else x, saved)
    return current


def _state_of(value: Any, within: tuple[int, ...]) -> Tree:
    """`within` has the ids of the objects that hold this one, so that a cycle ends."""
    if value is None or (isinstance(value, _PLAIN) and not isinstance(value, enum.Enum)):
        return value
    if id(value) in within or isinstance(value, _CONSTANT) or inspect.isroutine(value):
        return _AS_BUILT
    if _stateful(value):
        return dict(value.state_dict())
    inner, cls = functools.partial(_state_of, within=(*within, id(value))), type(value)
    if cls in (list, tuple):
        return cls(map(inner, value))
    if cls is dict:
        return {key: inner(x) for key, x in value.items()}
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        state = inner(dict(value) if isinstance(value, dict) else list(value))
    elif isinstance(value, enum.Enum):
        state = value.name
    elif cls in _GENERATORS:
        state = _GENERATORS[cls][0](value)
    elif isinstance(value, Iterator):
        return {_KIND: f"{cls.__module__}:{cls.__qualname__}"}
    else:
        fields = _fields_of(value)
        data = (*_PLAIN, *_CONTAINERS, *_GENERATORS)
        is_data = fields and all(isinstance(x, data) for x in tree.paths(fields).values())
        if not (is_data or _is_users(cls) or dataclasses.is_dataclass(value)):
            return _AS_BUILT
        state = inner(fields)
    limit = {"maxlen": value.maxlen} if isinstance(value, deque) else {}
    return {_KIND: f"{cls.__module__}:{cls.__qualname__}", "state": state, **limit}


def _rebuilt(current: Any, saved: dict[str, Tree], restored: Callable[[Tree, Tree], Tree]) -> Any:
    """The object that `_state_of` described. It is `current`, if that is of its class."""
    if saved[_KIND] is None:
        return current
    name, state = saved[_KIND].partition(":")[2], saved.get("state")
    is_there = type(current).__qualname__ == name
    cls: Any = type(current) if is_there else _defined_class(saved[_KIND])
    if cls is None or state is None:
        return _Lost(saved)
    if issubclass(cls, enum.Enum):
        return cls[state]
    if cls in _GENERATORS:
        fresh = np.random.default_rng if cls is np.random.Generator else cls
        _GENERATORS[cls][1](generator := current if is_there else fresh(), state)
        return generator
    if issubclass(cls, dict):
        items, current = _with_items(current, state, restored), current if is_there else cls()
        current.clear()
        current.update(items)
        return current
    if issubclass(cls, list | tuple | set | frozenset | deque):
        items = _with_items(list(current) if is_there else None, state, restored)
        if issubclass(cls, deque):
            return cls(items, saved["maxlen"])
        return cls._make(items) if hasattr(cls, "_make") else cls(items)
    current = current if is_there else object.__new__(cls)
    for key, value in _with_items(_fields_of(current), state, restored).items():
        object.__setattr__(current, key, value)
    return current


def _with_items(current: Any, saved: Tree, restored: Callable[[Tree, Tree], Tree]) -> Tree:
    """A saved dict, list or tuple, each item restored into the one that `current` has for it."""
    old = current if isinstance(current, dict) else {}
    if isinstance(saved, dict):
        return {key: restored(old.get(key), x) for key, x in saved.items()}
    old = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
    return type(saved)(restored(old.get(index), x) for index, x in enumerate(saved))


def _fields_of(value: object) -> dict[str, object]:
    """What it has in its `__dict__` and in its slots."""
    slots = [x for cls in type(value).__mro__ for x in vars(cls).get("__slots__", ())]
    held = {x: getattr(value, x) for x in slots if not x.startswith("__") and hasattr(value, x)}
    return held | getattr(value, "__dict__", {})


def _is_users(cls: type) -> bool:
    package, module = cls.__module__.partition(".")[0], sys.modules.get(cls.__module__)
    is_installed = "-packages" in (getattr(module, "__file__", None) or "")
    return not (is_installed or package in ("surefoot", *sys.stdlib_module_names))


def _defined_class(name: str) -> type | None:
    """Nothing is imported, and of libraries' classes only containers and generators are made."""
    module, _, inner = name.partition(":")
    cls = getattr(sys.modules.get(module), inner, None)
    if not isinstance(cls, type) or hasattr(cls, "__del__"):
        return None
    return cls if cls in (*_CONTAINERS, *_GENERATORS) or _is_users(cls) else None


class _Lost:
    """Stands for what cannot be made again. The agent predicts, and refuses to learn on."""

    def __init__(self, saved: dict[str, Tree]) -> None:
        self._saved = saved

    def state_dict(self) -> dict[str, Tree]:
        return self._saved

    def load_state_dict(self, *arguments: object) -> NoReturn:
        raise CheckpointError(
            f"This agent kept state in a {self._saved[_KIND]}, which cannot be restored, so it "
            "cannot go on as it was. Begin a new agent from its checkpoint with warm_start, and "
            "keep that state in numbers, or in an object that build makes."
        )

    __call__ = __getitem__ = __setitem__ = __iter__ = __next__ = load_state_dict

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.load_state_dict()


def _stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
