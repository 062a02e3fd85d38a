"""The derived constants that go into an MJX model with a draw, as MJX has no `mj_setConst`."""

from collections.abc import Mapping
from types import ModuleType

import jax.numpy as jnp
import mujoco

from surefoot.tasks.derived import LENGTHS, Derivation
from surefoot.tasks.task import Array

_UNUSED = {"actuator_length0", *LENGTHS}
"""MJX does without these."""


class Constants:
    def __init__(self, model: mujoco.MjModel) -> None:
        self._derivation = Derivation(model)

    def derive(self, drawn: Mapping[str, Array], xp: ModuleType = jnp) -> dict[str, Array]:
        """The fields of one slot's model that follow from those drawn."""
        fields = self._derivation.of(xp, drawn) if drawn else {}
        return {
            name: xp.asarray(fields[name], float)
            for name in fields
            if name not in drawn and name not in _UNUSED
        }
