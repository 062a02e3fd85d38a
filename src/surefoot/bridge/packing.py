"""Many small JAX arrays over the border at once: one buffer for each type."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from surefoot.bridge import dlpack


@jax.tree_util.register_pytree_node_class
class Packed:
    """A pytree with its arrays joined. Make one within a jitted function, and return it."""

    def __init__(self, buffers: dict[str, jax.Array], layout: Any) -> None:
        self._buffers, self._layout = buffers, layout

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        kinds = dict.fromkeys(leaf.dtype.name for leaf in leaves)
        buffers = {
            kind: jnp.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.name == kind])
            for kind in kinds
        }
        return cls(buffers, (structure, tuple((leaf.dtype.name, leaf.shape) for leaf in leaves)))

    def to_torch(self, device: torch.device) -> Any:
        """The pytree, with a tensor of its own for each array."""
        structure, leaves = self._layout
        if device.type == "cpu":  # where NumPy cuts and copies more quickly
            arrays, copies = {k: np.asarray(x) for k, x in self._buffers.items()}, []
            for kind, shape in leaves:
                size, rest = math.prod(shape), arrays[kind]
                copies.append(torch.from_numpy(rest[:size].reshape(shape).copy()))
                arrays[kind] = rest[size:]
            return structure.unflatten(copies)
        parts = {}
        for kind, buffer in self._buffers.items():
            sizes = [math.prod(shape) for name, shape in leaves if name == kind]
            parts[kind] = iter(
                torch.ops.aten.split_with_sizes_copy(dlpack.to_torch(buffer, device), sizes)
            )
        # In place, since a view could not be written to once it has a gradient function.
        return structure.unflatten([next(parts[kind]).resize_(shape) for kind, shape in leaves])

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._buffers,), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Any, children: Any) -> "Packed":
        return cls(children[0], layout)
