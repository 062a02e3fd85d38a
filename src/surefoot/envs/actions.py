"""What counts as an action, for every engine and transform."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary

from surefoot.bridge.host import to_host
from surefoot.core import spaces
from surefoot.core.errors import ActionError
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import NUMPY


def batched(action: Tree, space: Tree, num_envs: int) -> Tree:
    """The action with a batch axis, checked against a tree of spaces. Reads no values."""
    if isinstance(space, dict):
        if not hasattr(action, "keys") or action.keys() != space.keys():
            raise ActionError(f"The action must be a dict with the keys {list(space)}.")
        return {key: batched(action[key], child, num_envs) for key, child in space.items()}
    if isinstance(space, tuple):
        if not isinstance(action, (tuple, list)) or len(action) != len(space):
            raise ActionError(f"The action must be a tuple of {len(space)} batches.")
        return tuple(batched(a, s, num_envs) for a, s in zip(action, space, strict=True))
    given = action
    if not isinstance(given, torch.Tensor) and (action := infos.numeric(given)) is None:
        raise ActionError(
            "The action must be one tensor or array of real numbers, not this "
            f"{type(given).__name__}."
        )
    shape, expected = action.shape, (num_envs, *space.shape)
    if shape == expected:
        return action
    if num_envs == 1 and shape == space.shape:
        return action[None]
    cure = "Nothing is broadcast: pass one action a slot."
    if isinstance(space, Discrete) and shape[-1:] == (space.n,) and space.n > 1:
        cure = "Discrete actions are integers, not one-hot rows or logits: take argmax(-1)."
    raise ActionError(
        f"The action has shape {tuple(shape)}, but {num_envs} envs of {space} need {expected}. "
        + cure
    )


def _widened(space: Box, values: np.ndarray) -> np.ndarray:
    """float32 actions for a float64 Box. A bound that float32 has rounded outward comes back."""
    within = values.clip(space.low, space.high)
    return np.where(within.astype(values.dtype) == values, within, values)


def checked(space: Any, action: Any) -> np.ndarray:
    """A private host copy of one batched leaf, in the space's type, with its values checked."""
    values = to_host(action)
    if values.dtype.kind == "c":
        raise ActionError("The action is complex. Pass real numbers.")
    if isinstance(space, Box) and space.dtype.kind == "f":
        if values.dtype != space.dtype:
            with np.errstate(over="ignore"):
                wider = values.dtype == np.float32 and space.dtype == np.float64
                values = _widened(space, values) if wider else values.astype(space.dtype)
        finite = np.isfinite(values)
        if not NUMPY.surely(finite):
            raise ActionError(
                f"The action for slot {np.argwhere(~finite)[0, 0]} holds NaN or infinity. Look for "
                "the cause in the policy: its inputs, its weights or too high a learning rate."
            )
        return values
    if values.dtype.kind == "f" and not isinstance(space, MultiBinary):
        raise ActionError(
            f"Actions of {space} are integers, but these are {values.dtype}. Pass indices, such "
            "as the argmax of logits or of a one-hot row, as an integer tensor."
        )
    if isinstance(space, Discrete):  # the usual case, where Python is quicker than NumPy
        chosen, start = values.tolist(), int(space.start)
        if start <= min(chosen) and max(chosen) < start + int(space.n):
            return values.astype(space.dtype, copy=False)
    low, high = spaces.integer_range(space)
    valid = (values >= low) & (values <= high)
    if values.dtype.kind == "f":
        valid &= values == np.round(values)
    if not valid.all():
        slot = np.argwhere(~valid)[0, 0]
        raise ActionError(
            f"The action {values[slot].tolist()} for slot {slot} is out of range for {space}. "
            f"Pass integers from {low.tolist()} to {high.tolist()}."
        )
    return values.astype(space.dtype, copy=False)
