"""Any Python object as a dict of members: how each kind is read and written."""

import collections
import dis
import enum
import functools
import inspect
import json
import random
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

Members = dict[Any, Any]

CONTENT = "*"
"""The only member of a list, a set, an array or a random generator."""
CODE = (type, types.FunctionType, types.ModuleType)

_PLAIN = ("gymnasium", "types", "argparse", "collections", "queue")
"""The packages whose objects hold only data."""


@dataclass(eq=False)
class Variable:
    """A global of the user's module."""

    namespace: dict[str, Any]
    name: str


def read(x: Any, packages: Collection[str]) -> Members | None:
    """None for what is not looked into: values, and the objects of other `packages`."""
    kind: Any = type(x)
    if issubclass(kind, dict):
        return dict(x)
    if issubclass(kind, (list, set, collections.deque, bytearray)):
        return {CONTENT: tuple(x)}
    if kind is np.ndarray and x.dtype == object:
        return {CONTENT: tuple(x.flat)}
    if is_array(x):
        return {CONTENT: on_host(x).reshape(-1).view(np.uint8).data}
    if (state := _random_state(x)) is not None:
        return {CONTENT: json.dumps(state, default=lambda array: array.tolist())}
    if kind is Variable:
        return {CONTENT: x.namespace[x.name]} if x.name in x.namespace else {}
    if kind is types.CellType:
        return {"cell_contents": x.cell_contents} if x != types.CellType() else {}
    if issubclass(kind, (type, types.ModuleType)):
        own = vars(x) if is_users(x) and kind is not enum.EnumType else {}
        return {name: y for name, y in own.items() if _is_data(name, y)}
    if names := _mujoco_fields(kind):
        return {name: getattr(x, name) for name in names}
    if not is_open(kind, packages):
        return None
    slots = [name for base in kind.__mro__ for name, y in vars(base).items() if _is_slot(y)]
    return {name: getattr(x, name) for name in slots if hasattr(x, name)} | _own(x)


def write(x: Any, members: Members, old: Members) -> None:
    """Give `x`, which has the members `old`, these in their place."""
    if isinstance(x, dict):
        x.clear()
        for key, value in members.items():
            x[key] = value
    elif isinstance(x, Variable):
        if members:
            x.namespace[x.name] = members[CONTENT]
    elif isinstance(x, np.ndarray) and x.dtype == object:
        x.flat[:] = np.fromiter(members[CONTENT], object)
    elif isinstance(x, (list, set, collections.deque, bytearray)):
        x.clear()
        (x.update if isinstance(x, set) else x.extend)(members[CONTENT])
    elif is_array(x):
        like = on_host(x)
        values = np.frombuffer(members[CONTENT], like.dtype).reshape(like.shape)
        if isinstance(x, np.ndarray):
            x[...] = values
        else:
            x.data.copy_(sys.modules["torch"].tensor(values))
    elif CONTENT in members:
        _set_random_state(x, json.loads(members[CONTENT]))
    else:
        # The object's own `__setattr__` may refuse, as a frozen dataclass's does.
        base: Any = type if isinstance(x, type) else object
        for name in old.keys() - members.keys():
            base.__delattr__(x, name)
        for name, value in members.items():
            if name not in old or old[name] is not value:
                base.__setattr__(x, name, value)


def references(x: Any, variables: dict[tuple[int, str], Variable]) -> Iterator[tuple[str, Any]]:
    """What `x` leads to beside its members: its class, its parts, and what its code reads."""
    if isinstance(x, tuple):
        yield "", tuple(x)
    if isinstance(x, types.MethodType):
        yield from ((".__self__", x.__self__), ("", x.__func__))
    elif isinstance(x, functools.partial):
        yield from ((".func", x.func), (".args", x.args), (".keywords", x.keywords))
    elif isinstance(x, (staticmethod, classmethod, property)):
        yield "", x.fget if isinstance(x, property) else x.__func__
    elif isinstance(x, CODE) and not is_users(x):
        return
    elif isinstance(x, types.FunctionType):
        yield ".__defaults__", x.__defaults__
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            yield f".{name}", cell
        for name in _globals_in(x.__code__):
            key = id(x.__globals__), name
            yield "", variables.setdefault(key, Variable(x.__globals__, name))
    elif isinstance(x, (type, types.ModuleType)):
        yield from (("", y) for y in getattr(x, "__bases__", ()))
        yield from ((f".{name}", y) for name, y in vars(x).items() if _is_code(y))
    elif not isinstance(x, Variable):
        yield "", type(x)
        if isinstance(x, (dict, list, set, collections.deque)):
            yield ".__dict__", getattr(x, "__dict__", None)


