"""Reads an env's objects: their data, the user's code that an episode reaches, and what that uses.

It calls no method or property of theirs.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import os
import re
import sys
import types
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from surefoot.core.objects import CONTAINERS
from surefoot.envs.world import code, files, model

_UNREAD = re.compile(
    r"(.*_)?render.*|close|metadata|_?(cached_)?spec|_?np_random(_seed)?|(load_)?state_dict|deployment"
    r"|mirror|recipe|device|num_envs|_abc_impl|__(?!(call|getitem|getattr|len|iter|next)__).*__"
)
"""The members that make no difference to an episode."""
_LOOKS = re.compile(
    r".*(rgba|colou?r|camera|screen|viewer|ezpickle|matid|iquat|convex|checksum).*|(mesh|tex|mat|light|cam|bvh|name)_.*"
    r"|_saved_kwargs|_as_built|names|paths|signature|vis|stat"
)
"""Likewise, unless the user's own code reads them."""
_COUNT = re.compile(r"[._](n|num|size|count|batch|slots|n?envs)(_\w+)?$", re.IGNORECASE)
"""What may be the name of a number of slots."""
_BARE = ("builtins", "abc", "typing", "types", "argparse", "gymnasium.core")
_BARE += ("surefoot.tasks.task", "surefoot.engines.simulator")
"""The modules of base classes that read no attribute but those that they declare."""
_OPEN = ("types", "argparse", "surefoot.robots", "surefoot.tasks")
"""The libraries' objects that are settings, beside dataclasses. Others are not looked into."""
_MOST_VALUES, _MOST_IN_ONE_PLACE, _DEEPEST, _MOST_KEYS = 200_000, 20_000, 32, 64
_DATA = (int, float, np.generic, str, type(None), *CONTAINERS)


