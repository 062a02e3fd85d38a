"""The objects that a call reaches and that are older than it, with notes of what they held."""

import array
import copy
import functools
import inspect
import random
import sys
import types
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from surefoot.compiling.guards import (
    MISSING,
    PLAIN,
    Attribute,
    Content,
    Entry,
    Hidden,
    Note,
    item_path,
)

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {"numpy", "surefoot", "torch"}
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_CALL_MACHINERY = {
    *("_call_impl", "_compiled_call_impl"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}
"""Read at every call of a module, and never replaced. Only their content is guarded."""


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def is_library(module: str | None) -> bool:
    """Whether a module's globals and classes can be taken never to change."""
    return (module or "").partition(".")[0] in _LIBRARIES


class Reach:
    """An object is met when it is read from one that was met before, so none that the call makes
    ever is. Looking one up runs none of the user's code."""

    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        self.reads: list[Note] = []
        """What the call depends on."""
        self.gradients: list[tuple[Tensor, Tensor | None]] = []
        """Each parameter, with the `grad` that it had."""
        self.tensors: list[Tensor] = []
        """Those that it has had in hand, if only to ask for their shapes."""
        self.asked_for_gradients: list[Tensor] = []
        self._states: list[Note] = [
            Hidden("the generator of `random`", random.getstate, random.setstate),
            Hidden("NumPy's generator", lambda: np.random.get_state(False), np.random.set_state),
        ]
        self._objects: list[object] = []  # so that no id is used again
        self._tables: dict[int, Content] = {}
        self._noted: dict[tuple[int, str | None], object] = {}

    def written(self) -> list[Note]:
        """The notes of what the call has changed."""
        return [x for x in (*self._tables.values(), *self.reads, *self._states) if x.changed()]

    def meet(self, value: object, path: str) -> None:
        """Remember an object as it is now."""
        if isinstance(value, PLAIN) or value is MISSING or id(value) in self.paths:
            return
        self.paths[id(value)] = path
        self._objects.append(value)
        if isinstance(value, Tensor):
            if value.is_leaf and value.requires_grad:
                self.gradients.append((value, value.grad))
                for name in TENSOR_HOOKS:
                    self.use(getattr(value, name), f"{path}.{name}")
        elif isinstance(value, random.Random):
            self._states.append(Hidden(path, value.getstate, value.setstate))
        elif isinstance(value, np.random.Generator):
            self._states.append(_numpy_state(path, value.bit_generator))
        elif isinstance(value, np.random.RandomState):
            self._states.append(Hidden(path, lambda: value.get_state(False), value.set_state))
        elif (table := table_of(value)) is not None:
            self._meet_table(table, path)
            # Modules are met at once, since a call can set their modes without naming them.
            parts = [table, *(table[x] for x in MODULE_TABLES if isinstance(value, nn.Module))]
            for name, part in (pair for each in parts for pair in each.items()):
                if isinstance(part, nn.Module | Tensor):
                    self.meet(part, f"{path}.{name}")

    def use(self, value: object, path: str) -> list[object]:
        """Note all of a value that code which cannot be watched may read. Returns the objects
        within it."""
        self.meet(value, path)
        key = id(value), None
        if id(value) not in self.paths:
            return []
        if key not in self._noted:
            found: list[object] = []
            self._noted[key] = found
            for part, where in self._parts(value, self.paths[id(value)]):
                found += [part, *self.use(part, where)] if not isinstance(part, PLAIN) else []
        return self._noted[key]  # type: ignore[return-value]

    def use_all_attributes(self, owner: object) -> None:
        for name in list(table_of(owner) or ()):
            self.attribute(owner, name)

    def global_name(self, table: dict[str, object], name: str) -> object:
        module = str(table.get("__name__", ""))
        if is_library(module) and not name.startswith("_global_"):  # the hooks of all modules
            return MISSING
        self._meet_table(table, module)
        return self._entry(table, name, name if module == "__main__" else f"{module}.{name}")

    def attribute(self, owner: object, name: str) -> object:
        """Note `owner.name` and return it, or `MISSING` where only running code could tell."""
        if id(owner) not in self.paths or isinstance(owner, np.ndarray):
            return MISSING
        path, table = f"{self.paths[id(owner)]}.{name}", table_of(owner)
        if isinstance(owner, Tensor):
            return self._of_tensor(owner, name, path)
        if isinstance(owner, types.ModuleType):
            return self.global_name(vars(owner), name)
        if isinstance(owner, type):
            return self._of_class(owner, name, path)
        if isinstance(owner, nn.Module) and table is not None and name in _CALL_MACHINERY:
            self.use(table.get(name), path)
            return table.get(name, MISSING)
        if name == "__dict__":
            self.use_all_attributes(owner)
            return MISSING
        declared = inspect.getattr_static(type(owner), name, MISSING)
        if isinstance(declared, types.MemberDescriptorType):
            return self._attribute(owner, name, path)
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if table is not None and not inspect.isdatadescriptor(declared):
            for inner in MODULE_TABLES if isinstance(owner, nn.Module) else ():
                if name in table[inner]:
                    return self._entry(table[inner], name, path)
            if (value := self._entry(table, name, path)) is not MISSING:
                return value
        return self._of_class(type(owner), name, path)

    def _of_tensor(self, tensor: Tensor, name: str, path: str) -> object:
        self.use(tensor, path)
        if name == "grad" and tensor.is_leaf:
            self.asked_for_gradients.append(tensor)
        elif name in ("requires_grad", "requires_grad_"):
            self._attribute(tensor, "requires_grad", path.removesuffix("_"))
        elif not hasattr(type(tensor), name):
            return self._entry(vars(tensor), name, path)
        return MISSING

    def _of_class(self, cls: type, name: str, path: str) -> object:
        value = inspect.getattr_static(cls, name, MISSING)
        value = value.__func__ if isinstance(value, staticmethod) else value
        if isinstance(value, types.FunctionType):
            if not is_library(cls.__module__):
                self._attribute(cls, name, path)
            return MISSING
        unchanging = value is MISSING and is_library(cls.__module__)
        if unchanging or hasattr(type(value), "__get__"):
            return MISSING
        return self._attribute(cls, name, path)

    def _entry(self, table: dict[str, object], name: str, path: str) -> object:
        if (id(table), name) not in self._noted:
            self._meet_table(table, path.rpartition(".")[0])
            before: Any = self._tables[id(table)].copy
            self._note(table, name, Entry(path, table, name, before.get(name, MISSING)))
        return table.get(name, MISSING)

    def _attribute(self, owner: object, name: str, path: str) -> object:
        value = getattr(owner, name, MISSING)
        if (id(owner), name) not in self._noted:
            self._note(owner, name, Attribute(path, owner, name, value))
        return value

    def _note(self, holder: object, name: str, note: Entry | Attribute) -> None:
        self._noted[id(holder), name] = note
        self.reads.append(note)
        self.use(note.value, note.path)

    def _meet_table(self, table: dict[str, object], path: str) -> None:
        if id(table) not in self._tables:
            self._tables[id(table)] = Content(path, table, of_object=True)

    def _parts(self, value: Any, path: str) -> list[tuple[object, str]]:
        if isinstance(value, dict | list | deque | set):
            self.reads.append(Content(path, value))
        if isinstance(value, dict):
            return [(item, item_path(path, key)) for key, item in value.items()]
        if isinstance(value, list | deque | tuple):
            return [(item, item_path(path, index)) for index, item in enumerate(value)]
        if isinstance(value, np.ndarray):
            self.reads.append(Hidden(path, value.copy, functools.partial(np.copyto, value)))
        if isinstance(value, array.array | bytearray):
            read = functools.partial(copy.copy, value)
            self.reads.append(Hidden(path, read, functools.partial(value.__setitem__, slice(None))))
        if isinstance(value, Tensor) and value.layout == torch.strided and not is_lazy(value):
            self.tensors.append(value)
        if isinstance(value, weakref.ref):
            return [(value(), f"{path}()")]
        if isinstance(value, functools.partial):
            return [(value.func, path), (value.args, path), (value.keywords, path)]
        if isinstance(value, types.MethodType):
            return [(value.__self__, f"{path}.__self__"), (value.__func__, path)]
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if _is_filled(cell):
                    self._attribute(cell, "cell_contents", name)
            return [(value.__defaults__, path), (value.__kwdefaults__, path)]
        wrapped = inspect.getattr_static(type(value), "__wrapped__", None)
        return [(value.__wrapped__, path)] if isinstance(wrapped, property) else []


def table_of(value: object) -> dict[str, Any] | None:
    if isinstance(value, type | types.ModuleType | Tensor):
        return None
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _numpy_state(path: str, source: np.random.BitGenerator) -> Hidden:
    return Hidden(path, lambda: source.state, functools.partial(setattr, source, "state"))
