"""What has changed in a user's env, task or simulator since it was built, saved and put back.

Everything that it holds is noted as it is built: its attributes and theirs, its classes, and the
variables that the user's code reads. A state holds only what differs from that, so a data set is
not saved. Objects are restored in place, so those that several owners share stay shared.
"""

import collections
import functools
import inspect
import io
import json
import logging
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from surefoot.core.errors import CheckpointError
from surefoot.engines import encoding, members
from surefoot.engines.encoding import Decoder, Encoder, Json, UnsavableError
from surefoot.engines.members import Members, Variable

START_ANEW = "To go on from its policy, start a new run with --init (in Python, init=)."

_LARGEST_COPY = 2**20
"""Of an array with more bytes, only a checksum is kept."""
_CONNECTIONS = {"ctypes", "http", "mmap", "multiprocessing", "socket", "subprocess", "xmlrpc"}
_LIBRARIES = {"gymnasium", "mujoco", "numpy", "scipy", "stable_baselines3", "torch"}
_STATELESS = (sys.stdlib_module_names - _CONNECTIONS) | _LIBRARIES
"""The packages behind whose objects and functions there is no simulator."""
_INCIDENTAL = (io.IOBase, np.dtype, gym.Space, gym.envs.registration.EnvSpec)
"""An env may make these at any time, and no step depends on which it has."""
_HARMLESS = (logging.Logger, property, classmethod, types.MemberDescriptorType)
"""These are not looked into, and hold no state of an env's."""
_VALUES = {*encoding.SCALARS, bytes, memoryview}
_ABSENT = object()


class _Checksum(NamedTuple):
    crc: int


class ObjectState:
    """The state of an object and its wrappers, which are its `roots`."""

    def __init__(self, roots: Sequence[object], device: object = None) -> None:
        self._device = device
        self._packages = {members.package_of(root) for root in roots} - {"surefoot"}
        self._roots = {id(root) for root in roots}
        self._known: dict[str, Any] = dict(encoding.STANDARD)
        """Every object that they held when they were built, by its path."""
        self._paths = {id(x): path for path, x in self._known.items()}
        self._built: dict[str, Members] = {}
        self._closed = True
        """Whether all that they lead to can be looked into."""
        self._iterators: list[str] = []
        self._held: Json = None
        self._note(roots)

    def save(self) -> np.ndarray:
        """JSON text, as bytes. What cannot be saved is named in it, and is no error yet."""
        return np.frombuffer(json.dumps(self._changes()).encode(), np.uint8).copy()

    def hold(self, saved: np.ndarray | None) -> None:
        """Take what `restore` goes back to. With None, that does nothing."""
        self._held = None if saved is None else json.loads(saved.tobytes())

    @property
    def holds(self) -> bool:
        return self._held is not None

    @property
    def whole(self) -> bool:
        """Whether what is held is all that later steps depend on."""
        return self.holds and self._closed and not self._held["unsaved"]

    def restore(self) -> None:
        """Go back to what is held. What could not be saved stays as it is."""
        if not self.holds or json.dumps(self._changes()) == json.dumps(self._held):
            return
        decode = Decoder(self._known, self._packages, self._held["new"], self._device).decode
        changed = self._held["changed"]
        try:
            for path in self._built | changed:
                built, now = self._built[path], self._read(x := self._known[path])
                wanted = built
                if path in changed:
                    # An attribute that the saved env never had is left as it was built.
                    kept = {} if isinstance(x, dict) else built
                    wanted = kept | _saved_members(changed[path], built, now, decode)
                if not _same_members(wanted, now):
                    self._write(path, wanted, now)
        except KeyError as error:
            raise CheckpointError(
                f"This state was saved by an env that had {error}, and this one has no such thing. "
                f"Build the env as it was. {START_ANEW}"
            ) from error

    def require_restored(self, replayed: bool) -> None:
        """Refuse if something that could not be saved has not come back in another way.

        A simulator's own objects come back when a reset makes them again. An iterator or a function
        is known to have done so only if the episode was `replayed` to the same end.
        """
        if not self.holds:
            return
        replaced = {name for name, *_ in self._held["unsaved"]}
        lost = [f"the place of the iterator {x}" for x in self._iterators if x not in replaced]
        again = {name for name, *_ in self._changes()["unsaved"]}
        for name, kind, is_iterator, is_needed in self._held["unsaved"]:
            if (is_needed and name not in again) or (is_iterator and not replayed):
                lost.append(f"the {kind} in {name}")
        if lost:
            raise CheckpointError(
                f"This env cannot go on where it stopped, as a state cannot hold {lost[0]}. "
                "Keep what lasts between episodes in numbers, arrays and classes of your own. If "
                "call or set_attr put it there, do that again on the env that you load into. "
                + START_ANEW
            )

    def _note(self, roots: Sequence[object]) -> None:
        variables: dict[tuple[int, str], Variable] = {}
        pending = collections.deque((type(root).__name__.lower(), root) for root in roots)
        while pending:
            path, x = pending.popleft()
            if id(x) in self._paths:
                continue
            if type(x) is tuple:
                pending += _children(path, x, dict(enumerate(x)) if _holds_objects(x) else {})
                continue
            own = self._members(x)
            is_open = own is not None and (id(x) not in self._roots or self._is_python(x))
            if isinstance(x, (Variable, *members.CODE)):
                path = _name_of(x)  # which stays when the code around it is edited
            while path in self._known:
                path += "'"
            self._known[path], self._paths[id(x)] = x, path
            if own is not None:
                self._built[path] = _frozen(own)
                pending += _children(path, x, own)
            elif _is_iterator(x):
                self._iterators.append(path)
            if type(x) not in (list, dict):  # of which there may be very many
                self._closed &= _hides_nothing(x, is_open)
                found = members.references(x, variables)
                pending += ((path + step, y) for step, y in found if not _is_value(y))

    def _members(self, x: object) -> Members | None:
        try:
            own = members.read(x, self._packages)
        except Exception:  # such as a tensor that has no values yet
            return None
        return dict(vars(x)) if own is None and id(x) in self._roots else own

    def _is_python(self, root: object) -> bool:
        """If not, its attributes are only a part of its state."""
        return members.is_open(type(root), self._packages)

    def _read(self, x: object) -> Members:
        return self._members(x) or {}

    def _write(self, path: str, wanted: Members, now: Members) -> None:
        if any(isinstance(value, _Checksum) for value in wanted.values()):
            raise CheckpointError(
                f"{path} has changed since this state was saved, and is too large to have been "
                "kept. Load the state into a new env."
            )
        members.write(self._known[path], wanted, now)

    def _changes(self) -> Json:
        encoder, unsaved = Encoder(self._paths, self._packages), []
        changed: dict[str, Json] = {}
        for path, built in self._built.items():
            x = self._known[path]
            if _same_members(built, now := self._read(x)):
                continue
            changed[path] = rows = []
            for key, value in now.items():
                old, row = built.get(key, _ABSENT), []
                try:
                    row.append(encoder.attempt(key))
                    row += ["built"] if _same(old, value) else ["new", encoder.attempt(value)]
                except UnsavableError as error:
                    row += ["unsaved"] if row else []
                    if not isinstance(value, _INCIDENTAL):
                        was = self._built.get(self._paths.get(id(old), ""), old)
                        unsaved.append(_describe(_step(path, x, key, 0), was, error.args[0], x))
                rows += [row] if row else []
        return {"changed": changed, "new": encoder.new, "unsaved": unsaved}


