"""Finds where a tensor's values leak out into Python, since a graph would keep the first."""

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from surefoot.core import tree
from surefoot.core.tree import Tree

_READERS = {"tolist", "numpy", "__array__", "__dlpack__", "__float__", "__int__", "__index__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INSIDE = (Path(torch.__file__).parent, Path(__file__).parent)


class Leak(Exception):
    """The text follows "it"."""


class ValueRead(Exception):
    """An operation has given Python a tensor's value, as `.item()` or an `if` does."""


class NoLeaks(TorchFunctionMode):
    """Stops the reads that go around the tracer, which refuses the others."""

    def __torch_function__(
        self,
        function: Callable[..., Tree],
        types: object,
        args: tuple[Tree, ...] = (),
        kwargs: Mapping[str, Tree] | None = None,
    ) -> Tree:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        lists = [x for x in args if isinstance(x, list | tuple)] if name in _CONSTRUCTORS else []
        if name in _READERS or any(map(torch.is_tensor, tree.leaves(lists))):
            raise Leak(f"reads a tensor's values in Python{place(traceback.extract_stack())}")
        return result


def require_fixed_shape(op: OpOverload, args: Tree, kwargs: Tree) -> None:
    """A shape such as that of `x[mask]` is a tensor's values too."""
    if torch.Tag.dynamic_output_shape not in op.tags:
        return
    if op is torch.ops.aten.index.Tensor:
        varies = any(x.dtype in (torch.bool, torch.uint8) for x in tree.leaves(args[1]))
    else:
        varies = "output_size" not in kwargs
    if varies:
        raise Leak("makes a tensor whose shape depends on values, as x[mask] or unique does")


def place(stack: traceback.StackSummary) -> str:
    """The last line of a stack that is neither PyTorch's nor the compiler's."""
    own = [x for x in stack if not any(map(Path(x.filename).is_relative_to, _INSIDE))]
    return f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
