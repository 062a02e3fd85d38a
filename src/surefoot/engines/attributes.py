"""What `call` and `set_attr` do to a user's object, and the plain data that a saved state keeps."""

import collections
import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.objects import CONTAINERS, Snapshot, stored
from surefoot.core.tree import Tree

if TYPE_CHECKING:
    import torch

_KIND = "$kind"


def attribute(owner: object, name: str) -> object:
    """An attribute that must exist."""
    if not hasattr(owner, name):
        hint = suggest(name, dir(owner), "Check its spelling.")
        raise ConfigError(f"{type(owner).__name__} has no attribute {name!r}. {hint}")
    return getattr(owner, name)


def handed_out(value: object) -> object:
    """A copy of what `call` found, so that writing to it changes nothing in the env."""
    return unpack(pack(value)) if is_plain(value) else copy.copy(value)


class Changes:
    """The attributes that methods such as `set_level`, run by `call`, have changed on `owner`.

    Only those of plain data are kept, so that another env can be given them by `set_attr`.
    """

    def __init__(self, owner: object, saved_elsewhere: Collection[str] = ()) -> None:
        self.owner, self._ignored = owner, saved_elsewhere
        self.packed: dict[str, Tree] = {}
        """Each attribute as the method left it, in the form that a saved state holds."""

    @contextlib.contextmanager
    def watch(self, opaque: Collection[object] = ()) -> Iterator[None]:
        """Note what the code within this changes. It does not look inside `opaque` objects."""
        snapshot = Snapshot(self.owner, opaque)
        try:
            yield
        finally:
            for name, value in snapshot.changed().items():
                if name in self._ignored:
                    continue
                self.forget(name)
                with contextlib.suppress(NotPlainError):
                    self.packed[name] = pack(value)

    def forget(self, name: str) -> None:
        self.packed.pop(name, None)

    def restore(self, packed: Mapping[str, Tree], device: "torch.device | None" = None) -> None:
        self.packed = dict(packed)
        vars(self.owner).update({name: unpack(x, device) for name, x in packed.items()})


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
        name: x for name, x in shared.items() if isinstance(x, CONTAINERS) and is_plain(x)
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


class NotPlainError(TypeError):
    """A value is an object, which could not be loaded without running its code."""


def pack(value: object) -> Tree:
    """A copy made of arrays, JSON values, dicts, lists and tuples."""
    try:
        return _pack(value)
    except RecursionError:
        raise NotPlainError("a container that holds itself is not plain data") from None


def _pack(value: object) -> Tree:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        array = np.array(value, order="C")
        return array if isinstance(value, np.ndarray) else {_KIND: "scalar", "value": array}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if type(value) is collections.OrderedDict:
        return {_KIND: "ordered", "value": _pack(dict(value))}
    if type(value) is dict:
        keys = [key.item() if isinstance(key, np.generic) else key for key in value]
        _pack(keys)
        return dict(zip(keys, map(_pack, value.values()), strict=True))
    if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
        return type(value)(map(_pack, value))
    if isinstance(value, set):
        return {_KIND: "set", "value": _pack(list(value))}
    if isinstance(value, collections.deque):
        return {_KIND: "deque", "value": _pack(list(value)), "maxlen": value.maxlen}
    # Workers of `parallel` import no PyTorch of their own.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from surefoot.bridge.host import to_host

        dtype, place = str(value.dtype).removeprefix("torch."), str(value.device)
        return {_KIND: "tensor", "value": _pack(to_host(value)), "dtype": dtype, "device": place}
    raise NotPlainError(f"a {type(value).__name__} is not plain data")


def is_plain(value: object) -> bool:
    try:
        pack(value)
    except NotPlainError:
        return False
    return True


def unpack(packed: Tree, device: "torch.device | None" = None) -> object:
    """The inverse of `pack`. A tensor that was not on the CPU goes to `device`, if one is given."""
    match packed:
        case {"$kind": "scalar", "value": array}:
            return array[()]
        case {"$kind": "ordered", "value": items}:
            return collections.OrderedDict({key: unpack(x, device) for key, x in items.items()})
        case {"$kind": "set", "value": items}:
            return {unpack(item, device) for item in items}
        case {"$kind": "deque", "value": items, "maxlen": maxlen}:
            return collections.deque([unpack(item, device) for item in items], maxlen)
        case {"$kind": "tensor", "value": array, "dtype": dtype, "device": place}:
            import torch

            place = place if place == "cpu" else device or place
            return torch.tensor(array).to(getattr(torch, dtype)).to(place)
        case dict():
            return {key: unpack(item, device) for key, item in packed.items()}
        case list() | tuple():
            return type(packed)(unpack(item, device) for item in packed)
        case np.ndarray():
            return packed.copy()
    return packed
