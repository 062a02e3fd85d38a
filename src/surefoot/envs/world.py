"""A world: what an env is, as named parts that survive a move and a change of CPU.

Workers of `parallel` run this, so it imports no PyTorch.
"""

import bisect
import collections
import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import itertools
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from surefoot.core.users_code import is_users, uses_chance

Part = tuple[str, float, list[float]]
"""A digest of its text and shapes, a tolerance, and weighted sums of its numbers."""
World = dict[str, Part]
"""A key is a phrase for messages, and may go on with `|` and a detail. A part that a world lacks is
unknown, and differs from nothing."""
VERSION = "version|"
"""Begins the keys of simulators' versions. A version explains a difference, but is none itself."""

_MODEL = {
    "the order of the actuators": "actuator_ trntype trnid",
    "the actuators": "actuator_ dynprm gainprm biasprm gear ctrlrange forcerange delay",
    "the bodies": "body_ parentid pos quat ipos mass inertia gravcomp",
    "the joints": "jnt_ type pos axis range stiffness actfrcrange",
    "the joints|dofs": "dof_ armature damping frictionloss",
    "the sites": "site_ pos",
    "the keyframes": "key_ qpos",
    "the contact pairs": "pair_ friction solref solimp",
    "the colliding shapes": "geom_ type contype conaffinity condim friction solref solimp size pos",
    "the height field": "hfield_ size data",
}
"""A prefix and its fields. The trial covers the rest that acts at every step."""
_NO_PART = {"render", "close", "render_mode", "metadata", "spec", "_np_random_seed", "device"}
_NO_PART |= {"num_envs", "deployment", "recipe", "mirror", "_model_checksum", "_as_built", "env"}
_NO_PART |= {"_render_frame", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "_abc_impl"}
"""The members that make no difference to an episode, or only repeat others."""
_WEIGHTS = np.random.RandomState(0).uniform(-1, 1, (2, 4096))  # NumPy never changes this stream
_WEIGHTS += np.sign(_WEIGHTS)


def summarize(values: Sequence[Any], tolerance: float = 1e-5) -> Part:
    """One part, from pieces of text, numbers and numeric arrays."""
    outline = [x if isinstance(x, str) else np.shape(x) for x in values]
    numbers = np.concatenate([[], *(np.ravel(x) for x in values if not isinstance(x, str))])
    # Compressed, so that one huge value, such as a limit, does not hide the others.
    numbers = np.arcsinh(np.nan_to_num(numbers, nan=0.3, posinf=0.7, neginf=-0.7))
    rows = np.pad(numbers, (0, -len(numbers) % 4096)).reshape(-1, 4096)
    sums = (_WEIGHTS @ rows.T * np.resize(_WEIGHTS[0], len(rows))).sum(1)
    digest = hashlib.sha256(ascii(outline).encode()).hexdigest()[:16]
    return digest, float(tolerance * np.linalg.norm(numbers) + 1e-9), sums.tolist()


def same(one: Part, other: Part) -> bool:
    return one[0] == other[0] and np.allclose(one[2], other[2], 0, max(one[1], other[1]))


def differences(one: World, other: World) -> list[str]:
    keys = [key for key in one if key in other and not key.startswith(VERSION)]
    return list(dict.fromkeys(x.partition("|")[0] for x in keys if not same(one[x], other[x])))


def of_values(values: Mapping[str, object]) -> World:
    """A part for each of these, under its own name."""
    read = {name: Content([], {"": value}).values for name, value in values.items()}
    return {name: summarize([y for x in sorted(z) for y in z[x]]) for name, z in read.items()}


