"""Turns a function of tensors, with its gradients and in-place updates, into one compiled graph.

The function is traced to ATen operations with `make_fx`, backward pass included, and handed to
Inductor. Unlike `torch.compile`, that has no guards to evaluate on each call, which for small
networks cost as much as the arithmetic.
"""

import contextlib
import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot.compiling.cpu import matmul
from surefoot.core import tree
from surefoot.core.errors import hushed
from surefoot.core.tree import Tree
from surefoot.nn import streams


def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for this device here, if that is so."""
    if device.type not in ("cpu", "cuda"):
        return f"compiling is not supported on {device.type}"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(
        sys.platform, "g++"
    )
    if shutil.which(compiler) is None:
        return f"there is no C++ compiler (install {compiler}, or name one in CXX)"
    return None


class Graph:
    """`fn(*args)` for arguments of one shape. `state` is every tensor that it reads or updates."""

    def __init__(
        self, fn: Callable[..., Tree], args: Tree, state: Sequence[Tensor], device: torch.device
    ) -> None:
        from torch._inductor import compile as compile_graph
        from torch.fx.experimental.proxy_tensor import make_fx

        leaves = tree.leaves(args)
        inputs = [
            x.detach().clone(memory_format=torch.contiguous_format)
            for x in leaves
            if isinstance(x, Tensor)
        ]

        def with_tensors(tensors: Sequence[Tensor]) -> Tree:
            given = iter(tensors)
            return tree.map(lambda x: next(given) if isinstance(x, Tensor) else x, args)

        def flat(*tensors: Tensor) -> list[Tensor]:
            # `fn` reaches the state through its closure. The tracer knows those very tensors.
            result = fn(*with_tensors(tensors[len(state) :]))
            self._result = tree.map(lambda _: 0, result)
            return [x.detach().clone() for x in tree.leaves(result)]

        undo = _Undo(state)
        with contextlib.ExitStack() as stack:
            stack.callback(undo.restore)
            stack.enter_context(streams.Stream(0, device))
            stack.enter_context(hushed("torch.utils.cpp_extension"))
            with undo:
                fn(*with_tensors(inputs))
            traced = make_fx(flat, matmul.replacements() if device.type == "cpu" else {})(
                *state, *inputs
            )
            for node in traced.graph.nodes:
                node.meta.clear()  # Inductor works out its own
            self._state = _drop_unused(traced, state)
            with torch.no_grad():
                examples: Any = [x.detach() for x in (*self._state, *inputs)]
                self._run: Any = compile_graph(traced, examples, options=_options(device))
                if device.type == "cuda":
                    self._run = _Replay(self._run, self._state, inputs)

    def __call__(self, tensors: Sequence[Tensor]) -> Tree:
        outputs = self._run(*self._state, *[x.contiguous() for x in tensors])
        return tree.unflatten(self._result, outputs)


class _Replay:
    """Records a compiled function as a CUDA graph, so that a call is one launch."""

    def __init__(self, run: Callable[..., Any], state: list[Tensor], inputs: list[Tensor]) -> None:
        self._inputs, self._graph = inputs, torch.cuda.CUDAGraph()
        self._sources: list[tuple[Tensor | None, int]] = [(None, 0)] * len(inputs)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):  # tunes the kernels and sets up cuBLAS
                run(*state, *inputs)
        # JAX's threads may use the GPU meanwhile, which the default mode forbids.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = run(*state, *inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        for index, given in enumerate(tensors[len(tensors) - len(self._inputs) :]):
            source, version = self._sources[index]
            if given is not source or given._version != version:
                self._inputs[index].copy_(given)
                self._sources[index] = given, given._version
        self._graph.replay()
        return [output.clone() for output in self._outputs]


def _drop_unused(traced: Any, state: Sequence[Tensor]) -> list[Tensor]:
    """Remove the state that a graph never touches from its inputs, and return the rest."""
    used = []
    for node, tensor in zip(traced.graph.find_nodes(op="placeholder"), state, strict=False):
        if node.users:
            used.append(tensor)
        else:
            traced.graph.erase_node(node)
    traced.graph.set_codegen(torch.fx.graph.CodeGen())
    traced.recompile()
    return used


@functools.cache
def _options(device: torch.device) -> dict[str, Any]:
    if device.type != "cpu":
        return {}
    return {"cpp_wrapper": True, "size_asserts": False, "cpp.use_decompose_tanh": True}


class _Undo(TorchDispatchMode):
    """Tracing and warming up run the function. This notes what it writes to, to put it back.

    Copying all the state beforehand would double a replay buffer.
    """

    def __init__(self, state: Sequence[Tensor]) -> None:
        super().__init__()
        self._unwritten = {x.untyped_storage().data_ptr(): x for x in state}
        self._saved: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        for argument in op._schema.arguments:
            # Batch normalisation updates its statistics without declaring it.
            if argument.is_write or argument.name in ("running_mean", "running_var"):
                for tensor in tree.leaves(given.get(argument.name)):
                    owner = self._unwritten.pop(tensor.untyped_storage().data_ptr(), None)
                    if owner is not None:
                        self._saved.append((owner, owner.detach().clone()))
        return op(*args, **(kwargs or {}))

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in self._saved:
            tensor.copy_(value)
