"""The graph of an env with `requires_grad`: one autograd node a step."""

from collections.abc import Callable, Sequence

import jax
import torch
from torch import Tensor

from surefoot.bridge import autograd, dlpack, host
from surefoot.core import tree
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import episodes
from surefoot.tasks.task import Array

_FREED = (
    "The gradient reaches back to env steps whose graph an earlier backward() has freed. Call "
    "env.detach() after each backward(), and act on the observations that it returns."
)

Backward = Callable[[Tree], tuple[jax.Array, jax.Array]]
"""From the gradients of a step's outputs to those of its state and its action."""


class StepGraph:
    """The physics state stays in JAX. In PyTorch's graph a tensor `[N, D]` of zeros stands for it,
    whose gradient carries the state's from each step to the one before."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        self.shape, self._device = shape, device
        self._state: Tensor | None = None
        self.obs: Tree = None
        """The current observations, if they carry a gradient."""

    def cut(self) -> None:
        self._state = self.obs = None

    def restart(self, mask: Tensor, obs: Tree) -> None:
        """Cut the slots of `mask` alone, which now observe `obs`."""
        if self._state is not None:
            self._state = torch.where(host.to_tensor(mask, self._device)[:, None], 0, self._state)
            self.obs = episodes.select(torch, mask, obs, self.obs)

    def extend(self, step: Step, action: Array, backward: Backward) -> Step:
        """The step, with its observations and reward joined to `action` and to the last step."""
        wanted = isinstance(action, Tensor) and action.requires_grad
        if not torch.is_grad_enabled() or (self._state is None and not wanted):
            self.cut()
            return step
        inputs = [x for x in (self._state, action if wanted else None) if x is not None]
        has_state, kinds = self._state is not None, [(x.dtype, x.device) for x in inputs]

        def pullback(gradients: Sequence[Tensor]) -> list[Tensor]:
            of_next_state, *of_obs, of_reward = gradients
            of_state, of_action = backward((of_next_state, of_obs, of_reward))
            results = zip([of_state] * has_state + [of_action] * wanted, kinds, strict=True)
            return [dlpack.to_torch(x, where).to(dtype) for x, (dtype, where) in results]

        leaves, structure = jax.tree.flatten(step.final_obs)
        state = torch.empty_strided(self.shape, (0, 0), device=self._device).zero_()
        outputs = [state, *(x for x in leaves if x.is_floating_point()), step.reward]
        self._state, *floats, step.reward = autograd.attach(outputs, inputs, pullback, _FREED)
        step.final_obs = jax.tree.unflatten(
            structure, [floats.pop(0) if x.is_floating_point() else x for x in leaves]
        )
        self.obs = episodes.select(torch, step.done.clone(), step.obs, step.final_obs)
        step.obs = tree.map(torch.clone, self.obs)
        return step
