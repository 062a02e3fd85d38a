"""Asks an env with Gymnasium-Robotics' goal interface about many goals, wherever that env runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from surefoot.engines.serial import RecordedEnv

METHODS = ("compute_reward", "compute_terminated")


def judge(
    method: Callable[[str], Callable[..., object]], achieved: np.ndarray, desired: np.ndarray
) -> list[np.ndarray]:
    """Each row's reward, and whether it ends an episode. `method` finds one of `METHODS`."""
    return [_for_each_row(method(name), achieved, desired) for name in METHODS]


def judge_in(achieved: np.ndarray, desired: np.ndarray, slot: RecordedEnv) -> list[np.ndarray]:
    """For `GymSlots.visit`."""
    return judge(slot.env.get_wrapper_attr, achieved, desired)


def _for_each_row(
    method: Callable[..., object], achieved: np.ndarray, desired: np.ndarray
) -> np.ndarray:
    """In one call if it takes batches. Those of the mazes answer a batch with one truth value,
    from the norm of all its rows together, which says nothing of any row."""
    with contextlib.suppress(TypeError, ValueError):
        answers = np.asarray(method(achieved, desired, np.full(len(achieved), {})))
        if answers.shape == (len(achieved),):
            return answers
    return np.ravel(
        [np.asarray(method(*goals, {})) for goals in zip(achieved, desired, strict=True)]
    )
