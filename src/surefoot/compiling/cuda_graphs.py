"""Records a function's kernels as a CUDA graph, so that a call is one launch."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from surefoot.compiling.toolchain import Kernel


class Recording(Protocol):
    """The kernels that a function launched, with the addresses that it gave them.

    Making one runs the function's Python and none of its kernels. A replay runs the kernels and no
    Python, and moves no tensor's version counter.
    """

    outputs: Sequence[Tensor]

    def replay(self) -> None: ...


class CudaGraph:
    def __init__(self, run: Callable[[], Sequence[Tensor]], device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self.replay = self._graph.replay
        try:
            self.outputs = self._capture(self._graph, run, device)
        except RuntimeError:
            # The default generator takes itself to be within a capture until one ends well.
            with contextlib.suppress(RuntimeError):
                self._capture(
                    torch.cuda.CUDAGraph(), lambda: [torch.ones(1, device=device)], device
                )
            raise

    @staticmethod
    def _capture(
        graph: torch.cuda.CUDAGraph, run: Callable[[], Sequence[Tensor]], device: torch.device
    ) -> Sequence[Tensor]:
        """Not by `torch.cuda.graph`, which leaves its stream current if a capture fails."""
        torch.cuda.synchronize(device)
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            # JAX's threads may use the GPU meanwhile, which the default mode forbids.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                return run()
            finally:
                graph.capture_end()


RECORDERS: dict[str, Callable[[Callable[[], Sequence[Tensor]], torch.device], Recording]] = {
    "cuda": CudaGraph
}
"""By a device's type. The tests add a stand-in for the CPU."""

_replays = weakref.WeakSet["Replay"]()


class Replay:
    """`run(*inputs)`, which reaches its other tensors at fixed addresses and has run before."""

    def __init__(self, run: Kernel, inputs: list[Tensor], device: torch.device) -> None:
        self._inputs = inputs
        self._record = lambda: RECORDERS[device.type](lambda: run(*inputs), device)
        self._recording: Recording | None = self._record()
        _replays.add(self)

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if self._recording is None:
            self._recording = self._record()
        # Always copied: a replay moves no version counter, so none can tell what has changed.
        if tensors:
            with torch.no_grad():
                torch._foreach_copy_(self._inputs, list(tensors))
        self._recording.replay()
        return [output.clone() for output in self._recording.outputs]


def release() -> None:
    """Drop every recording, to be made again at need. NCCL cannot end while one holds a sum."""
    for replay in _replays:
        replay._recording = None
