"""What an engine must offer to be checked against C MuJoCo, and what to check it on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mujoco
import numpy as np

from surefoot.checks.situations import Pose

Fields = Mapping[str, np.ndarray]
"""Fields of one `MjData` or one `MjModel`, by name."""

SHARED = (
    *("time", "qpos", "qvel", "act", "qacc_warmstart", "eq_active"),
    *("ctrl", "xfrc_applied", "mocap_pos", "mocap_quat"),
)
"""The state and the inputs that both engines are given before every step."""
CARRIED = ("history", "plugin_state")
"""The state that each engine must keep up by itself from step to step, such as delay lines."""


class Contacts(NamedTuple):
    """The active contacts, as `mjContact` describes them."""

    geom: np.ndarray
    """`[n, 2]`"""
    dist: np.ndarray
    """`[n]`"""
    pos: np.ndarray
    """`[n, 3]`"""
    frame: np.ndarray
    """`[n, 9]`"""


Step = Callable[[Fields], tuple[Fields, Contacts]]
"""One physics step from `SHARED` and `CARRIED`. Gives all the `MjData` fields that it has."""


class Engine(Protocol):
    """The engine under test."""

    name: str
    caps_contacts: bool
    """Whether the model asks this engine to leave some contacts out."""

    def version(self) -> str:
        """Everything that its results depend on, other than the model."""

    def stepper(self, drawn: Fields, forces: bool) -> Step:
        """Its step on a model with some fields redrawn, then `mj_rnePostConstraint` if `forces`.

        Either function raises `NotImplementedError` for a model that the engine cannot run.
        """


@dataclass(frozen=True)
class EngineCheck:
    """A model, and an engine that claims to simulate it."""

    model: mujoco.MjModel
    engine: Engine
    fields: frozenset[str] = frozenset()
    """The `MjData` fields to compare, besides the state and the sensors."""
    forces: bool = False
    """Whether `mj_rnePostConstraint` follows each step."""
    draws: Sequence[Fields] = ()
    """Samples of the randomized model fields."""
    starts: Sequence[Pose] = ()
    """Samples of where episodes start."""
    drawn_by: str | None = None
    """Stands for `draws` in a kept verdict, where they differ from run to run."""
