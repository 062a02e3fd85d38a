"""Records a function's kernels as a CUDA graph, so that a call is one launch."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from surefoot.compiling.inductor import Kernel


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
    """Calls of `run`, which has run before, as replays of one recording.

    A recording knows its tensors by their addresses. So each call's inputs are copied to a fixed
    place, except those at the indices `in_place`, such as weights, which seldom move.
    """

    def __init__(
        self,
        run: Kernel,
        examples: Sequence[Tensor],
        device: torch.device,
        in_place: Collection[int] = (),
    ) -> None:
        self._run, self._device, self._in_place = run, device, in_place
        self._copies = {
            index: x.new_empty_strided(x.shape, x.stride()).copy_(x.detach())
            for index, x in enumerate(examples)
            if index not in in_place
        }
        self._addresses = [examples[index].data_ptr() for index in in_place]
        self._recording: Recording | None = self._record(examples)
        _replays.add(self)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        addresses = [inputs[index].data_ptr() for index in self._in_place]
        if addresses != self._addresses:  # if they stay there, the next call records anew
            self._addresses, self._recording = addresses, None
            return self._run(*inputs)
        if self._recording is None:
            self._recording = self._record(inputs)
        # Always copied: a replay moves no version counter, so none can tell what has changed.
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_([*self._copies.values()], [inputs[i] for i in self._copies])
        self._recording.replay()
        return [output.clone() for output in self._recording.outputs]

    def _record(self, inputs: Sequence[Tensor]) -> Recording:
        fixed = [self._copies.get(index, x) for index, x in enumerate(inputs)]
        return RECORDERS[self._device.type](lambda: self._run(*fixed), self._device)


def release() -> None:
    """Drop every recording, to be made again at need. NCCL cannot end while one holds a sum."""
    for replay in _replays:
        replay._recording = None
