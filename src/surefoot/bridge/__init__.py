"""Between PyTorch and JAX, for arrays and pytrees. JAX is imported on first use."""

from collections.abc import Callable
from typing import Any

import torch

from surefoot.bridge.jax_setup import import_jax

__all__ = ["to_jax", "to_torch", "torch_function"]


def to_jax(tree: Any) -> Any:
    """Each tensor or NumPy array of a pytree as a JAX array, on the same GPU if it was on one.

    Whatever its strides and offset, the data goes into a new aligned row-major buffer that JAX
    alone holds. Types are kept, except that with JAX's x64 mode off, 64-bit floats round to 32
    bits and 64-bit integers narrow, or raise if a value does not fit.
    """
    jax = import_jax()
    from surefoot.bridge import dlpack

    return jax.tree.map(dlpack.to_jax, tree)


def to_torch(tree: Any, device: torch.device | str | None = None) -> Any:
    """Each JAX array of a pytree as a new tensor, on `device` or else where the array is."""
    jax = import_jax()
    from surefoot.bridge import dlpack, host

    target = None if device is None else host.resolve_device(device)
    return jax.tree.map(lambda leaf: dlpack.to_torch(leaf, target), tree)


def torch_function(jax_fn: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function of arrays or pytrees as a differentiable PyTorch function of tensors.

    Its results arrive on the device of its first tensor. Pass a jitted function for speed.
    """
    import_jax()
    from surefoot.bridge import autograd

    return autograd.wrap(jax_fn)