def is_array(x: Any) -> bool:
    """An array or a tensor of plain values that can be written to."""
    if isinstance(x, np.ndarray):
        return not x.dtype.hasobject and x.flags.writeable and not isinstance(x, np.memmap)
    torch = sys.modules.get("torch")  # workers of `parallel` import none of their own
    return torch is not None and isinstance(x, torch.Tensor) and x.layout == torch.strided


def on_host(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.asarray(array, order="C")
    from surefoot.bridge.host import to_host

    return to_host(array)


def module_of(x: object) -> str:
    if isinstance(x, types.ModuleType):
        return x.__name__
    is_code = isinstance(x, (*CODE, types.BuiltinFunctionType))
    return getattr(x if is_code else type(x), "__module__", None) or "builtins"


def package_of(x: object) -> str:
    return module_of(x).partition(".")[0]


def is_users(x: object) -> bool:
    """Whether its code is the user's own, and not that of an installed library."""
    return is_users_module(module_of(x))


@functools.cache
def is_users_module(name: str) -> bool:
    if name in ("__main__", "abc"):  # an abstract class's subclass that `type` made is in `abc`
        return True
    if name.partition(".")[0] in ("surefoot", *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not ("site-packages" in file or "dist-packages" in file)


def is_open(kind: type, packages: Collection[str]) -> bool:
    """Other libraries' objects may stand for a connection or a window, and are left alone."""
    if issubclass(kind, (gym.Space, gym.envs.registration.EnvSpec, enum.Enum, tuple, *CODE)):
        return False
    if kind is types.SimpleNamespace:
        return True
    torch = sys.modules.get("torch")
    bases = (gym.Env, torch.nn.Module) if torch else (gym.Env,)
    wanted = issubclass(kind, bases) or is_users(kind) or package_of(kind) in (*packages, *_PLAIN)
    return wanted and (kind.__new__ is object.__new__ or inspect.isfunction(kind.__new__))


def _own(x: object) -> Members:
    return getattr(x, "__dict__", {})


def _is_slot(value: object) -> bool:
    return isinstance(value, types.MemberDescriptorType) and value.__name__ != "__dict__"


def _is_code(value: object) -> bool:
    return isinstance(value, (type, types.FunctionType, staticmethod, classmethod, property))


def _is_data(name: str, value: object) -> bool:
    private = name.startswith(("__", "_abc_", "@"))
    return not (private or _is_code(value) or isinstance(value, types.ModuleType))


@functools.cache
def _globals_in(code: types.CodeType) -> list[str]:
    names = [x.argval for x in dis.get_instructions(code) if x.opname.endswith("_GLOBAL")]
    inner = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return list(dict.fromkeys(names + [name for x in inner for name in _globals_in(x)]))


@functools.cache
def _mujoco_fields(kind: type) -> list[str]:
    if package_of(kind) != "mujoco":
        return []
    from mujoco.batch import DATA_FIELDS, MODEL_FIELDS

    model = {name.partition(".")[0] for name in (*MODEL_FIELDS, "hfield_data")}
    options = {name[4:] for name in MODEL_FIELDS if name.startswith("opt.")}
    fields = {"MjData": DATA_FIELDS, "MjModel": model, "MjOption": options}
    return sorted(fields.get(kind.__name__, ()))


def _random_state(x: object) -> object:
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state
    if isinstance(x, np.random.RandomState):
        return x.get_state(legacy=False)
    if type(x) is random.Random:
        return x.getstate()
    torch = sys.modules.get("torch")
    return x.get_state() if torch and isinstance(x, torch.Generator) else None


def _set_random_state(x: Any, state: Any) -> None:
    if isinstance(x, np.random.Generator):
        x.bit_generator.state = state
    elif isinstance(x, np.random.RandomState):
        x.set_state(state)
    elif isinstance(x, random.Random):
        x.setstate((state[0], tuple(state[1]), state[2]))
    else:
        x.set_state(sys.modules["torch"].ByteTensor(state))
