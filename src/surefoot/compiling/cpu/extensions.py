"""Calls the extension module that Inductor makes of a CPU graph, with none of Inductor around it.

That spares each call some layers of Python, and lets a later process load the module by itself.
"""

import importlib.util
import inspect
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from surefoot.compiling.cpu import libraries
from surefoot.compiling.signatures import key_of
from surefoot.core import tree

Kernel = Callable[..., Sequence[Tensor]]

_ENTRY = "inductor_entry_cpp"
_FIXED = ("aten", "surefoot")


def source_of(traced: fx.GraphModule, examples: Sequence[Tensor], options: object) -> str | None:
    """All that decides a graph's code. None if it has an operation whose meaning could change
    while its name does not, as a user's own could."""
    called = {node.target for node in traced.graph.nodes if node.op.startswith("call")}
    if any(getattr(op, "namespace", None) not in _FIXED for op in called - {operator.getitem}):
        return None
    modes = (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
    )
    return repr((key_of(traced, examples), options, modes))


def load(source: str) -> Kernel | None:
    return libraries.load(source, lambda path: _kernel(_entry_of(path)))


def keep(source: str, entry: Any) -> None:
    libraries.keep(source, entry.__self__.__file__)


class Finder:
    """Stands in for Inductor's inner compiler, to see what it makes."""

    def __init__(self, traced: fx.GraphModule) -> None:
        self._outputs = _outputs_of(traced)
        self._made: Any = None

    def __call__(self, graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor.compile_fx import compile_fx_inner

        writes_all = _outputs_of(graph) == self._outputs  # else some writes are left to the wrapper
        made = compile_fx_inner(graph, *args, **kwargs)
        self._made = made if writes_all else None
        return made

    def bare(self, wrapped: Kernel, examples: Sequence[Tensor], source: str) -> Kernel:
        """The module's own function, which is then kept, or else `wrapped`."""
        entry = self.entry(wrapped, examples)
        if getattr(entry, "__name__", None) != _ENTRY:
            return wrapped
        keep(source, entry)
        return _kernel(entry)

    def entry(self, wrapped: Kernel, examples: Sequence[Tensor]) -> Any:
        """What `wrapped` calls, if it does no more than that."""
        if self._made is None or self._made.constants:
            return None
        entry = inspect.getclosurevars(self._made.current_callable).nonlocals.get("f")
        return entry if entry and self._passes_on(wrapped, examples) else None

    def _passes_on(self, wrapped: Kernel, examples: Sequence[Tensor]) -> bool:
        """Whether arguments reach the module as they are, and its results come back as they are."""
        arguments, results = list[Tensor](), [torch.empty(0) for _ in range(self._outputs)]

        def stand_in(given: list[Tensor]) -> list[Tensor]:
            arguments.extend(given)
            return [*results]

        real, self._made.current_callable = self._made.current_callable, stand_in
        try:
            returned = wrapped(*examples)
        except Exception:  # it does something with them
            return False
        finally:
            self._made.current_callable = real
        return [*map(id, [*arguments, *returned])] == [*map(id, [*examples, *results])]


def _outputs_of(graph: fx.GraphModule) -> int:
    return len(tree.leaves(graph.graph.output_node().args))


def _entry_of(path: Path) -> Any:
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)  # read as it loads
    spec = importlib.util.spec_from_file_location(f"surefoot_{path.stem}.{_ENTRY}", path)
    assert spec is not None
    return getattr(importlib.util.module_from_spec(spec), _ENTRY)


def _kernel(entry: Any) -> Kernel:
    to_handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    from_handles = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs

    def kernel(*tensors: Tensor) -> Sequence[Tensor]:
        with torch.no_grad():
            return from_handles(entry(to_handles(tensors)))  # type: ignore[arg-type]

    return kernel