def _saved_members(rows: Json, built: Members, now: Members, decode: Callable[..., Any]) -> Members:
    found = {}
    for key, how, *value in rows:
        key = decode(key)
        if how == "new":
            found[key] = decode(*value)
        elif key in (source := built if how == "built" else now):
            found[key] = source[key]
    return found


def _describe(name: str, old: object, culprit: object, owner: object) -> list[str | bool]:
    """Where an object that cannot be saved is, its class, whether it is an iterator, and whether
    later steps need it. One that took the place of nothing is taken for a window, a cache or a
    passing part of an episode."""
    is_code = isinstance(culprit, (types.FunctionType, functools.partial))
    redefined = isinstance(owner, Variable) and isinstance(culprit, members.CODE)
    was = old.get(members.CONTENT, tuple(old)) if type(old) is dict else old
    replaces = not any(_same(was, nothing) for nothing in (None, _ABSENT, ()))
    is_iterator = _is_iterator(culprit)
    needed = (is_code or is_iterator or replaces) and not redefined
    return [name, type(culprit).__name__, is_iterator, needed]


def _hides_nothing(x: object, looked_into: bool) -> bool:
    """Whether it cannot be the way to a simulator whose state is out of reach."""
    trusted = members.is_users(x) or members.package_of(x) in _STATELESS
    if looked_into or isinstance(x, members.CODE):
        return trusted or members.package_of(x) == "surefoot"
    if callable(x):
        is_code = inspect.isroutine(x) or isinstance(x, (functools.partial, np.ufunc))
        is_library = members.package_of(x) in _STATELESS
        return (is_code and is_library) or (inspect.isfunction(x) and trusted)
    is_constant = type(x).__hash__ not in (None, object.__hash__)
    is_data_set = isinstance(x, np.ndarray)
    return is_constant or is_data_set or isinstance(x, (*_INCIDENTAL, *_HARMLESS))


def _children(path: str, x: object, own: Members) -> Iterator[tuple[str, object]]:
    if not isinstance(x, set):  # whose order differs between processes
        for index, (key, value) in enumerate(own.items()):
            if not _is_value(value):
                yield _step(path, x, key, index), value


def _step(path: str, x: object, key: object, index: int) -> str:
    """The path of a member."""
    if isinstance(x, (dict, tuple)):
        return f"{path}[{key!r}]" if type(key) in encoding.SCALARS else f"{path}[{index}]"
    return path if key == members.CONTENT else f"{path}.{key}"


def _name_of(code: Any) -> str:
    if isinstance(code, Variable):
        return f"global {code.name}"
    return getattr(code, "__qualname__", code.__name__)


def _is_value(x: object) -> bool:
    return type(x) in _VALUES or issubclass(type(x), np.generic)


def _holds_objects(items: tuple[object, ...]) -> bool:
    return not _VALUES.issuperset(map(type, items))


def _is_iterator(x: object) -> bool:
    return hasattr(type(x), "__next__") and not hasattr(type(x), "write")


def _frozen(own: Members) -> Members:
    """Members that stay as they are when their object changes."""
    if type(content := own.get(members.CONTENT)) is not memoryview:
        return own
    small = content.nbytes <= _LARGEST_COPY
    return {members.CONTENT: bytes(content) if small else _Checksum(zlib.crc32(content))}


def _same_members(old: Members, now: Members) -> bool:
    return _same(tuple(old), tuple(now)) and _same(tuple(old.values()), tuple(now.values()))


def _same(old: Any, now: Any) -> bool:
    if old is now:
        return True
    if type(now) is memoryview:
        return old.crc == zlib.crc32(now) if type(old) is _Checksum else old == bytes(now)
    if type(old) is not type(now):
        return False
    if type(old) is tuple:
        return len(old) == len(now) and all(map(_same, old, now))
    return _is_value(old) and bool(old == now)
