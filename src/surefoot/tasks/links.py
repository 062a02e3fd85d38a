"""Fields that MuJoCo's compiler works out from those that can be drawn, and `mj_setConst` does not.

A servo's `dampratio` and a joint's `springdamper` follow the inertia that they move, and a muscle's
length range follows its gear. A compiled model no longer shows which values came about so, so this
needs the model's source.
"""

import functools
import os
from collections.abc import Mapping
from types import ModuleType
from xml.sax.saxutils import quoteattr

import mujoco
import numpy as np

from surefoot.tasks.derived import Derivation, Parameters
from surefoot.tasks.model import by_output
from surefoot.tasks.task import Array

_KP, _KV = 1, 2
"""The columns of a servo's `actuator_biasprm`."""


class Links:
    """A model's links, read from the `source` it was compiled from. An `MjModel` shows none."""

    def __init__(self, derivation: Derivation, source: object) -> None:
        self._derivation, self._model = derivation, (model := derivation.model)
        self._servos, self._muscles = np.zeros((2, model.nactuator), bool)
        self._springs = np.zeros(model.njnt, bool)
        if isinstance(source, (str, os.PathLike)):
            source = _parsed(os.path.abspath(os.path.expanduser(source)))
        if not isinstance(source, mujoco.MjSpec):
            return
        # With `uselimit`, a length range is a copy of a limit, whatever the gear.
        limits = {*map(tuple, model.jnt_range), *map(tuple, model.tendon_range)}
        for index, actuator in enumerate(source.actuators):
            self._servos[index] = actuator.biasprm[_KV] > 0 > model.actuator_biasprm[index, _KV]
            given = actuator.lengthrange[0] < actuator.lengthrange[1]
            found = tuple(model.actuator_lengthrange[model.actuator_outadr[index]])
            self._muscles[index] = not given and found not in limits
        self._muscles &= model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE
        self._springs[:] = [joint.springdamper.min() > 0 for joint in source.joints]

    def follow(self, xp: ModuleType, drawn: Mapping[str, Array]) -> dict[str, Array]:
        """The draw and the fields linked to it. An element that was drawn itself stays as drawn."""
        fields, result = self._derivation.of(xp, drawn), dict(drawn)
        model = self._model

        def scale(name: str, linked: np.ndarray, factor: Array) -> None:
            own, now = xp.asarray(getattr(model, name)), fields.value(name)
            result[name] = xp.where(linked & (now == own), own * factor, now)

        if self._servos.any() and ("actuator_acc0" in fields or "actuator_biasprm" in fields):
            factor = xp.sqrt(self._impedance(xp, fields) / self._nominal_impedance)
            linked = self._servos[:, None] & (np.arange(mujoco.mjNBIAS) == _KV)
            scale("actuator_biasprm", linked, factor[..., None])
        if self._springs.any() and "dof_invweight0" in fields:
            joint = model.dof_jntid == np.arange(model.njnt)[:, None]
            factor = (joint @ model.dof_invweight0) / (fields["dof_invweight0"] @ joint.T)
            scale("jnt_stiffness", self._springs, factor)
            scale("dof_damping", self._springs[model.dof_jntid], factor[..., model.dof_jntid])
        if self._muscles.any() and "actuator_gear" in fields:
            gear = model.actuator_gear[:, :1]
            factor = fields["actuator_gear"][..., :1] / np.where(gear == 0, 1, gear)
            linked = by_output(model, self._muscles)[:, None]
            scale("actuator_lengthrange", linked, factor)
            ends = result["actuator_lengthrange"]  # which a gear of the other sign swaps
            result["actuator_lengthrange"] = xp.where(linked, xp.sort(ends, axis=-1), ends)
        return result

    @functools.cached_property
    def _nominal_impedance(self) -> np.ndarray:
        return self._impedance(np, self._derivation.nominal)

    def _impedance(self, xp: ModuleType, fields: Parameters) -> Array:
        """`[..., nactuator]`: each servo's stiffness times the inertia that it moves, else 1."""
        inertia = fields.moved_inertia()[..., self._model.actuator_outadr]
        stiffness = xp.abs(fields.value("actuator_biasprm")[..., _KP])
        return xp.where(self._servos, stiffness * inertia, 1)


def _parsed(path: str) -> mujoco.MjSpec | None:
    """A model compiles from a file of any name, but `MjSpec` goes by the ending."""
    if path.endswith(".xml"):
        return mujoco.MjSpec.from_file(path)
    try:
        return mujoco.MjSpec.from_string(f"<mujoco><include file={quoteattr(path)}/></mujoco>")
    except ValueError:  # a URDF, which has no links
        return None
