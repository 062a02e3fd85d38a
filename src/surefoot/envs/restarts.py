"""Telling a policy that has a memory which slots have begun a new episode."""

import contextlib
import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from surefoot.bridge import host
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree

Reset = Callable[[Tensor], object]


class OnDevice:
    """A policy that is handed its observations, and its masks if it takes any, on its device."""

    def __init__(
        self, policy: Callable[[Tree], Tree], reset: Reset | None, device: torch.device
    ) -> None:
        self._policy, self._device = policy, device
        if reset is not None:
            self.reset = lambda mask: reset(host.move(mask, device))

    def __call__(self, obs: Tree) -> Tree:
        return self._policy(host.move(obs, self._device))


def read_mask(given: object, num_envs: int) -> np.ndarray:
    """A user's choice of slots, on the host. None stands for all."""
    mask = np.ones(num_envs, bool) if given is None else host.to_host(given)
    if mask.dtype != bool or mask.shape != (num_envs,):
        raise ConfigError(
            f"mask must be bool of shape ({num_envs},), with one entry a slot, not "
            f"{mask.dtype} of shape {mask.shape}."
        )
    return mask


def reset_of(policy: object) -> Reset | None:
    """A policy's `reset(mask)`. A method of that name which takes no mask, such as `reset()` or
    `reset(seed=None)`, is for something else."""
    reset = getattr(policy, "reset", None)
    if not callable(reset):
        return None
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(reset)
        (name,) = signature.bind("mask").arguments
        needed = signature.parameters[name].default is inspect.Parameter.empty
        if needed or name in ("mask", "done", "dones"):
            return reset
    return None


def tell(reset: Reset | None, mask: Tensor) -> None:
    """On an accelerator an empty mask is passed on too, since looking at it would mean waiting."""
    if reset is not None and (not mask.is_cpu or mask.any()):
        reset(mask)