class Content:
    """What an env and its wrappers hold: their attributes and their model, the user's own code in
    them, and the functions and constants that this code names.

    Args:
        layers: The env and its wrappers.
        others: More values, by name.
        attributes: If not, the ones that count are its model, its constructor's arguments, and the
            real numbers in a user's single env that draws nothing by chance.

    Attributes:
        values: Text and numbers, by the keys of their parts.
        names: What the user's code mentions.
        packages: The libraries that it uses, or that the envs hold objects of.
        seen: The objects that were met, by id.
    """

    def __init__(
        self, layers: Sequence[Any], others: Mapping[str, object] = {}, attributes: bool = True
    ) -> None:
        self.names, self._entries, known = {"reset", "step"}, set[str](), 0
        while known < (known := len(self.names) + len(self._entries)):  # code leads to more code
            self.values = collections.defaultdict[str, list[object]](list)
            self.packages, self.seen = set[str](), {id(layer): layer for layer in layers}
            for name, value in others.items():
                self._add(name, value)
            for layer in layers:
                cls, own = type(layer), getattr(layer, "__dict__", {})
                given = getattr(getattr(cls.__init__, "__code__", None), "co_varnames", ())
                reals = is_users(cls) and not (uses_chance([layer]) or hasattr(layer, "num_envs"))
                kept = {
                    name: x
                    for name, x in own.items()
                    if attributes
                    or name.lstrip("_") in (*given, "model")
                    or (reals and _is_real(x))
                }
                self._add_members(cls.__name__, kept)
                self._add(cls.__name__, cls)
        if layers:
            self.values["the env's class or wrappers"] = [type(x).__name__ for x in layers]

    def world(self) -> World:
        found = {key: summarize(values) for key, values in self.values.items()}
        for name in self.packages & {"mujoco", "gymnasium", "brax", "mujoco_playground"}:
            found[VERSION + name] = getattr(sys.modules.get(name), "__version__", ""), 0, []
        return found

    def _add(self, name: str, value: Any) -> None:
        key = f"the value of {name}"
        if isinstance(value, str | os.PathLike):
            text = self._text(os.fspath(value))
            self.values[key].append("" if os.sep in text else text)  # such as a log's dated folder
        elif isinstance(value, int | float):
            self.values[key].append(float(value) if abs(value) < 1e4 else f"{value:.12g}")
        elif isinstance(value, tuple | np.generic) or (
            value is not None and id(value) not in self.seen
        ):
            self.seen[id(value)] = value
            with contextlib.suppress(Exception):  # what cannot be read is unknown
                self._add_object(name, value)

    def _add_object(self, name: str, value: Any) -> None:
        if hasattr(type(value), "__array__"):
            array = np.array(value.detach().cpu() if hasattr(value, "detach") else value)
            is_numeric = array.dtype.kind in "biuf"
            self.values[f"the value of {name}"].append(array if is_numeric else str(array.tolist()))
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            is_settings = name.rpartition(".")[2] in self.names
            self._add_members(name, value, self._entries if is_settings else set())
        elif isinstance(value, dict | list | tuple | collections.deque):
            for item in value.items() if isinstance(value, dict) else value:
                self._add(name, item)
        elif isinstance(value, set | frozenset):
            self._add(name, sorted(value, key=repr))
        elif isinstance(value, FunctionType) and is_users(value):
            self._add_function(name, value)
        elif inspect.isroutine(value) or isinstance(value, functools.partial | property):
            self._uses(value)
            for part in ("func", "args", "keywords", "__func__", "fget", "__wrapped__"):
                self._add(name, getattr(value, part, None))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            self._uses(home := SimpleNamespace(__module__=value.__name__))
            used = vars(value).keys() & self.names if is_users(home) else ()
            self._add_members(name, {x: vars(value)[x] for x in used})
        elif type(value).__name__ == "MjModel":
            self._add_model(value)
        else:
            self._add(type(value).__name__, type(value))
            cls, own = type(value), getattr(value, "__dict__", {})
            if cls.__module__ == "surefoot.tasks.draws":
                self._add_members(name, own)
            elif cls.__name__.endswith("Namespace"):
                self._add_members(name, own, self._entries)
            elif is_users(cls):
                self._add_members(name, own, self.names)

    def _add_class(self, cls: type) -> None:
        """Of its methods, those count that a library or the user's code may call."""
        libraries = [base for base in cls.__mro__ if not is_users(base)]
        called = self.names.union(*map(vars, libraries), *map(inspect.get_annotations, libraries))
        is_settings = dataclasses.is_dataclass(cls) and not hasattr(cls, "reset")
        for base in cls.__mro__:
            self._uses(base)
            members = {
                name: x
                for name, x in (vars(base) if is_users(base) else {}).items()
                if not inspect.isfunction(x) or name[:2] == "__" or called & {name, "getattr"}
            }
            self._add_members(cls.__name__, members, self.names if is_settings else set())

    def _add_members(
        self, owner: str, members: Mapping[str, Any], used: Set[str] = frozenset()
    ) -> None:
        """Of a table of settings, the env may use only some, and the rest of the script others."""
        for name in sorted(members.keys() & used - {"__init__", "reset", "step"} or members):
            is_method = inspect.isfunction(members[name]) and not used
            if name not in _NO_PART and (is_method or not name.startswith("__")):
                self._add(f"{owner}.{name}", members[name])

    def _add_function(self, name: str, function: FunctionType) -> None:
        named: list[str] = []
        key = f"the code of {name}|{sys.implementation.cache_tag}"
        self.values[key] += self._instructions(function.__code__, function.__globals__, named)
        self._add(f"{name}'s defaults", (function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            self._add(f"{name}'s variables", cell.cell_contents)
        for each in dict.fromkeys(named):
            self._add(each, function.__globals__.get(each, sys.modules.get(each)))

    def _instructions(
        self, code: CodeType, namespace: Mapping[str, Any], named: list[str]
    ) -> Iterable[str]:
        """They are blind to comments, docstrings, layout, local names and messages."""
        steps = list(_without_messages(code, namespace))
        for before, step in itertools.pairwise([steps[0], *steps]):
            value: Any = step.argval if step.opcode in dis.hasconst + dis.hasname else step.arg
            named += [value] * (step.opname in ("LOAD_GLOBAL", "IMPORT_NAME"))
            if step.opcode in dis.hasjrel:
                value = bisect.bisect_left(steps, step.argval, key=lambda x: x.offset)
            elif isinstance(value, CodeType):
                value = list(self._instructions(value, namespace, named))
            elif isinstance(value, frozenset):
                value = sorted(map(repr, value))
            elif isinstance(value, str):
                self.names.add(value)
                is_own = before.argval == "self" or before.opname in ("COPY", "SWAP")
                if not is_own:  # so it may be an entry of some table of settings
                    self._entries.add(value)
                value = self._text(value)
            yield f"{step.opname} {value!r}"

    def _uses(self, code: object) -> None:
        if not is_users(code):
            self.packages.add((getattr(code, "__module__", None) or "builtins").split(".")[0])

    def _add_model(self, model: Any) -> None:
        """Names, looks and paths are left out."""
        self.packages.add("mujoco")
        collides = (model.geom_contype | model.geom_conaffinity) != 0
        for phrase, names in _MODEL.items():
            prefix, *fields = names.split()
            rows = collides if prefix == "geom_" else ...
            self.values[phrase] = [getattr(model, prefix + field)[rows] for field in fields]
        self.values["the physics options"] = [model.opt.timestep, model.opt.gravity]

    def _text(self, text: str) -> str:
        """A file of arrays counts by what it holds. An absolute path or a model's XML does not."""
        names_arrays = text.lower().endswith((".npy", ".npz"))
        if names_arrays and os.path.isfile(text):
            digest = hashlib.sha256(Path(text).read_bytes()).hexdigest()
            self.values[f"the file {Path(text).name}"] = [digest]
        return "" if names_arrays or os.path.isabs(text) or "<mujoco" in text else text


def _without_messages(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[dis.Instruction]:
    """Its instructions, less the statements that print or log."""
    is_message = False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            is_logger = isinstance(namespace.get(step.argval), logging.Logger)
            is_message |= is_logger or step.argval in ("print", "logging")
        if step.opname.startswith(("STORE_", "POP_JUMP", "RETURN")):  # its result is of use
            is_message = False
        if not (is_message or step.opname in ("NOP", "EXTENDED_ARG")):
            yield step
        is_message &= step.opname != "POP_TOP"


def _is_real(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
