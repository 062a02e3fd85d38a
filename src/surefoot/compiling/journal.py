"""Records what a call writes to tensors, so that it can be undone."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from surefoot.core.tree import Tree
from surefoot.nn import across_ranks
from surefoot.nn.streams import Stream

_LARGE = 2**16
"""Of a tensor with more numbers than this, only the rows that are written are copied."""

memory_of = torch._C._storage_address  # type: ignore[attr-defined]
"""A number that is equal for tensors that share their memory."""


def tensors_among(values: Tree) -> list[Tensor]:
    """The tensors in an operation's arguments or results."""
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


@dataclass(eq=False)
class Region:
    """Part of a tensor, with what it held."""

    tensor: Tensor
    index: tuple[Tensor | slice, ...] | EllipsisType = ...

    def __post_init__(self) -> None:
        self.before = self.read()

    def read(self) -> Tensor:
        return self.tensor.detach()[self.index].clone()

    def restore(self) -> None:
        self.tensor.data[self.index] = self.before  # `data`: a graph that saved it stays usable


class Journal(TorchDispatchMode):
    """Within `with journal:`, each part of an older tensor is saved before it is written."""

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        super().__init__()
        self.regions = list(regions)
        self._new_memory: set[int] = set()
        self._saved_whole: set[tuple[object, ...]] = set()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:  # from torch.tensor(...)
            self._new_memory.add(memory_of(args[0]))
        old_memory = set(map(memory_of, tensors_among((args, kwargs)))) - self._new_memory
        if old_memory:
            names = (argument.name for argument in op._schema.arguments)
            self._save_targets(op, dict(zip(names, args, strict=False)) | kwargs)
        result = op(*args, **kwargs)
        self._new_memory |= set(map(memory_of, tensors_among(result))) - old_memory
        return result

    def save_small(self, tensors: Iterable[Tensor]) -> None:
        """Save the small ones among some tensors, since compiled code writes to them unseen."""
        for tensor in tensors:
            if tensor.numel() <= _LARGE:
                self._save_whole(tensor)

    def undo(self) -> None:
        for region in reversed(self.regions):
            region.restore()

    def _save_targets(self, op: OpOverload, given: dict[str, Tree]) -> None:
        for argument in op._schema.arguments:
            # Batch normalisation updates its statistics without declaring it.
            if not (argument.is_write or argument.name in ("running_mean", "running_var")):
                continue
            for tensor in tensors_among(given.get(argument.name)):
                if memory_of(tensor) in self._new_memory:
                    continue
                if argument.name == "self" and tensor.numel() > _LARGE and (rows := _rows(given)):
                    self.regions.append(Region(tensor.detach(), rows))
                else:
                    self._save_whole(tensor)

    def _save_whole(self, tensor: Tensor) -> None:
        layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if layout not in self._saved_whole:
            self._saved_whole.add(layout)
            self.regions.append(Region(tensor.detach()))


@contextlib.contextmanager
def rehearsal(device: torch.device, regions: Iterable[Region] = ()) -> Iterator[Journal]:
    """A run that does not count: it uses up no random numbers and waits for no other rank.

    Afterwards `regions` are put back, with all that the journal has gained.
    """
    journal = Journal(regions)
    try:
        with Stream.ahead(device), across_ranks.alone():
            yield journal
    finally:
        journal.undo()


def _rows(given: dict[str, Tree]) -> tuple[Tensor | slice, ...]:
    """An index that covers what an operation such as `index_put_` or `scatter_` writes."""
    if "indices" in given:
        return tuple(slice(None) if x is None else x.clone() for x in given["indices"])
    if "dim" in given and isinstance(given.get("index"), Tensor):
        return (*[slice(None)] * (given["dim"] % given["self"].ndim), given["index"].unique())
    return ()
