"""Many small JAX arrays at once: one buffer for each type."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from surefoot.bridge import dlpack


@jax.tree_util.register_pytree_node_class
class Packed:
    """A pytree with its arrays joined. Each array that enters or leaves a program costs time."""

    def __init__(self, buffers: dict[str, jax.Array], layout: Any) -> None:
        self._buffers, self._layout = buffers, layout

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        ends, places = collections.Counter[str](), []
        for leaf in leaves:
            kind = leaf.dtype.name
            places.append((kind, leaf.shape, (ends[kind], ends[kind] + leaf.size)))
            ends[kind] += leaf.size
        buffers = {
            kind: jnp.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.name == kind])
            for kind in ends
        }
        return cls(buffers, (structure, tuple(places)))

    def unpacked(self) -> Any:
        """The pytree again, within a jitted function."""
        structure, leaves = self._layout
        return structure.unflatten(
            [self._buffers[kind][slice(*span)].reshape(shape) for kind, shape, span in leaves]
        )

    def to_torch(self, device: torch.device) -> Any:
        """The pytree, with a tensor of its own for each array."""
        return self._on_host() if device.type == "cpu" else self._on_device(device)

    def _on_host(self) -> Any:
        """All but the copying is done while JAX still computes, and in NumPy, which is quicker."""
        structure, leaves = self._layout
        arrays = [np.empty(shape, kind) for kind, shape, _ in leaves]
        result = structure.unflatten([torch.from_numpy(array) for array in arrays])
        targets = [array.ravel() for array in arrays]
        buffers = {kind: np.asarray(buffer) for kind, buffer in self._buffers.items()}
        for target, (kind, _, (start, end)) in zip(targets, leaves, strict=True):
            target[:] = buffers[kind][start:end]
        return result

    def _on_device(self, device: torch.device) -> Any:
        structure, leaves = self._layout
        parts = {}
        for kind, buffer in self._buffers.items():
            sizes = [end - start for name, _, (start, end) in leaves if name == kind]
            parts[kind] = iter(
                torch.ops.aten.split_with_sizes_copy(dlpack.to_torch(buffer, device), sizes)
            )
        # In place, since a view could not be written to once it has a gradient function.
        return structure.unflatten([next(parts[kind]).resize_(shape) for kind, shape, _ in leaves])

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._buffers,), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Any, children: Any) -> "Packed":
        return cls(children[0], layout)
