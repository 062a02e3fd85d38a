"""Records a compiled function as a CUDA graph, so that a call is one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefoot.compiling.toolchain import Kernel


class Replay:
    """`run(*inputs)`, which reaches its other tensors at fixed addresses. Making one runs it."""

    def __init__(self, run: Kernel, inputs: list[Tensor]) -> None:
        self._inputs, self._graph = inputs, torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # JAX's threads may use the GPU meanwhile, which the default mode forbids.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = run(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        # Always copied: a replay moves no version counter, so none can tell what has changed.
        if tensors:
            torch._foreach_copy_(self._inputs, list(tensors))
        self._graph.replay()
        return [output.clone() for output in self._outputs]
