"""What `call` and `set_attr` do to a user's object, and the record that a saved state keeps."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import gymnasium as gym

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.fingerprints import CONTAINERS, Snapshot, stored
from surefoot.core.tree import Tree
from surefoot.engines import plain

if TYPE_CHECKING:
    import torch


def attribute(owner: object, name: str) -> object:
    """An attribute that must exist."""
    if not hasattr(owner, name):
        raise _missing(owner, name)
    return getattr(owner, name)


def through_wrappers(env: gym.Env, name: str) -> object:
    """An attribute that an env or one of its wrappers must have."""
    if not env.has_wrapper_attr(name):
        raise _missing(env.unwrapped, name)
    return env.get_wrapper_attr(name)


def _missing(owner: object, name: str) -> ConfigError:
    hint = suggest(name, dir(owner), "Check its spelling.")
    return ConfigError(f"{type(owner).__name__} has no attribute {name!r}. {hint}")


def handed_out(value: object) -> object:
    """A copy of what `call` found, so that writing to it changes nothing in the env."""
    return plain.unpack(plain.pack(value)) if plain.is_plain(value) else copy.copy(value)


class Changes:
    """The attributes that methods such as `set_level`, run by `call`, have changed on `owner`."""

    def __init__(self, owner: object, saved_elsewhere: Collection[str] = ()) -> None:
        self.owner, self._ignored = owner, saved_elsewhere
        self.packed: dict[str, Tree] = {}
        """Each attribute as the method left it, in the form that a saved state holds."""
        self.unsavable: set[str] = set()
        """The names of those that are not plain data."""

    @contextlib.contextmanager
    def watch(self, opaque: Collection[object] = ()) -> Iterator[None]:
        """Note what the code within this changes. It does not look inside `opaque` objects."""
        snapshot = Snapshot(self.owner, opaque)
        try:
            yield
        finally:
            for name, value in snapshot.changed().items():
                if name not in self._ignored:
                    self._note(name, value)

    def forget(self, name: str) -> None:
        self.packed.pop(name, None)
        self.unsavable.discard(name)

    def restore(self, packed: Mapping[str, Tree], device: "torch.device | None" = None) -> None:
        self.packed = dict(packed)
        vars(self.owner).update({name: plain.unpack(x, device) for name, x in packed.items()})

    def _note(self, name: str, value: object) -> None:
        self.forget(name)
        try:
            self.packed[name] = plain.pack(value)
        except plain.NotPlainError:
            self.unsavable.add(name)


def changed_by(
    method: Callable[[], object], layers: Sequence[object]
) -> tuple[object, dict[str, object]]:
    """What `method` returns, and the attributes that it changes on an object and its wrappers."""
    snapshots = [Snapshot(layer, layers) for layer in layers]
    return method(), {name: x for each in snapshots for name, x in each.changed().items()}


@contextlib.contextmanager
def unshared(duplicate: object) -> Iterator[None]:
    """Within this, what a shallow copy's methods change in place leaves the original alone."""
    own, shared = vars(duplicate), stored(duplicate)
    containers = {
        name: x for name, x in shared.items() if isinstance(x, CONTAINERS) and plain.is_plain(x)
    }
    inherited = containers.keys() - own.keys()
    own.update(copy.deepcopy(containers))
    snapshot = Snapshot(duplicate)
    try:
        yield
    finally:
        for name in containers.keys() - snapshot.changed().keys():
            own[name] = containers[name]
            if name in inherited:
                del own[name]
