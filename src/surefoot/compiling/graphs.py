"""Turns a function of tensors, with its gradients and in-place updates, into one compiled graph.

The function is traced to ATen operations, backward pass included, and handed to Inductor.
`torch.compile` would cut it at the backward pass, and its guards cost as much a call as a small
network's arithmetic.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor, fx

from surefoot.compiling import cuda_graphs, draws, leaks, toolchain, tracing
from surefoot.compiling.cpu import matmul
from surefoot.compiling.journal import SMALL, Journal
from surefoot.compiling.signatures import key_of
from surefoot.compiling.toolchain import Kernel
from surefoot.compiling.trial import Call, Trial, rehearsal
from surefoot.core import tree
from surefoot.core.errors import ConfigError, brief
from surefoot.core.tree import Tree

_TENSOR = object()


class Graph:
    """A call as it was in a trial. Tracing it leaves no trace, and `build` makes it ready."""

    _kernel: Kernel
    _replay: cuda_graphs.Replay | None = None

    def __init__(self, call: Call, trial: Trial) -> None:
        self.written, self.parameters = trial.written, trial.with_new_gradients
        """The tensors that it writes to, and the parameters whose `grad` it sets."""
        self._result = tree.map(lambda x: _TENSOR if torch.is_tensor(x) else x, trial.result)
        self._cut, self._sources = trial.differentiable, [x for x in trial.state if x.requires_grad]
        self._has_gradient: list[bool] = []
        self._views, self.generators = trial.views, trial.generators

        def flat(*tensors: Tensor) -> list[Tensor]:
            # The function reaches its state by itself. The tracer knows those very tensors.
            with leaks.NoLeaks():
                found = tree.leaves(call.on(tensors[len(trial.state) :]))
            found += [parameter.grad for parameter in self.parameters]
            self._has_gradient = [parameter.grad is not None for parameter in self.parameters]
            return [x.detach().clone() for x in found if torch.is_tensor(x)]

        replacements = matmul.replacements() if call.device.type == "cpu" else {}
        with self.undone(call.device) as journal:
            journal.regions += trial.regions
            self._traced = tracing.trace(flat, [*trial.state, *call.copies()], replacements)
        self._state = _drop_unused(self._traced, trial.state)
        self._devices = {x.meta["device"] for x in self._traced.graph.nodes if "device" in x.meta}
        self._draws, self._keeps_draws = draws.hoist(self._traced.graph)
        for node in self._traced.graph.nodes:
            node.meta.clear()  # Inductor works out its own
        self._traced.recompile()

    def build(self, call: Call, kernels: dict[str, Kernel] | None) -> None:
        """Compile it, unless `kernels` holds the same code already. None leaves it as traced."""
        if kernels is None:
            self._kernel = torch.no_grad()(self._traced)
            return
        with rehearsal(call.device):
            examples = self._examples(call)
            key = key_of(self._traced, examples)
            if key not in kernels:
                kernels[key] = toolchain.build(
                    self._traced, examples, call.device, self._keeps_draws
                )
        self._kernel = kernels[key]

    def build_ahead(self, call: Call) -> None:
        with rehearsal(call.device):
            toolchain.build_ahead(self._traced, self._examples(call), self._keeps_draws)

    def _examples(self, call: Call) -> list[Tensor]:
        return [*self._state, *call.copies(), *(draw() for draw in self._draws)]

    def record(self, call: Call, trial: Trial) -> str | None:
        """Make its calls replay a CUDA graph, where the device has those. Returns why not."""
        if call.device.type not in cuda_graphs.RECORDERS:
            return None
        if strays := self._devices - {call.device}:  # a replay would leave that work out
            return f"it uses a tensor on {strays.pop()}"
        if self.generators:
            return "it draws from a generator of its own"
        inputs = call.copies()
        with self.undone(call.device) as journal:
            journal.regions += trial.regions
            self.unrecorded(*inputs)  # tunes the kernels and sets up cuBLAS
        try:
            self._replay = cuda_graphs.Replay(self.unrecorded, inputs, call.device)
        except RuntimeError as error:
            return f"recording it failed ({brief(error)[:200]})"
        return None

    def __call__(self, tensors: Sequence[Tensor]) -> Tree:
        if self._replay is not None:
            return self.deliver(self._replay(*tensors))
        return self.deliver(self.unrecorded(*[x.contiguous() for x in tensors]))

    def unrecorded(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The outputs, from the compiled code but from no CUDA graph."""
        torch.autograd.graph.increment_version(self.written)  # so that autograd sees the writes
        return self._kernel(*self._state, *tensors, *[draw() for draw in self._draws])

    @torch.no_grad()
    def uncompiled(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The outputs, one operation at a time."""
        return self._traced(*self._state, *tensors, *[draw() for draw in self._draws])

    def deliver(self, outputs: Sequence[Tensor]) -> Tree:
        """The function's result. Gradients that it would have left in parameters are put there."""
        if self._cut:
            outputs = [
                _CutGradient.apply(x, *self._sources) if index in self._cut else x
                for index, x in enumerate(outputs)
            ]
        if self._views:
            outputs = [self._views.get(index, x) for index, x in enumerate(outputs)]
        given = iter(outputs)
        result = tree.map(lambda x: next(given) if x is _TENSOR else x, self._result)
        for parameter, has_gradient in zip(self.parameters, self._has_gradient, strict=True):
            parameter.grad = next(given) if has_gradient else None
        return result

    @contextlib.contextmanager
    def undone(self, device: torch.device) -> Iterator[Journal]:
        """A rehearsal, after which all that the journal holds is put back."""
        journal, gradients = Journal(), [parameter.grad for parameter in self.parameters]
        journal.generators += [(x, x.get_state()) for x in self.generators]
        for tensor in self.written:
            if tensor.numel() <= SMALL:
                journal.keep(tensor)
        try:
            with rehearsal(device):
                yield journal
        finally:
            journal.undo()
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient


class _CutGradient(torch.autograd.Function):
    """Marks a result that eager code could differentiate: to pass back nothing would be wrong."""

    @staticmethod
    def forward(ctx: object, result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> NoReturn:
        raise ConfigError(
            "A gradient cannot go back into a compiled function that takes gradients itself. Move "
            "this loss into that function, or set compile=False."
        )


def _drop_unused(traced: fx.GraphModule, state: Sequence[Tensor]) -> list[Tensor]:
    """Remove the state that a graph never touches from its inputs, and return the rest."""
    used = []
    for node, tensor in zip(traced.graph.find_nodes(op="placeholder"), state, strict=False):
        if node.users:
            used.append(tensor)
        else:
            traced.graph.erase_node(node)
    return used
