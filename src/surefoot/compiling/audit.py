"""Runs a function and its graph from the same state and random numbers, and compares them.

Honest differences are those of rounding, which can be large: Adam magnifies a gradient that is
nothing but rounding, and a ReLU or an argmax can tip either way. So a difference counts only if it
is well beyond what the graph itself does when its roundings are disturbed.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from surefoot.compiling.graphs import Graph
from surefoot.compiling.journal import PlainMode, Region, memory_of
from surefoot.compiling.trial import Call
from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.nn import across_ranks

_TOLERANCE = 1e-3
"""Of a result's size, or of the change to a tensor that is written."""
_FLOOR = 1e-6
_DISTURBANCE = 8
"""In units of a float's last place."""
_MARGIN = 10
_SEEDS = 32
"""Of disturbances, tried until one explains a difference. Where one optimiser's step feeds
another's, only some of them tip the same weight."""
_SUMS = ("mm", "matmul", "convolution", "sum", "mean", "norm", "softmax")


class Mismatch(NamedTuple):
    name: str
    by: float
    """The norm of the difference."""


def audit(call: Call, graph: Graph, names: Mapping[int, str]) -> Mismatch | None:
    """The first result or written tensor that differs. `names` are tensors', by their memory."""
    with graph.undone(call.device) as journal:
        with journal:
            result = call.on(call.copies())
        regions = journal.regions
        eager = _values(result, graph, regions, names)

    def outcome(run: Callable[..., Tree]) -> dict[str, Tensor]:
        with graph.undone(call.device) as again:
            again.regions += regions
            return _values(run(call.copies()), graph, regions, names)

    if across_ranks.processes() > 1:  # a CUDA graph would wait for the other ranks
        compiled = outcome(lambda inputs: graph.deliver(graph.unrecorded(*inputs)))
    else:
        compiled = outcome(graph)
    if compiled.keys() != eager.keys():
        return Mismatch(min(compiled.keys() ^ eager.keys()), math.inf)
    befores = [None] * (len(eager) - len(regions)) + [region.before for region in regions]
    suspects = {}
    for (name, value), before in zip(eager.items(), befores, strict=True):
        if (error := distance(compiled[name], value)) > _allowance(value, before):
            suspects[name] = error
    if suspects:
        plain = outcome(lambda inputs: graph.deliver(graph.uncompiled(*inputs)))
    for seed, sign in itertools.product(range(_SEEDS), (1, -1)):
        if not suspects:
            break

        def disturbed(inputs: list[Tensor], seed: int = seed, sign: int = sign) -> Tree:
            with _Disturbed(seed, sign):
                return graph.deliver(graph.uncompiled(*inputs))

        other = outcome(disturbed)
        suspects = {
            name: error
            for name, error in suspects.items()
            if error > _MARGIN * distance(other[name], plain[name])
        }
    return next((Mismatch(name.partition("#")[0], by) for name, by in suspects.items()), None)


def distance(a: Tensor, b: Tensor) -> float:
    """The norm of the difference. What is not finite must be so in both."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return math.inf
    if a.is_floating_point() or a.is_complex():
        if not torch.equal(a.isfinite(), b.isfinite()):
            return math.inf
        return _norm(a - b)
    return _norm(a.long() - b.long())


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.abs().double().nan_to_num(0, 0, 0)))


def _allowance(value: Tensor, before: Tensor | None) -> float:
    if not (value.is_floating_point() or value.is_complex()):
        return 0
    rounding = 4 * torch.finfo(value.dtype).eps * _norm(value)
    if before is None:
        return _TOLERANCE * _norm(value) + rounding + _FLOOR * math.sqrt(value.numel())
    return _TOLERANCE * _norm(value - before) + rounding


def _values(
    result: Tree, graph: Graph, regions: Sequence[Region], names: Mapping[int, str]
) -> dict[str, Tensor]:
    """A call's results and gradients, and then what it wrote. `#` and a number keep names apart."""
    found = {
        f"its result {path!r}" if path else "its result": x
        for path, x in tree.paths(result).items()
        if isinstance(x, int | float | Tensor)
    }
    for index, parameter in enumerate(graph.parameters):
        if parameter.grad is not None:
            found[f"{names.get(memory_of(parameter))}.grad#{index}"] = parameter.grad
    for index, generator in enumerate([torch.default_generator, *graph.generators]):
        if generator.device.type == "cpu":
            found[f"the state of a random generator#{index}"] = generator.get_state()
    values = {name: torch.as_tensor(x).detach().clone() for name, x in found.items()}
    for index, region in enumerate(regions):
        values[f"{names.get(memory_of(region.tensor), 'a tensor')}#{index}"] = region.read()
    return values


class _Disturbed(PlainMode):
    """Moves the result of each operation that rounds by a few units in the last place."""

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        result = op(*args, **(kwargs or {}))
        sums = any(word in op.__name__ for word in _SUMS)
        if op._schema.is_mutable or not (sums or torch.Tag.pointwise in op.tags):
            return result
        return tree_map_only(Tensor, lambda x: self._disturb(x, sums), result)

    def _disturb(self, x: Tensor, is_sum: bool) -> Tensor:
        if not x.is_floating_point():
            return x
        noise = torch.randn(x.shape, generator=self._generator).to(x)
        # A sum's error follows the size of its terms, for which its neighbours are a guide.
        size = x.abs() + x.abs().nan_to_num(0, 0, 0).mean() if is_sum else x.abs()
        moved = x + self._sign * _DISTURBANCE * torch.finfo(x.dtype).eps * size * noise
        return x.copy_(torch.where(x == x.round(), x, moved))  # whole numbers are exact