class Reader:
    """What some objects hold, such as an env and its wrappers.

    Args:
        roots: The objects, by the names that messages give them.
        slots: Their number of slots, if they are a batch. What depends on it is left out.
        ignored: Members to leave out.
        building: Also follow the code that builds and closes them, and read their state.
        shared: The ids of containers that other envs hold too, and may have changed.

    Attributes:
        values: Text and numbers, by the keys of their parts.
        files: The data files that they name.
        packages: The libraries that they use or hold objects of.
        names: What the user's code mentions.
        state: The keys of values that episodes change, which count only in an env that is new.
        holders: The modules, classes, cells, objects and containers that the values are in.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        slots: int | None = None,
        ignored: Collection[str] = (),
        building: bool = False,
        shared: Collection[int] = (),
    ) -> None:
        self._slots, self._ignored, self._building = slots, ignored, building
        self._roots, self._shared = {id(root) for root in roots.values()}, shared
        self.names = {"reset", "step"}
        self._written = set[str]()
        known = -1
        while known < (known := len(self.names) + len(self._written)):  # code leads to more code
            self.values = collections.defaultdict[str, list[object]](list)
            self.files, self.packages = dict[str, None](), set[str]()
            self.holders: dict[int, object] = {}
            self._budget, self._has_model, self._by_library = _MOST_VALUES, False, False
            self._sized_by_slots, self._state_paths = set[str](), set[str]()
            self._reads = collections.Counter[str]()
            for name, root in roots.items():
                self._read(name, root, 0)
        for path in self._sized_by_slots:
            self.values.pop(f"the value of {path}", None)
        self.state = {x for x in self.values if f"{x}.".startswith(tuple(self._state_paths))}

    def _note(self, path: str, value: object) -> None:
        self.values[f"the value of {path}"].append(value)

    def _read(self, path: str, value: Any, depth: int) -> None:
        self._budget -= 1
        self._reads[path] += 1
        if self._budget > 0 and self._reads[path] < _MOST_IN_ONE_PLACE and depth < _DEEPEST:
            with contextlib.suppress(Exception):  # what cannot be read is unknown
                self._read_by_kind(path, value, depth)

    def _read_by_kind(self, path: str, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in (int, float, bool) or issubclass(kind, (np.integer, np.floating, np.bool_)):
            self._note(path, value.item() if isinstance(value, np.generic) else value)
            if value == self._slots and _COUNT.search(path):
                self._sized_by_slots.add(path)
        elif value is None or issubclass(kind, (enum.Enum, int, float, complex, slice, range)):
            self._note(path, repr(value))
        elif issubclass(kind, bytes):  # a library's are its assets, with their comments
            self._note(path, "" if self._by_library else str(zlib.crc32(value)))
        elif issubclass(kind, (str, os.PathLike)):
            text = os.fsdecode(value)
            self._note(path, files.portable(text))
            self.files |= dict.fromkeys(files.named_by(text))
        elif (array := _as_array(value)) is not None:
            self.holders[id(value)] = value
            self._read_array(path, array)
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            self._read_mapping(path, value._asdict(), depth + 1)
        elif issubclass(kind, (dict, types.MappingProxyType)):
            self._read_mapping(path, value, depth + 1)
        elif issubclass(kind, (list, tuple, set, frozenset, collections.deque)):
            self.holders[id(value)] = value
            self._read_items(path, value, depth + 1)
        elif id(value) not in self.holders and not (depth and id(value) in self._roots):
            self.holders[id(value)] = value
            self._read_object(path, value, depth + 1)

    def _read_array(self, path: str, array: np.ndarray) -> None:
        if array.dtype.kind not in "biuf":
            self._note(path, repr(array.tolist()) if array.dtype.kind in "US" else "an array")
        else:
            self._note(path, array)
        if self._slots in array.shape:
            self._sized_by_slots.add(path)

    def _read_items(self, path: str, items: Collection[object], depth: int) -> None:
        if len(items) == self._slots:
            self._sized_by_slots.add(path)
        if isinstance(items, (set, frozenset)):
            items = sorted(items, key=repr)
        if all(type(x) in (int, float) for x in items):
            return self._read_array(path, np.array(items))
        self._note(path, f"{len(items)} items")
        for item in items:
            self._read(path, item, depth)

    def _read_mapping(self, path: str, table: Mapping[Any, object], depth: int) -> None:
        """Of a table of settings, the user's code may use only a few, and the script the rest."""
        self.holders[id(table)] = table
        if len(table) > _MOST_KEYS or not all(isinstance(key, str) for key in table):
            return self._read_items(path, sorted(table.items(), key=lambda x: repr(x[0])), depth)
        is_whole = self._by_library or self._building or self.names & {"items", "values"}
        used = set() if is_whole else table.keys() & self.names - {"reset", "step"}
        if not used and not (self._by_library and "._" in path):  # an upgrade may add an entry
            self._note(path, " ".join(sorted(table)))
        for key in sorted(used or table):
            self._read(f"{path}.{key}", table[key], depth)

    def _read_object(self, path: str, value: Any, depth: int) -> None:
        kind = type(value)
        if kind is types.FunctionType and code.is_users_file(value.__code__.co_filename):
            outer, self._by_library = self._by_library, False
            self._read_function(path, value, depth)
            self._by_library = outer
        elif issubclass(kind, (property, functools.cached_property, functools.partial)):
            for name in ("fget", "func", "args", "keywords"):
                self._read(path, getattr(value, name, None), depth)
        elif kind in (types.MethodType, staticmethod, classmethod):
            self._read(path, value.__func__, depth)
            self._read(path, getattr(value, "__self__", None), depth)
        elif issubclass(kind, types.ModuleType):
            self._uses(value.__name__)
            if code.is_users_module(value.__name__):
                for name in sorted(self.names & vars(value).keys() - self._state()):
                    self._read(name, vars(value)[name], depth)
        elif issubclass(kind, type):
            self._read_members(value.__name__, value, {}, depth)
        elif kind.__name__ == "MjModel" and not self._has_model:
            self._has_model = True
            self.values |= {key: [array] for key, array in model.contents(value).items()}
        elif kind.__name__ == "ConfigDict":  # Playground's options
            self._read(path, value.to_dict(), depth)
        else:
            self._read_instance(path, value, depth)

    def _read_instance(self, path: str, value: Any, depth: int) -> None:
        kind, own = type(value), _own_attributes(value)
        is_open = dataclasses.is_dataclass(kind) or kind.__module__.startswith(_OPEN)
        if id(value) in self._roots or is_open or code.is_users_module(kind.__module__):
            return self._read_members(path, kind, own, depth)
        # An iterator is used up by whoever reads it, like a file.
        self._uses("io" if hasattr(kind, "__next__") else kind.__module__)
        if any(base.__name__ == "Module" for base in kind.__mro__) and "_parameters" in own:
            self._read(path, list(value.state_dict().values()), depth)
        elif "__wrapped__" in own:
            self._read(path, own["__wrapped__"], depth)
        elif inspect.isroutine(value) or kind is np.ufunc:
            self._uses(module := getattr(value, "__module__", None) or "builtins")
            self._read(path, "" if "surefoot" in module else getattr(value, "__name__", ""), depth)
            if kind is types.BuiltinMethodType:
                self._read(path, value.__self__, depth)

    def _read_members(self, path: str, cls: type, own: Mapping[str, object], depth: int) -> None:
        """Those that the user's code mentions, and those that a library's base class may read."""
        users = [base for base in cls.__mro__ if code.is_users_module(base.__module__)]
        bases = [base for base in cls.__mro__ if base not in users]
        for base in bases:
            self._uses(base.__module__)
        declared = {x for base in bases for x in (*vars(base), *inspect.get_annotations(base))}
        is_bare = bool(users or cls.__module__ in _BARE) and all(
            x.__module__ in _BARE for x in bases
        )
        reads_any = bool(self.names & {"getattr", "vars", "asdict"})
        state = self._state(bases)

        def counts(name: str, value: object) -> bool:
            if name in ("__init__", "__post_init__"):  # of a class that the code itself calls
                is_made_up = name == "__init__" and dataclasses.is_dataclass(cls)
                return self._building or not (own or depth == 1 or is_made_up)
            if name in self._ignored or name.startswith("__dataclass"):
                return False
            if name in state and (issubclass(type(value), _DATA) or _as_array(value) is not None):
                if name not in own or id(value) in self._shared:
                    return False
                self._state_paths.add(f"the value of {path}.{name}.")
            if _UNREAD.fullmatch(name):
                return self._building and name == "close"
            if type(value).__name__ == "MjModel":
                return True
            if _LOOKS.fullmatch(name) and not (users and name in self.names):
                return False
            if name in self.names or name in declared or name.startswith("__") or reads_any:
                return True
            return not is_bare and (name in own or not inspect.isfunction(value))

        for base in users:
            self.holders.setdefault(id(base), base)
        outer, self._by_library = self._by_library, not is_bare
        for table in (own, *map(vars, users)):
            for name, value in sorted(table.items()):
                hidden = table is not own and name in own and not callable(value)
                if not hidden and counts(name, value):
                    self._read(f"{path}.{name}", value, depth)
        self._by_library = outer

    def _read_function(self, path: str, function: types.FunctionType, depth: int) -> None:
        found = code.analyse(function.__code__)
        self.names |= found.names | set(filter(str.isidentifier, found.texts))
        self._written |= found.written
        key = f"the code of {path}|{sys.implementation.cache_tag}"
        self.values[key].append("\n".join(found.instructions))
        for folder in ("", os.path.dirname(function.__code__.co_filename)):
            self.files |= {x: None for text in found.texts for x in files.named_by(text, folder)}
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._read(f"{path}'s defaults", default, depth)
        self.holders[id(function.__globals__)] = function.__globals__
        for name in dict.fromkeys(found.globals):
            if name in function.__globals__ and name not in self._state():
                self._read_global(name, function.__globals__[name], depth)
        for name in found.imports:
            if module := code.imported(name):
                self._read_global(name, module, depth)
            else:
                self.packages.add(name.partition(".")[0])
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for index, name in enumerate(x for x in found.variables if x in cells and x != "__class__"):
            self.holders[id(cells[name])] = cells[name]
            if self._building or name not in found.written_variables:
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    self._read(f"{path}'s variable {index}", cells[name].cell_contents, depth)

    def _read_global(self, name: str, value: object, depth: int) -> None:
        if not (_UNREAD.fullmatch(name) and (callable(value) or name.startswith("__"))):
            self._read(name, value, depth)

    def _state(self, bases: Iterable[type] = ()) -> set[str]:
        """The names that episodes change, whose values say only where an env stands."""
        return set() if self._building else self._written.union(*map(_written_by, bases))

    def _uses(self, module: str) -> None:
        if module in sys.stdlib_module_names or not code.is_users_module(module):
            self.packages.add(module.partition(".")[0])


