"""Moves a graph's random draws out in front of it.

Inductor would draw by a generator of its own. Drawn outside, in the same order, the numbers are
those of eager code, so that the two can be compared.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx

Draw = Callable[[], Tensor]


def hoist(graph: fx.Graph) -> tuple[list[Draw], bool]:
    """Make an input of each draw, up to the first that depends on a tensor's values.

    Returns the functions that draw those inputs, and whether any draws stay in the graph.
    """
    draws: list[Draw] = []
    last = [graph._root, *graph.find_nodes(op="placeholder")][-1]
    random = [node for node in graph.nodes if _is_random(node)]
    while random and (draw := _as_draw(random[0])):
        node = random.pop(0)
        with graph.inserting_after(last):
            last = graph.placeholder(f"draw_{len(draws)}")
        if _fills(node):
            node.target, node.args, node.kwargs = (
                torch.ops.aten.copy_.default,
                (node.args[0], last),
                {},
            )
        else:
            node.replace_all_uses_with(last)
            graph.erase_node(node)
        draws.append(draw)
    # One whose result nothing uses must still move the generator on.
    output = graph.output_node()
    output.args = ([*output.args[0], *(node for node in random if not node.users)],)  # type: ignore[misc]
    return draws, bool(random)


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _fills(node: fx.Node) -> bool:
    return node.target._schema.is_mutable  # type: ignore[union-attr]


def _as_draw(node: fx.Node) -> Draw | None:
    op, sources = node.target, node.all_input_nodes
    assert callable(op)
    if not sources:
        return functools.partial(op, *node.args, **node.kwargs)
    if sources != [node.args[0]] or not (_fills(node) or "_like" in str(op)):
        return None
    blank, args, kwargs = sources[0].meta["blank"], node.args[1:], node.kwargs
    if _fills(node):
        return lambda: op(blank(), *args, **kwargs)
    return functools.partial(op, blank(), *args, **kwargs)
