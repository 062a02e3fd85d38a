"""Has Inductor generate a graph's code. All that depends on Inductor's insides is here.

On a CPU, Inductor makes a Python extension module of a graph. To call that module directly spares
each call some layers of Python, and lets a later process load it without compiling. Where the
module cannot be reached, as may be under another version of PyTorch, plain `compile_fx` serves.
"""

import contextlib
import ctypes
import importlib.util
import inspect
import os
import platform
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor, fx

from surefoot.compiling.tracing import is_random
from surefoot.core import machine, tree
from surefoot.core.errors import hushed

Kernel = Callable[..., Sequence[Tensor]]

_ENTRY = "inductor_entry_cpp"
_ASSUME_AVX = (
    {"cpp.vec_isa_ok": True} if (sys.platform, platform.machine()) == ("linux", "x86_64") else {}
)
"""Spares the seconds in which Inductor tries whether the compiler knows AVX, as all there do."""


def options_for(module: fx.GraphModule, device: torch.device) -> dict[str, object]:
    options: dict[str, object] = {}
    if device.type == "cpu":
        options |= {"cpp_wrapper": True, "size_asserts": False, "cpp.use_decompose_tanh": True}
        options |= _ASSUME_AVX
    if any(map(is_random, module.graph.nodes)):  # the draws must be eager code's, in its order
        options |= {"fallback_random": True, "reorder_for_locality": False}
    return options


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Tensor], options: dict[str, object]
) -> tuple[Kernel, Path | None]:
    """The graph's kernel, and its extension module's file if `open_extension` can use that."""
    kernel, entry = _compile(module, examples, options)
    if getattr(entry, "__name__", None) == _ENTRY:
        with contextlib.suppress(AttributeError):
            return _kernel_of(entry), Path(entry.__self__.__file__)
    return kernel, None


def start_compiling(
    module: fx.GraphModule, examples: Sequence[Tensor], options: dict[str, object], pool: Executor
) -> Callable[[], Path] | None:
    """Generate a CPU graph's code, and leave the C++ compiler at work on it in `pool`.

    Returns a function that waits for the extension module's file, if that will be of use. Inductor
    itself stays on this thread, since it patches PyTorch for all threads.
    """
    from torch._inductor.codecache import CppWrapperCodeCache

    def start(*args: Any, **kwargs: Any) -> _Unfinished:
        load: Any = CppWrapperCodeCache.load_pybinding_async
        return _Unfinished(load(*args, submit_fn=pool.submit, **kwargs))

    options = options | {
        "cpp_cache_precompile_headers": False,  # which Inductor would wait for
        "fx_graph_cache": False,  # which would hand a later build this one's unfinished module
    }
    with mock.patch.object(CppWrapperCodeCache, "load_pybinding", start):
        _, entry = _compile(module, examples, options)
    if not isinstance(entry, _Unfinished):
        return None
    return lambda: Path(entry.finished().__self__.__file__)


def open_extension(path: Path) -> Kernel:
    """The kernel in an extension module that Inductor made, maybe in another process."""
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)  # read as it loads
    spec = importlib.util.spec_from_file_location(f"surefoot_{path.stem}.{_ENTRY}", path)
    assert spec is not None
    return _kernel_of(getattr(importlib.util.module_from_spec(spec), _ENTRY))


def compile_library(source: str) -> Path:
    """Build C++ code of our own with Inductor's compiler and flags, and load it."""
    from torch._inductor import config
    from torch._inductor.codecache import CppCodeCache

    with config.patch(_ASSUME_AVX), hushed("torch.utils.cpp_extension"):
        return Path(cast(ctypes.CDLL, CppCodeCache.load(source))._name)


def compiler_output(error: BaseException | None) -> str | None:
    """What the C++ compiler printed, if it is what failed."""
    return getattr(getattr(error, "inner_exception", error), "output", None)


class _Unfinished:
    """Stands in for the function of an extension module that is still being built."""

    def __init__(self, finished: Callable[[], Any]) -> None:
        self.finished = finished

    def __call__(self, *args: Any) -> Any:
        return self.finished()(*args)


def _compile(
    module: fx.GraphModule, examples: Sequence[Tensor], options: dict[str, object]
) -> tuple[Kernel, Any]:
    """What `compile_fx` returns, and the extension module's function if that is all it calls."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    outputs, inner_graphs = _count_outputs(module), list[Any]()

    def compile_inner(graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        writes_all = _count_outputs(graph) == outputs  # else some writes are left to the wrapper
        made = compile_fx_inner(graph, *args, **kwargs)
        inner_graphs.extend([made] if writes_all else [])
        return made

    if machine.cores() < machine.visible_cores():
        options = options | {"compile_threads": machine.cores()}
    inputs = [x.detach() for x in examples]
    with torch.no_grad(), hushed("torch.utils.cpp_extension"):
        kernel = cast(Kernel, compile_fx(module, [*inputs], compile_inner, options))
        if options.get("cpp_wrapper"):
            with contextlib.suppress(Exception):
                return kernel, _entry_behind(kernel, inner_graphs[-1], inputs, outputs)
    return kernel, None


def _entry_behind(kernel: Kernel, inner: Any, inputs: Sequence[Tensor], outputs: int) -> Any:
    """The extension module's function, if inputs reach it, and outputs leave it, as they are."""
    if inner.constants:
        return None
    given, results = list[Tensor](), [torch.empty(0) for _ in range(outputs)]

    def stand_in(arguments: list[Tensor]) -> list[Tensor]:
        given.extend(arguments)
        return [*results]

    with mock.patch.object(inner, "current_callable", stand_in):
        returned = kernel(*inputs)
    if [*map(id, [*given, *returned])] != [*map(id, [*inputs, *results])]:
        return None
    return inspect.getclosurevars(inner.current_callable).nonlocals["f"]


def _count_outputs(module: fx.GraphModule) -> int:
    return len(tree.leaves(module.graph.output_node().args))


def _kernel_of(entry: Any) -> Kernel:
    to_handles = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    from_handles = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs

    def kernel(*tensors: Tensor) -> Sequence[Tensor]:
        with torch.no_grad():
            return from_handles(entry(to_handles(tensors)))  # type: ignore[arg-type]

    return kernel
