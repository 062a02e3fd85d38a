"""JAX's gradients within PyTorch's autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from surefoot.bridge import dlpack
from surefoot.core.errors import SimulatorError

Pullback = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]
"""From the gradients of some outputs to those of their inputs."""


def attach(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], pullback: Pullback, freed: str
) -> tuple[Tensor, ...]:
    """Make `outputs`, which were computed outside PyTorch, differentiable in `inputs`.

    What `pullback` holds is released with the graph, as saved tensors are. `freed` is the error
    message for a backward pass after that.
    """
    return _Attach.apply(list(outputs), pullback, freed, *inputs)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], pullback: Pullback, freed: str, *_: Tensor) -> Any:
        holder: Any = torch.empty(0)
        holder.pullback, ctx.freed = pullback, freed
        ctx.save_for_backward(holder)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        try:
            (holder,) = ctx.saved_tensors
        except RuntimeError:
            raise SimulatorError(ctx.freed) from None
        return None, None, None, *holder.pullback(gradients)


def wrap(jax_fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(jax_fn)
    def function(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        device = next((x.device for x in leaves if isinstance(x, Tensor)), None)
        wanted = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        wanted = wanted if torch.is_grad_enabled() else []
        arrays = [dlpack.to_jax(leaf) for leaf in leaves]

        def split_call(*chosen: jax.Array) -> tuple[list[jax.Array], Any]:
            """The float results, which have gradients, and all the results."""
            given = dict(zip(wanted, chosen, strict=True))
            args, kwargs = jax.tree.unflatten(
                structure, [given.get(i, x) for i, x in enumerate(arrays)]
            )
            result = jax_fn(*args, **kwargs)
            return [x for x in jax.tree.leaves(result) if _is_float(x)], result

        if not wanted:
            return jax.tree.map(lambda x: dlpack.to_torch(x, device), split_call()[1])
        floats, vjp, result = jax.vjp(split_call, *[arrays[i] for i in wanted], has_aux=True)
        outputs = [(x.dtype, x.sharding) for x in floats]
        inputs = [(leaves[i].dtype, leaves[i].device) for i in wanted]

        def pullback(gradients: Sequence[Tensor]) -> list[Tensor]:
            # For complex numbers, JAX's gradient is the conjugate of PyTorch's.
            cotangents = [
                jax.device_put(dlpack.to_jax(gradient).astype(dtype).conj(), place)
                for gradient, (dtype, place) in zip(gradients, outputs, strict=True)
            ]
            pairs = zip(vjp(cotangents), inputs, strict=True)
            return [dlpack.to_torch(x.conj(), place).to(dtype) for x, (dtype, place) in pairs]

        tensors = [dlpack.to_torch(x, device) for x in floats]
        freed = "This graph was freed by an earlier backward pass. Pass retain_graph=True to that."
        attached = iter(attach(tensors, [leaves[i] for i in wanted], pullback, freed))
        return jax.tree.map(
            lambda x: next(attached) if _is_float(x) else dlpack.to_torch(x, device), result
        )

    return function


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)
