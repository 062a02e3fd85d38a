"""Asks an env with Gymnasium-Robotics' goal interface about many goals, wherever that env runs."""

import contextlib
from collections.abc import Callable

import numpy as np

from surefoot.core.errors import ConfigError, brief
from surefoot.engines.serial import GymSlot

METHODS = ("compute_reward", "compute_terminated")


def judge(
    method: Callable[[str], Callable[..., object]], achieved: np.ndarray, desired: np.ndarray
) -> list[np.ndarray]:
    """Each row's reward, and whether it ends an episode. `method` finds one of `METHODS`."""
    return [_for_each_row(name, method(name), achieved, desired) for name in METHODS]


def judge_in(achieved: np.ndarray, desired: np.ndarray, slot: GymSlot) -> list[np.ndarray]:
    """`judge`, by the methods of one Gymnasium env."""
    return judge(slot.env.get_wrapper_attr, achieved, desired)


def _for_each_row(
    name: str, method: Callable[..., object], achieved: np.ndarray, desired: np.ndarray
) -> np.ndarray:
    """In one call if it takes batches. Those of the mazes answer a batch with one truth value,
    from the norm of all its rows together, which says nothing of any row."""
    with contextlib.suppress(Exception):
        answers = np.asarray(method(achieved, desired, np.full(len(achieved), {})))
        if answers.shape == (len(achieved),) and answers.dtype.kind in "biuf":
            return answers
    try:
        rows = zip(achieved, desired, strict=True)
        return np.array([float(np.asarray(method(*goals, {})).item()) for goals in rows])
    except Exception as error:
        raise ConfigError(
            f"The env's {name} gave no single number for two goals of shape {achieved.shape[1:]} "
            f"and an empty info ({brief(error)}). With her=True it must answer from those goals "
            "alone, and no transform may stack or reshape them."
        ) from error
