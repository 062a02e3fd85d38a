"""Runs a function and its graph from the same state and random numbers, and compares them.

Honest differences are those of rounding, which can be large: Adam magnifies a gradient that is
nothing but rounding, and a ReLU or an argmax can tip either way. So a difference counts only if it
is well beyond what the graph itself does when its roundings are disturbed.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from surefoot.compiling.dynamo import Call, Captures
from surefoot.compiling.graphs import Graph
from surefoot.compiling.inductor import Kernel
from surefoot.compiling.journal import Region, memory_of, rehearsal
from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.nn import across_ranks

_TOLERANCE = 1e-3
"""The share of a result's size, or of the change to a written tensor, by which it may differ."""
_FLOOR = 1e-6
_DISTURBANCE = 8
"""How far a rounding is moved, in units of a float's last place."""
_MARGIN = 10
"""A difference counts if it is so many times what a disturbance causes."""
_SEEDS = 32
"""So many disturbances are tried, until one explains a difference. Where one optimiser's step feeds
another's, only some of them tip the same weight."""
_COARSER = {"tf32": 2**-10, "bf16": 2**-7}
"""The last place of the types in which PyTorch may be told to multiply float32s."""
_SUMS = ("mm", "matmul", "convolution", "sum", "mean", "norm", "softmax")


class Mismatch(NamedTuple):
    name: str
    by: float
    """The norm of the difference."""


def audit(
    call: Call, captures: Captures, graph: Graph, inputs: Sequence[Tensor]
) -> Mismatch | None:
    """The first result or written tensor that differs. Training goes on as if nothing had run."""
    names = dict(zip(map(memory_of, inputs), graph.names, strict=True))
    # The stance lets the journal see into a network that the user has given to torch.compile.
    with rehearsal(graph.device) as journal, torch.compiler.set_stance("force_eager"):
        journal.save_small(graph.written(inputs))
        with journal:
            result = call.eagerly()
        regions = journal.regions
        eager = _outcome(result, regions, names)

    def outcome_by(kernel: Kernel) -> dict[str, Tensor]:
        with rehearsal(graph.device, regions):
            result = captures.run(call, lambda _, inputs: graph.run(inputs, kernel))
            return _outcome(result, regions, names)

    # A CUDA graph would wait for the other ranks.
    compiled = outcome_by(graph.unrecorded if across_ranks.processes() > 1 else graph.fastest)
    if compiled.keys() != eager.keys():
        return Mismatch(min(compiled.keys() ^ eager.keys()), math.inf)
    befores = [None] * (len(eager) - len(regions)) + [region.before for region in regions]
    suspects = {}
    for (name, value), before in zip(eager.items(), befores, strict=True):
        if (error := _distance(compiled[name], value)) > _allowance(value, before):
            suspects[name] = error
    if not suspects:
        return None
    plain = outcome_by(graph.uncompiled)
    for seed, sign in itertools.product(range(_SEEDS), (1, -1)):
        disturbed = outcome_by(functools.partial(_Disturbed(seed, sign).run, graph.uncompiled))
        suspects = {
            name: error
            for name, error in suspects.items()
            if error > _MARGIN * _distance(disturbed[name], plain[name])
        }
        if not suspects:
            return None
    name, error = next(iter(suspects.items()))
    return Mismatch(name.partition("#")[0], error)


def _distance(a: Tensor, b: Tensor) -> float:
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


def _outcome(
    result: Tree, regions: Sequence[Region], names: Mapping[int, str]
) -> dict[str, Tensor]:
    """A call's results, and then what it wrote. `#` and a number keep equal names apart."""
    values = {
        f"its result {path!r}" if path else "its result": torch.as_tensor(x).detach().clone()
        for path, x in tree.paths(result).items()
        if isinstance(x, int | float | Tensor)
    }
    values["the state of the random generator"] = torch.get_rng_state()
    for index, region in enumerate(regions):
        values[f"{names.get(memory_of(region.tensor), 'a tensor')}#{index}"] = region.read()
    return values


class _Disturbed(TorchDispatchMode):
    """Moves the result of each operation that rounds by a few units in the last place."""

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign

    def run(self, kernel: Kernel, *inputs: Tensor) -> Sequence[Tensor]:
        with self:
            return kernel(*inputs)

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        result = op(*args, **(kwargs or {}))
        sums = any(word in op.__name__ for word in _SUMS)
        if op._schema.is_mutable or not (sums or torch.Tag.pointwise in op.tags):
            return result
        return tree_map_only(Tensor, lambda x: self._disturb(x, op, sums), result)

    def _disturb(self, x: Tensor, op: OpOverload, is_sum: bool) -> Tensor:
        if not x.is_floating_point():
            return x
        noise = torch.randn(x.shape, generator=self._generator).to(x)
        # A sum's error follows the size of its terms, for which its neighbours are a guide.
        size = x.abs() + x.abs().nan_to_num(0, 0, 0).mean() if is_sum else x.abs()
        moved = x + self._sign * _rounding(op, x) * size * noise
        return x.copy_(torch.where(x == x.round(), x, moved))  # whole numbers are exact


def _rounding(op: OpOverload, x: Tensor) -> float:
    """How far to move a result, as a share of its size. cuDNN convolves in TF32 by default."""
    usual, backends = _DISTURBANCE * torch.finfo(x.dtype).eps, cast(Any, torch.backends)
    if "convolution" in op.__name__:
        kind = backends.cudnn.conv if x.is_cuda else backends.mkldnn.conv
    elif "mm" in op.__name__ or "matmul" in op.__name__:
        kind = backends.cuda.matmul if x.is_cuda else backends.mkldnn.matmul
    else:
        return usual
    return _COARSER.get(kind.fp32_precision, usual) if x.dtype == torch.float32 else usual
