"""Makes what Dynamo has captured into code that runs: traced, compiled and, on a GPU, recorded."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefoot.compiling import cuda_graphs, matmul, toolchain, tracing
from surefoot.compiling.dynamo import Capture, is_argument
from surefoot.compiling.inductor import Kernel
from surefoot.compiling.journal import memory_of, rehearsal
from surefoot.compiling.tracing import ReadsValue, Refusal
from surefoot.core.errors import brief

_AUDIT_GROWTH, _LONGEST_AUDIT_GAP = 4, 20_000
_MOST_COPIED_BYTES = 2**21
"""A CUDA graph reads a larger argument where it lies, as it does the rollout of PPO's updates."""


class Graph:
    """A capture as ATen operations, backward pass included. `build` makes it ready to run."""

    def __init__(self, capture: Capture, inputs: Sequence[Tensor], device: torch.device) -> None:
        """Traces one call and undoes it, or raises a `Refusal`."""
        self.names, self.device = capture.names, device
        self.calls = self.audit_at = 0
        self._trained = [index for index, x in enumerate(inputs) if x.requires_grad]
        self._views: dict[int, Callable[[Sequence[Tensor]], Tensor]] = {}
        """For each output that is a part of an input and no copy, how to get it from the inputs."""
        self._written: list[int] = []
        self.check(inputs)  # before any hook can run
        with rehearsal(device) as journal, journal:
            self._trace = self._traced(capture, inputs)
        self._regions = journal.regions
        """What that call overwrote, kept until `record` has undone its own trial with it."""
        written = {memory_of(region.tensor) for region in journal.regions}
        self._written = [index for index, x in enumerate(inputs) if memory_of(x) in written]
        self.check(inputs)  # again, since what it writes is known
        self._kernel: Kernel = torch.no_grad()(self._trace.module)
        self._replay: cuda_graphs.Replay | None = None

    def build(self, inputs: Sequence[Tensor]) -> None:
        self._kernel = toolchain.build(self._trace.module, self._examples(inputs), self.device)

    def build_ahead(self, inputs: Sequence[Tensor]) -> None:
        toolchain.build_ahead(self._trace.module, self._examples(inputs))

    def record(self, inputs: Sequence[Tensor]) -> str | None:
        """Make its calls replay a CUDA graph, where the device has those. Returns why not."""
        regions, self._regions = self._regions, []
        if self.device.type not in cuda_graphs.RECORDERS:
            return None
        if strays := self._trace.devices - {self.device}:  # a replay would leave that work out
            return f"it uses a tensor on {strays.pop()}"
        in_place = [
            index
            for index, x in enumerate(inputs)
            if not is_argument(self.names[index])
            or index in self._written
            or x.nbytes > _MOST_COPIED_BYTES
            or 0 in x.stride()  # from `expand`, and nothing can be copied into its like
        ]
        try:
            with rehearsal(self.device, regions):
                self.unrecorded(*inputs)  # tunes the kernels and sets up cuBLAS
            self._replay = cuda_graphs.Replay(self.unrecorded, inputs, self.device, in_place)
        except RuntimeError as error:
            return f"recording it failed ({brief(error)[:200]})"
        return None

    def check(self, inputs: Sequence[Tensor]) -> None:
        """Refuse a call for which it would be wrong in a way that Dynamo's guards do not see."""
        if torch.nn.modules.module._has_any_global_hook():
            raise Refusal("there is a hook on all modules", "Put it on the modules that need it")
        for index in self._trained:
            if inputs[index].grad_fn and torch.is_grad_enabled():
                raise Refusal(f"{self.names[index]} carries a gradient", "Detach it")
            if inputs[index]._backward_hooks:
                raise Refusal(f"{self.names[index]} has a hook", "Do its work in the function")
        if self._written and len(set(memories := [*map(memory_of, inputs)])) < len(inputs):
            for index in self._written:
                if memories.count(memories[index]) > 1:
                    shared = f"{self.names[index]} shares with another tensor"
                    raise Refusal(f"it writes to memory that {shared}", "Clone one of them")

    def schedule_audit(self) -> None:
        gap = min((_AUDIT_GROWTH - 1) * self.calls + 1, _LONGEST_AUDIT_GAP)
        self.audit_at = self.calls + gap

    def written(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[index] for index in self._written]

    def run(self, inputs: Sequence[Tensor], kernel: Kernel) -> list[Tensor]:
        """The capture's outputs. `kernel` is `fastest`, `unrecorded` or `uncompiled`."""
        if self._written:
            torch.autograd.graph.increment_version(self.written(inputs))  # for autograd to see
        outputs = list(kernel(*inputs))
        for index, view in self._views.items():
            outputs.insert(index, view(inputs))
        return outputs

    @property
    def fastest(self) -> Kernel:
        return self._replay or self.unrecorded

    def unrecorded(self, *inputs: Tensor) -> Sequence[Tensor]:
        """By the compiled code, but by no CUDA graph."""
        return self._kernel(*inputs, *[draw() for draw in self._trace.draws])

    @torch.no_grad()
    def uncompiled(self, *inputs: Tensor) -> Sequence[Tensor]:
        """One operation at a time."""
        return self._trace.module(*inputs, *[draw() for draw in self._trace.draws])

    def _examples(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with rehearsal(self.device):
            return [*inputs, *(draw() for draw in self._trace.draws)]

    def _traced(self, capture: Capture, inputs: Sequence[Tensor]) -> tracing.Trace:
        outputs: list[Tensor] = []

        def copied_outputs(*inputs: Tensor) -> list[Tensor]:
            outputs.extend(capture.module(*inputs))
            views = {index: _view_of_input(x, inputs) for index, x in enumerate(outputs)}
            self._views = {index: view for index, view in views.items() if view}
            return [x.detach().clone() for index, x in enumerate(outputs) if not views[index]]

        layouts = [x.detach() for x in inputs]
        replacements = matmul.replacements() if self.device.type == "cpu" else {}
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                trace = tracing.trace(copied_outputs, inputs, replacements)
        except ReadsValue:
            raise ReadsValue(capture.place_of_read()) from None
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"tracing it failed ({brief(error)})", "Set compile=False") from None
        finally:
            moved = [i for i, x in enumerate(inputs) if not x.is_set_to(layouts[i])]
            for index in moved:
                inputs[index].data = layouts[index]
        if moved:
            raise Refusal(f"it changes {self.names[moved[0]]}.data", "Write to it by copy_")
        if any(_has_gradient(x, [inputs[i] for i in self._trained]) for x in outputs):
            raise Refusal("its result carries a gradient, which a graph would cut", "Detach it")
        return trace


def _view_of_input(
    output: Tensor, inputs: Sequence[Tensor]
) -> Callable[[Sequence[Tensor]], Tensor] | None:
    """How to get an output from any call's inputs, if it is one of them or a view of one."""
    owners = [index for index, x in enumerate(inputs) if memory_of(x) == memory_of(output)]
    if len(owners) != 1 or inputs[owners[0]].dtype != output.dtype:
        return None
    (index,) = owners
    if output is inputs[index]:
        return lambda inputs: inputs[index]
    shape, strides = output.shape, output.stride()
    offset = output.storage_offset() - inputs[index].storage_offset()
    return lambda inputs: (
        inputs[index].detach().as_strided(shape, strides, inputs[index].storage_offset() + offset)
    )


def _has_gradient(output: Tensor, trained: Sequence[Tensor]) -> bool:
    """Whether the caller of the eager function could differentiate this result."""
    if not (output.requires_grad and trained):
        return False
    try:
        torch.autograd.grad(output, trained, torch.ones_like(output), allow_unused=True)
    except RuntimeError:  # it is a loss, whose graph the function's own backward pass has freed
        return False
    return True
