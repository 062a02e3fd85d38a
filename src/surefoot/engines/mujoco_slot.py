"""The MuJoCo simulation of one slot, on whichever engine it runs."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from surefoot.core.errors import ConfigError

if TYPE_CHECKING:
    from mujoco import MjData, MjModel

Result = TypeVar("Result")

MUJOCO_ALARMS = slice(3, 7)
"""MuJoCo's counters of bad positions, velocities, accelerations and controls. It resets itself on
the first three, and goes on with no control on the last."""


class MujocoSlot(Protocol):
    def model(self) -> MjModel:
        """A copy, as randomized for this episode."""

    def state(self) -> np.ndarray:
        """A copy of MuJoCo's integration state."""

    def kick(self, change: np.ndarray) -> None:
        """Add to `qvel`. The next step feels it."""


class DataSlot:
    """The `MujocoSlot` of an env that steps an `MjData` of its own."""

    def __init__(self, data: MjData) -> None:
        self._data = data

    def model(self) -> MjModel:
        return copy.copy(self._data.model)

    def state(self) -> np.ndarray:
        return state_of(self._data)

    def kick(self, change: np.ndarray) -> None:
        self._data.qvel += change


def state_of(data: MjData) -> np.ndarray:
    import mujoco

    everything = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(data.model, everything))
    mujoco.mj_getState(data.model, data, state, everything)
    return state


def data_at(model: MjModel, state: np.ndarray) -> MjData:
    """A new `MjData` in that state, with its derived fields up to date."""
    import mujoco

    data = mujoco.MjData(model)
    mujoco.mj_setState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
    mujoco.mj_forward(model, data)
    return data


def not_on_mujoco(name: str) -> ConfigError:
    return ConfigError(
        f"{name} has no MuJoCo model and data. Only a Task has them, a Gymnasium env with an "
        "MjData as its `data`, and a Brax or Playground env. For a picture of it, use env.render() "
        "or `surefoot video`."
    )