def by_class(layers: Sequence[object]) -> dict[str, object]:
    """Objects by the names of their classes, which are numbered where they repeat."""
    names = [type(layer).__name__ for layer in layers]
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return {f"{x}{n + 1 if n else ''}": y for x, n, y in zip(names, repeats, layers, strict=True)}


@functools.cache
def _written_by(cls: type) -> set[str]:
    """What a library's class changes in the methods that episodes call."""
    methods = {x: y for x, y in vars(cls).items() if inspect.isfunction(y)}
    reached, written = [x for x in methods if x[0] != "_"], set[str]()
    for name in reached:  # which grows
        found = code.analyse(methods[name].__code__)
        written |= found.written
        reached += [x for x in methods if x in found.names and x not in (*reached, "__init__")]
    return written


def _own_attributes(value: object) -> dict[str, object]:
    own: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        own |= object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    own[name] = slot.__get__(value)
    return own


def _as_array(value: Any) -> np.ndarray | None:
    """The numbers of an array of NumPy, PyTorch, JAX or pandas."""
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    if not (
        hasattr(type(value), "__array__") and packages & {"numpy", "torch", "jaxlib", "pandas"}
    ):
        return None
    with contextlib.suppress(TypeError, RuntimeError):  # such as a random key
        if "pandas" in packages and value.ndim == 2:
            value = value.select_dtypes("number")
        return np.asarray(value.detach().cpu() if "torch" in packages else value)
    return None
