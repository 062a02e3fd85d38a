"""The lengths that `mj_setConst` measures from a model's centres of mass, for moved ones."""

from types import ModuleType

import mujoco
import numpy as np

from surefoot.tasks.model import is_sliding
from surefoot.tasks.task import Array

_LEAST = 1e-5
_GEOM = mujoco.mjtGeom


class Sizes:
    """Methods take the centres of mass at `qpos0`, `[..., nbody, 3]`."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, data = model, mujoco.MjData(model)
        mujoco.mj_kinematics(model, data)
        solid = model.geom_rbound > 0
        joints, parents = model.jnt_bodyid, model.body_parentid[model.jnt_bodyid]
        self._owners = np.concatenate([joints, parents, model.geom_bodyid[solid]])
        self._points = np.concatenate([data.xanchor, data.xanchor, data.geom_xpos[solid]])
        self._radii = np.concatenate([np.zeros(2 * model.njnt), model.geom_rbound[solid]])

        planes = np.where(model.geom_size[:, :2].any(1), model.geom_size[:, :2].max(1), 1) / 10
        reach = np.where(model.geom_type == _GEOM.mjGEOM_PLANE.value, planes, model.geom_rbound)
        places = [data.xpos[1:], data.xanchor, data.site_xpos]
        places += [data.geom_xpos + side * reach[:, None] for side in (-1, 1)]
        self._box = np.concatenate(places).min(0), np.concatenate(places).max(0)

    def of_bodies(self, xp: ModuleType, centres: Array) -> Array:
        """`[..., nbody]`: how far each body's joints and geoms reach from its centre."""
        reach = xp.linalg.norm(centres[..., self._owners, :] - self._points, axis=-1) + self._radii
        owned = self._owners == np.arange(self._model.nbody)[:, None]
        return (reach[..., None, :] * owned).max(-1, initial=_LEAST)

    def of_dofs(self, xp: ModuleType, centres: Array) -> Array:
        bodies = self.of_bodies(xp, centres)[..., self._model.dof_bodyid]
        return xp.where(is_sliding(self._model), 1.0, bodies)

    def mean(self, xp: ModuleType, centres: Array) -> Array:
        return self.of_bodies(xp, centres)[..., 1:].mean(-1)

    def extent(self, xp: ModuleType, centres: Array) -> Array:
        low, high = self._corners(xp, centres)
        return xp.maximum((high - low).max(-1), 2 * self.mean(xp, centres))

    def middle(self, xp: ModuleType, centres: Array) -> Array:
        return sum(self._corners(xp, centres)) / 2

    def _corners(self, xp: ModuleType, centres: Array) -> tuple[Array, Array]:
        (low, high), centres = self._box, centres[..., 1:, :]
        return xp.minimum(low, centres.min(-2)), xp.maximum(high, centres.max(-2))
