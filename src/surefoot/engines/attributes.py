"""The attributes of a user's env, task or simulator: what changes them, and saving them."""

import collections
import contextlib
import copy
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from surefoot.core import snapshot
from surefoot.core.errors import CheckpointError, ConfigError, suggest
from surefoot.core.tree import Tree

START_ANEW = "To go on from its policy, start a new run with --init (in Python, init=)."


def attribute(owner: object, name: str) -> object:
    """An attribute that must exist."""
    if not hasattr(owner, name):
        hint = suggest(name, dir(owner), "Check its spelling.")
        raise ConfigError(f"{type(owner).__name__} has no attribute {name!r}. {hint}")
    return getattr(owner, name)


def handed_out(value: object) -> object:
    """A copy of what `call` found, so that writing to it changes nothing in the env."""
    return copy.deepcopy(value) if snapshot.is_plain(value) else copy.copy(value)


class Attributes:
    """Those of an object and of its wrappers, which are its `layers`, innermost first."""

    def __init__(self, layers: Sequence[object], device: object = None) -> None:
        self.layers, self._device = tuple(layers), device
        self._built = [snapshot.Watch(layer, self.layers) for layer in layers]
        self.called: list[dict[str, Tree]] = [{} for _ in layers]
        """Snapshots of what methods that `call` ran have changed, as they left it."""

    def call(self, found: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """What a method returns. Any other attribute is given as it is."""
        if not callable(found):
            return found
        watches = [snapshot.Watch(layer, self.layers) for layer in self.layers]
        try:
            return found(*args, **kwargs)
        finally:
            for called, watch in zip(self.called, watches, strict=True):
                called |= snapshot.snapshot(watch.changed(), self.layers)
                called.pop("_np_random", None)  # each slot has its own

    def forget(self, name: str) -> None:
        for called in self.called:
            called.pop(name, None)

    def save(self, only_calls: bool = False) -> dict[str, Tree]:
        """What has not changed since they were built, such as a data set, is left out."""
        watches = [] if only_calls else self._built
        changed = [snapshot.snapshot(watch.changed(), self.layers) for watch in watches]
        return {"changed": self.called[0], "wrappers": self.called[1:], "attributes": changed}

    def load_calls(self, state: Mapping[str, Tree]) -> None:
        calls = [state["changed"], *state.get("wrappers", ())]
        for watch, own, saved in zip(self._built, self.called, calls, strict=False):
            for name, value in saved.items():
                is_unsaved = (
                    isinstance(value, dict) and value.get(snapshot.KIND) in snapshot.UNSAVED
                )
                # What took the place of None is taken for a window or a cache.
                if is_unsaved and name not in own and watch.values.get(name) is not None:
                    raise CheckpointError(
                        f"A call set {name} to something that a checkpoint cannot hold. Make that "
                        "call again on the env that you load into."
                    )
                self._put(watch, name, value)
        self.called = [dict(saved) for saved in calls] + self.called[len(calls) :]

    def load(self, changed: Sequence[Mapping[str, Tree]] | None) -> None:
        """Go back to the `attributes` of a saved state. The first releases saved none."""
        for watch, saved in zip(self._built, changed or (), strict=False):
            snapshot.unshadow(watch.owner, {**watch.before, **saved})
            since = {name: watch.before[name] for name in watch.changed().keys() & watch.before}
            for name, value in (since | dict(saved)).items():
                self._put(watch, name, value)

    def hold(self, kind: str) -> bool:
        """Whether they hold such a thing as an open file, or another library's object."""
        outlines = [snapshot.Watch(layer, self.layers).before for layer in self.layers]
        return kind in snapshot.kinds(outlines)

    def keep_an_iterator(self) -> bool:
        """Whether one that they were built with is still there, whose place no state holds."""
        return any(
            isinstance(value, Iterator) and not isinstance(value, io.IOBase)
            for watch in self._built
            for name, value in snapshot.fields(watch.owner).items()
            if value is watch.values.get(name)
        )

    def _put(self, built: snapshot.Watch, name: str, saved: Tree) -> None:
        """What an attribute was built with is changed in place, since others may share it."""
        current: Any = snapshot.fields(built.owner).get(name)
        now = snapshot.snapshot(current, self.layers)
        if snapshot.fingerprint(now) == snapshot.fingerprint(saved):
            return
        is_own = current is built.values.get(name)
        if not is_own and isinstance(now, dict) and now.get(snapshot.KIND) == "object":
            current = copy.copy(current)  # it may be an entry of some table
        value = snapshot.restore(current, saved, self._device)
        if is_own and value is not current and type(value) is type(current) is dict:
            current.clear()
            current.update(value)
        elif is_own and (type(value) is type(current) is list or _same_layout(value, current)):
            current[:] = value
        else:
            snapshot.set_field(built.owner, name, value)


def _same_layout(a: Any, b: Any) -> bool:
    is_array = type(a) is type(b) and bool(getattr(a, "ndim", 0))
    return is_array and (a.shape, a.dtype) == (b.shape, b.dtype)


@contextlib.contextmanager
def unshared(duplicate: object) -> Iterator[None]:
    """Within this, what a shallow copy's methods change in place leaves the original alone."""
    own = vars(duplicate)
    containers = {
        name.lstrip("."): x
        for name, x in snapshot.fields(duplicate).items()
        if isinstance(x, (dict, list, set, collections.deque, np.ndarray)) and snapshot.is_plain(x)
    }
    inherited = containers.keys() - own.keys()
    own.update(copy.deepcopy(containers))
    watch = snapshot.Watch(duplicate)
    try:
        yield
    finally:
        for name in containers.keys() - watch.changed().keys():
            own[name] = containers[name]
            if name in inherited:
                del own[name]
