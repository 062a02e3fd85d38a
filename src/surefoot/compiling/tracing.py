"""Writes down the ATen operations of one real call, backward pass included, as a graph.

PyTorch's `make_fx` finds the same operations. This tracer also refuses those that no graph can
repeat, and moves the random draws out in front of the graph.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from surefoot.compiling.journal import memory_of, tensors_among
from surefoot.core.tree import Tree

aten = torch.ops.aten
Draw = Callable[[], Tensor]
Replacements = Mapping[OpOverload, Callable[..., Tensor]]
"""What to trace in place of some operations. One that returns `NotImplemented` leaves it be."""


class Refusal(Exception):
    """A function cannot be a graph. The reason follows "because"."""

    def __init__(self, reason: str, cure: str) -> None:
        super().__init__(f"{reason}. {cure}.")


class ReadsValue(Refusal):
    def __init__(self, place: str = "") -> None:
        super().__init__(
            f"it reads a tensor's value in Python{place}",
            "Use torch.where and the parts of surefoot.nn",
        )


class Trace(NamedTuple):
    module: fx.GraphModule
    """Takes the function's inputs, and then a tensor from each of `draws`."""
    draws: list[Draw]
    """Inductor would draw by a generator of its own. These give the numbers of eager code."""
    devices: set[torch.device]
    """Those that its tensors are on."""


def trace(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    replacements: Replacements | None = None,
) -> Trace:
    """Run `function(*inputs)`, and return what it did."""
    tracer = _Tracer(inputs, replacements or {})
    with tracer:
        results = function(*inputs)
    if tracer.refusal:  # raised only here, so that the call has left each mode that it entered
        raise tracer.refusal
    tracer.graph.output([tracer.node_of(x) for x in results])
    draws = _hoist_draws(tracer.graph, tracer.blanks)
    return Trace(fx.GraphModule(tracer.constants, tracer.graph), draws, tracer.devices)


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


class _Tracer(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], replacements: Replacements) -> None:
        super().__init__()
        self.graph, self.constants, self._replacements = fx.Graph(), nn.Module(), replacements
        self.refusal: Refusal | None = None
        self.devices: set[torch.device] = set()
        self.blanks: dict[fx.Node, Draw] = {}
        """For each tensor's node, a function that makes an empty tensor like it."""
        self._nodes = WeakIdKeyDictionary()
        self._fixed: set[int] = set()
        """The memory whose values are the same in every call, so that Python may read them."""
        for index, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input_{index}"))

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Tree = (), kwargs: Tree = None
    ) -> Tree:
        kwargs = kwargs or {}
        with self:  # what stands in for an operation is traced in turn
            result = self._replacements.get(op, op.decompose)(*args, **kwargs)
        return self._record(op, args, kwargs) if result is NotImplemented else result

    def node_of(self, tensor: Tensor) -> fx.Node:
        """What came from no input and no operation is a constant of the graph."""
        if tensor not in self._nodes:
            name = f"constant_{len(self.graph.nodes)}"
            setattr(self.constants, name, tensor)
            self._bind(tensor, self.graph.get_attr(name))
        return self._nodes[tensor]

    def _record(self, op: OpOverload, args: Tree, kwargs: Tree) -> Tree:
        fixed = self._fixed.issuperset(map(memory_of, tensors_among((args, kwargs))))
        fixed &= torch.Tag.nondeterministic_seeded not in op.tags
        if op is aten.lift_fresh.default:  # from torch.tensor(...), which is new at each call
            op, fixed = aten.lift_fresh_copy.default, True
        if torch.Tag.data_dependent_output in op.tags:
            if not fixed:
                self.refusal = ReadsValue()
            return op(*args, **kwargs)
        if _shape_depends_on_values(op, args, kwargs):
            self.refusal = Refusal(
                "it makes a tensor whose shape depends on values, as x[mask] or unique does",
                "Use torch.where",
            )
        arguments = tree_map_only(Tensor, self.node_of, (args, kwargs))
        result = op(*args, **kwargs)
        self._bind(result, self.graph.call_function(op, *arguments))
        written = tensors_among(args[0] if result is None and args else result)
        (self._fixed.update if fixed else self._fixed.difference_update)(map(memory_of, written))
        return result

    def _bind(self, result: Tree, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result] = node
            self.devices.add(result.device)
            layout = result.shape, result.stride()
            self.blanks[node] = functools.partial(
                torch.empty_strided, *layout, dtype=result.dtype, device=result.device
            )
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._bind(part, self.graph.call_function(operator.getitem, (node, index)))


def _shape_depends_on_values(op: OpOverload, args: Tree, kwargs: Tree) -> bool:
    if op is aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_among(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags and "output_size" not in kwargs


def _hoist_draws(graph: fx.Graph, blanks: dict[fx.Node, Draw]) -> list[Draw]:
    """Make an input of each random draw, up to the first that depends on a tensor's values."""
    draws: list[Draw] = []
    last = [graph._root, *graph.find_nodes(op="placeholder")][-1]
    random = list(filter(is_random, graph.nodes))
    while random and (draw := _as_draw(random[0], blanks)):
        node = random.pop(0)
        with graph.inserting_after(last):
            last = graph.placeholder(f"draw_{len(draws)}")
        if _fills_in_place(node):
            node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], last), {}
        else:
            blanks[last] = blanks[node]
            node.replace_all_uses_with(last)
            graph.erase_node(node)
        draws.append(draw)
    # A draw whose result nothing uses must still move the generator on.
    output = graph.output_node()
    output.args = ([*output.args[0], *(node for node in random if not node.users)],)  # type: ignore[misc]
    return draws


def _as_draw(node: fx.Node, blanks: Mapping[fx.Node, Draw]) -> Draw | None:
    """A function that draws as the node does, unless that needs a tensor's values."""
    op, sources = node.target, node.all_input_nodes
    assert callable(op)
    if not sources:
        return functools.partial(op, *node.args, **node.kwargs)
    if sources != [node.args[0]] or not (_fills_in_place(node) or "_like" in str(op)):
        return None
    blank, args, kwargs = blanks[sources[0]], node.args[1:], node.kwargs
    if _fills_in_place(node):
        return lambda: op(blank(), *args, **kwargs)
    return functools.partial(op, blank(), *args, **kwargs)


def _fills_in_place(node: fx.Node) -> bool:
    return node.target._schema.is_mutable  # type: ignore[union-attr]
