"""Records which older tensors a call uses and writes, so that it can be undone."""

from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.core.tree import Tree

SMALL = 2**16
"""Of a tensor with more numbers than this, only the rows that are written are copied."""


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


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def tensors_among(values: Tree) -> list[Tensor]:
    """Of an operation's arguments or results."""
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


class PlainMode(TorchDispatchMode):
    """A mode that does not import Dynamo in order to hide from it, which would take seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Journal(PlainMode):
    def __init__(self) -> None:
        super().__init__()
        self.older: dict[Tensor, Tensor] = {}
        """Each older tensor that was used, with a view of the memory that it had."""
        self.regions: list[Region] = []
        self.ran_backward = False
        self.generators: list[tuple[torch.Generator, Tensor]] = []
        """Each that was drawn from by name, with its state before."""
        self._new_memory: set[int] = set()
        self._views = WeakIdKeyDictionary()
        self._whole: set[tuple[object, ...]] = set()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        kwargs = kwargs or {}
        given = tree_leaves((args, kwargs))
        tensors = tensors_among(given)
        if op is torch.ops.aten.lift_fresh.default:  # from torch.tensor(...)
            self._new_memory.add(memory_of(args[0]))
        old = [x for x in tensors if memory_of(x) not in self._new_memory]
        for tensor in old:
            if tensor not in self._views and tensor not in self.older:
                self.older[tensor] = tensor.detach()
        self.generators += [(x, x.get_state()) for x in given if isinstance(x, torch.Generator)]
        if old:
            names = (argument.name for argument in op._schema.arguments)
            self._before_writes(op, dict(zip(names, args, strict=False)) | kwargs)
        self.ran_backward |= torch._C._current_graph_task_id() != -1
        result = op(*args, **kwargs)
        old_memory = set(map(memory_of, old))
        for tensor in tensors_among(result):
            if memory_of(tensor) in old_memory:
                self._views[tensor] = None
            else:
                self._new_memory.add(memory_of(tensor))
        return result

    def keep(self, tensor: Tensor) -> None:
        """Save a whole tensor, to be restored with the rest."""
        layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if layout not in self._whole:
            self._whole.add(layout)
            self.regions.append(Region(tensor.detach()))

    def rebound(self) -> list[Tensor]:
        """The tensors whose `data` was assigned to, or whose shape was changed in place."""
        return [x for x, view in self.older.items() if not x.is_set_to(view)]

    def undo(self) -> None:
        for tensor in self.rebound():
            tensor.data = self.older[tensor]
        for region in reversed(self.regions):
            region.restore()
        for generator, state in reversed(self.generators):
            generator.set_state(state)

    def _before_writes(self, op: OpOverload, given: dict[str, Tree]) -> None:
        for argument in op._schema.arguments:
            # Batch normalisation updates its statistics without declaring it.
            hidden = argument.name in ("running_mean", "running_var")
            for tensor in (
                tree_leaves(given.get(argument.name)) if argument.is_write or hidden else ()
            ):
                if tensor is None or memory_of(tensor) in self._new_memory:
                    continue
                if argument.name == "self" and tensor.numel() > SMALL and (rows := _rows(given)):
                    self.regions.append(Region(tensor.detach(), rows))
                else:
                    self.keep(tensor)


def _rows(given: dict[str, Tree]) -> tuple[Tensor | slice, ...]:
    """An index that covers what an operation such as `index_put_` or `scatter_` writes."""
    if "indices" in given:
        return tuple(slice(None) if x is None else x.clone() for x in given["indices"])
    if "dim" in given and isinstance(given.get("index"), Tensor):
        return (*[slice(None)] * (given["dim"] % given["self"].ndim), given["index"].unique())
    return ()
