"""Values and new objects as JSON. Reading it calls no code of the user's, and imports nothing.

Whatever the env held when it was built is written as its path, which leads to the same thing in
the env that loads it. So a new object can only be of a class that this env uses anyway.
"""

import base64
import collections
import datetime
import decimal
import enum
import fractions
import inspect
import pathlib
import random
import sys
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from surefoot.engines import members

Json = Any

SCALARS = (types.NoneType, bool, int, float, str)
TEXTS: dict[type, Callable[[str], object]] = {
    **{x: x for x in (complex, decimal.Decimal, fractions.Fraction, type(pathlib.Path()))},
    **{x: x.fromisoformat for x in (datetime.date, datetime.datetime)},
}
"""The values that are written as text, and what reads each."""

_CONTAINERS = (tuple, frozenset, list, set, dict, collections.OrderedDict, collections.Counter)
_STANDARD = (*SCALARS, *TEXTS, *_CONTAINERS, bytearray, types.SimpleNamespace, random.Random)
STANDARD = {f"<{kind.__name__}>": kind for kind in _STANDARD}
"""The classes that every env has, by their paths."""
_BITS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


class UnsavableError(TypeError):
    """Its argument is an object that could not be made again without running its code."""


class Encoder:
    def __init__(self, paths: Mapping[int, str], packages: Collection[str]) -> None:
        self._paths, self._packages = paths, packages
        self.new: list[Json] = []
        """Each new object: how to make a blank one, and its members."""
        self._numbers: dict[int, tuple[int, object]] = {}

    def attempt(self, value: object) -> Json:
        """If this raises an `UnsavableError`, it leaves no trace."""
        count = len(self.new)
        try:
            return self.encode(value)
        except (UnsavableError, RecursionError) as error:
            del self.new[count:]
            while len(self._numbers) > count:
                self._numbers.popitem()
            raise error if isinstance(error, UnsavableError) else UnsavableError(value) from None

    def encode(self, x: Any) -> Json:
        kind = type(x)
        if kind in SCALARS:
            return x
        if kind in TEXTS:
            return ["text", self.encode(kind), str(x)]
        if kind in (bytes, memoryview):
            return ["bytes", base64.b64encode(x).decode()]
        if isinstance(x, np.generic) and x.dtype.kind not in "OV":
            return ["scalar", x.dtype.str, self.encode(x.tobytes())]
        if id(x) in self._paths:
            return ["at", self._paths[id(x)]]
        if isinstance(x, enum.Enum) and x.name in kind.__members__:
            return ["enum", self._class_of(x), x.name]
        if isinstance(x, (tuple, frozenset)):
            return ["tuple", self._class_of(x), [self.encode(item) for item in x]]
        if kind is types.MethodType:
            return ["method", self.encode(x.__func__), self.encode(x.__self__)]
        if id(x) not in self._numbers:
            own = None if isinstance(x, members.CODE) else members.read(x, self._packages)
            if own is None:
                raise UnsavableError(x)
            self._numbers[id(x)] = len(self.new), x
            self.new.append(entry := [])
            entry.append(blank := self._blank(x))
            own = {} if blank[0] == "view" else own
            entry.append([[self.encode(key), self.encode(value)] for key, value in own.items()])
        return ["new", self._numbers[id(x)][0]]

    def _class_of(self, x: object) -> Json:
        if id(type(x)) not in self._paths:
            raise UnsavableError(x)
        return self.encode(type(x))

    def _blank(self, x: Any) -> Json:
        if isinstance(x, np.ndarray):
            if x.dtype.names:
                raise UnsavableError(x)
            base: Any = x.base
            if not (x.size and members.is_array(base) and base.flags.contiguous):
                return ["array", x.shape, x.dtype.str]
            offset = x.ctypes.data - base.ctypes.data
            return ["view", x.shape, x.dtype.str, self.encode(base), offset, x.strides]
        if members.is_array(x):
            if x._base is not None and x._base.dtype == x.dtype:
                return ["view", x.shape, None, self.encode(x._base), x.storage_offset(), x.stride()]
            return ["tensor", x.shape, str(x.dtype).removeprefix("torch."), str(x.device)]
        if isinstance(x, np.random.Generator):
            return ["random", True, type(x.bit_generator).__name__]
        if isinstance(x, np.random.RandomState):
            return ["random", False, type(x._bit_generator).__name__]
        if members.module_of(x).startswith("torch") and type(x).__name__ == "Generator":
            return ["torch random", str(x.device)]
        if type(x) is collections.deque:
            return ["deque", x.maxlen]
        if type(x) is collections.defaultdict:
            return ["defaultdict", self.encode(x.default_factory)]
        if members.package_of(x) == "mujoco":
            raise UnsavableError(x)
        return ["object", self._class_of(x)]


class Decoder:
    """A `KeyError` says that the text refers to something which this env does not have."""

    def __init__(
        self, known: Mapping[str, Any], packages: Collection[str], new: Json, device: object
    ) -> None:
        """A tensor that was not on the CPU goes to `device`, unless that is None."""
        self._known, self._packages, self._new, self._device = known, packages, new, device
        self._made: dict[int, object] = {}

    def decode(self, value: Json) -> Any:
        match value:
            case ["text", kind, text]:
                return TEXTS[self.decode(kind)](text)
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["scalar", dtype, data]:
                return np.frombuffer(self.decode(data), dtype)[0]
            case ["at", path]:
                return self._known[path]
            case ["enum", kind, name]:
                return self.decode(kind).__members__[name]
            case ["tuple", kind, items]:
                base: Any = frozenset if issubclass(self.decode(kind), frozenset) else tuple
                return base.__new__(self.decode(kind), [self.decode(item) for item in items])
            case ["method", function, owner]:
                return types.MethodType(self.decode(function), self.decode(owner))
            case ["new", number]:
                if number not in self._made:
                    blank, own = self._new[number]
                    self._made[number] = made = self._blank(blank)
                    if own:
                        members.write(made, {self.decode(k): self.decode(x) for k, x in own}, {})
                return self._made[number]
        return value

    def _blank(self, blank: Json) -> object:
        match blank:
            case ["array", shape, dtype]:
                return np.empty(shape, dtype)
            case ["view", shape, None, base, offset, strides]:
                return self.decode(base).as_strided(shape, strides, offset)
            case ["view", shape, dtype, base, offset, strides] if not np.dtype(dtype).hasobject:
                if members.is_array(base := self.decode(base)):
                    return np.ndarray(shape, dtype, base, offset, strides)
            case ["tensor", shape, dtype, device]:
                torch, device = sys.modules["torch"], self._place(device)
                return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            case ["torch random", device]:
                return sys.modules["torch"].Generator(self._place(device))
            case ["random", modern, bits] if bits in _BITS:
                kind = np.random.Generator if modern else np.random.RandomState
                return kind(getattr(np.random, bits)(0))
            case ["deque", maxlen]:
                return collections.deque(maxlen=maxlen)
            case ["defaultdict", factory]:
                return collections.defaultdict(self.decode(factory))
            case ["object", path] if isinstance(kind := self.decode(path), type):
                usual = kind in _STANDARD or members.is_users(kind)
                if usual or members.is_open(kind, self._packages):
                    maker: Any = kind if inspect.isbuiltin(kind.__new__) else object
                    return maker.__new__(kind)
        raise KeyError(blank)

    def _place(self, device: str) -> object:
        return device if device == "cpu" else self._device or device
