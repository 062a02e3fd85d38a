"""Writes down the ATen operations of one real call, backward pass included, as a graph.

PyTorch's `make_fx` gives the same graph, but imports Dynamo and SymPy, which takes seconds. A run
whose code is cached needs neither.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.compiling import leaks
from surefoot.compiling.journal import PlainMode, memory_of, tensors_among
from surefoot.core.tree import Tree

aten = torch.ops.aten
_OBJECTS = (Tensor, torch.Generator, torch.ScriptObject)
"""The arguments that cannot be written into a graph's code."""
Replacements = Mapping[OpOverload, Callable[..., Tensor]]
"""What to trace in place of some operations. One that returns `NotImplemented` leaves it be."""


def trace(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    replacements: Replacements | None = None,
) -> fx.GraphModule:
    """The graph of `function(*inputs)`.

    A tensor's node has `meta["blank"]`, which makes an empty tensor like it, and `meta["device"]`.
    """
    tracer = _Tracer(inputs, replacements or {})
    with tracer:
        results = function(*inputs)
    tracer.graph.output([tracer.node_of(x) for x in results])
    return fx.GraphModule(tracer.constants, tracer.graph)


class _Tracer(PlainMode):
    def __init__(self, inputs: Sequence[Tensor], replacements: Replacements) -> None:
        super().__init__()
        self.graph, self.constants, self._replacements = fx.Graph(), nn.Module(), replacements
        self._nodes = WeakIdKeyDictionary()
        self._fixed: set[int] = set()
        """The memory whose values are the same in every call, so that Python may read them."""
        for index, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input_{index}"))

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        kwargs = kwargs or {}
        if op.namespace == "profiler":  # such as the marks around an optimiser's step
            return op(*args, **kwargs)
        with self:  # what stands in for an operation is traced in turn
            result = self._replacements.get(op, op.decompose)(*args, **kwargs)
        return self._record(op, args, kwargs) if result is NotImplemented else result

    def node_of(self, value: object) -> fx.Node:
        """What came from no input and no operation is a constant of the graph."""
        if isinstance(value, Tensor) and value in self._nodes:
            return self._nodes[value]
        name = f"constant_{len(self.graph.nodes)}"
        setattr(self.constants, name, value)
        return _described(self.graph.get_attr(name), value)

    def _record(self, op: OpOverload, args: Tree, kwargs: Tree) -> Tree:
        given = tensors_among((args, kwargs))
        fixed = self._fixed.issuperset(map(memory_of, given))
        fixed &= torch.Tag.nondeterministic_seeded not in op.tags
        if op is aten.lift_fresh.default:  # from torch.tensor(...), which is new at each call
            op, fixed = aten.lift_fresh_copy.default, True
        if torch.Tag.data_dependent_output in op.tags:
            if not fixed:
                raise leaks.ValueRead
            return op(*args, **kwargs)
        leaks.require_fixed_shape(op, args, kwargs)

        arguments = tree_map_only(_OBJECTS, self.node_of, (args, kwargs))
        result = op(*args, **kwargs)
        self._bind(result, self.graph.call_function(op, *arguments))
        written = tensors_among(args[0] if result is None and args else result)
        (self._fixed.update if fixed else self._fixed.difference_update)(map(memory_of, written))
        return result

    def _bind(self, result: Tree, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result] = _described(node, result)
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._bind(part, self.graph.call_function(operator.getitem, (node, index)))


def _described(node: fx.Node, x: object) -> fx.Node:
    if isinstance(x, Tensor):
        blank = functools.partial(
            torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device
        )
        node.meta |= {"blank": blank, "device": x.device}
    return node
