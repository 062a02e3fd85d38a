"""The ground that a robot's own file has: a floor, which may slope, and any scenery on it."""

from types import ModuleType
from typing import Any, NamedTuple

import mujoco
import numpy as np

from surefoot import Array, Memory, Sim
from surefoot.robots.files import RobotFile
from surefoot.robots.shapes import UP

_PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
_SKY = 1e3
_SAMPLES, _FINEST = 300, 0.02
"""Scenery is mapped at up to this many points each way, which are at least this far apart."""


class GroundBeneath(NamedTuple):
    """Heights are measured from where the robot stands at the origin."""

    trunk: Array
    """`[size]`: the height of the plane that best fits the ground beneath the trunk."""
    normal: Array
    """`[size, 3]`: that plane's normal, in the trunk's frame."""
    feet: Array
    """`[size, feet]`: the height of the ground beneath each foot."""


class Ground:
    """A flat floor. A legged robot asks all that depends on the ground of one of these."""

    summary = "flat"
    slope = 0.0
    """The sine of the angle at which the whole of it slopes."""
    any_heading = True
    """Whether an episode may start facing any way."""

    def add_to_spec(self, stance: Any) -> None:
        """Add the ground to the robot's `MjSpec`."""

    def fill_model(self, model: mujoco.MjModel) -> None:
        """Write the ground's heights into the compiled model."""

    def start(self, sim: Sim) -> tuple[Array, Memory]:
        """Where an episode starts, as `[size, 3]` from the origin, and what it must remember."""
        return sim.xp.zeros((sim.size, 3)), {}

    def track_progress(
        self, memory: Memory, robot: Any, fell: Array
    ) -> tuple[Memory, dict[str, Array]]:
        """After a step, the changes to that memory, and entries for `info`."""
        return {}, {}

    def beneath(self, xp: ModuleType, trunk: Array, axes: Array, soles: Array) -> GroundBeneath:
        """The ground beneath a trunk at `[size, 3]` with axes `[size, 3, 3]`, and its soles."""
        return GroundBeneath(0.0, axes[:, 2], 0.0)


class Survey:
    """What is fixed to the world and can be touched by the robot, as found by rays from above.

    It changes how the geoms of `model` look, since rays meet only what is seen.

    Attributes:
        fixed: A mask of those geoms.
        touching: A mask of the robot's geoms that can touch them.
        floor: The geom beneath the origin, or -1.
    """

    def __init__(self, model: mujoco.MjModel, root: int) -> None:
        self._model, self._data = model, mujoco.MjData(model)
        mujoco.mj_kinematics(model, self._data)
        meets = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
        meets[model.pair_geom1, model.pair_geom2] = True
        own = model.body_rootid[model.geom_bodyid] == root
        meets = (meets | meets.T) & own[:, None] & (model.body_weldid[model.geom_bodyid] == 0)
        meets &= not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CONTACT.value
        self.fixed, self.touching = meets.any(0), meets.any(1)
        model.geom_group[:], model.geom_matid[:], model.geom_rgba[:] = ~self.fixed, -1, 1
        model.geom_size[model.geom_type == _PLANE] = 0  # which collides without end
        head = (self._data.geom_xpos[own, 2] + model.geom_rbound[own]).max(initial=0)
        if self._ray(head * UP, -UP)[1] >= 0:
            while (ceiling := self._ray(head * UP, UP)[1]) >= 0:
                model.geom_group[ceiling] = 1
        self.floor = self._ray(_SKY * UP, -UP)[1]

    def heights(self, points: np.ndarray) -> np.ndarray:
        """The ground's height at points `[n, 2]`, or NaN where there is none."""
        drops = np.array([self._ray(np.append(point, _SKY), -UP)[0] for point in points])
        return np.where(drops < 0, np.nan, _SKY - drops).round(9)

    def ground(self, level: float, soles: np.ndarray) -> Ground:
        """For a robot that stands at the height `level`, with its soles' centres at `soles`."""
        model, data = self._model, self._data
        normals, seen = data.geom_xmat[:, 2::3], model.geom_group == 0
        planes = np.flatnonzero(seen & (model.geom_type == _PLANE) & (normals[:, 2] > 0.5))
        solids = np.flatnonzero(seen & (model.geom_type != _PLANE))
        normal = normals[planes[0]] if planes.size else UP
        if not solids.size and normal[2] > 1 - 1e-9:
            return Ground()
        places, reach = data.geom_xpos[solids, :2], model.geom_rbound[solids, None]
        low, high = (places - reach).min(0, initial=0), (places + reach).max(0, initial=0)
        cell = max(_FINEST, (high - low).max() / _SAMPLES)
        lines = (np.arange(a - cell, b + 2 * cell, cell) for a, b in zip(low, high, strict=True))
        grid = np.array(np.meshgrid(*lines, indexing="ij"))
        heights = self.heights(grid.reshape(2, -1).T).reshape(grid.shape[1:]) - level
        heights[[0, -1]] = heights[:, [0, -1]] = np.nan
        lowest = np.nanmin(heights)
        base = normal @ data.geom_xpos[planes[0]] / normal[2] - level if planes.size else lowest
        return Scenery(normal, base, np.nan_to_num(heights, nan=-_SKY), low - cell, cell, soles)

    def _ray(self, start: np.ndarray, direction: np.ndarray) -> tuple[float, int]:
        geom, first = np.full(1, -1, np.int32), np.eye(6, dtype=np.uint8)[0]
        distance = mujoco.mj_ray(self._model, self._data, start, direction, first, True, -1, geom)
        return distance, int(geom[0])


class Scenery(Ground):
    """A plane, which is `base` high at the origin, and above it a map `[x, y]` of heights."""

    summary, any_heading = "the file's own", False

    def __init__(
        self,
        normal: np.ndarray,
        base: float,
        heights: np.ndarray,
        corner: np.ndarray,
        cell: float,
        soles: np.ndarray,
    ) -> None:
        self._normal, self._base, self._heights = normal.copy(), base, heights
        self.slope = float(np.hypot(*normal[:2]))
        self._corner, self._cell, self._soles = corner, cell, soles

    def beneath(self, xp: ModuleType, trunk: Array, axes: Array, soles: Array) -> GroundBeneath:
        """The ground is never above a foot, so a wall beside one does not count."""
        plane = self._base - soles[..., :2] @ (self._normal[:2] / self._normal[2])
        rows, columns = self._heights.shape
        cells = ((soles[..., :2] - self._corner) / self._cell + 0.5).astype(int)
        index = xp.clip(cells[..., 0], 0, rows - 1) * columns + xp.clip(
            cells[..., 1], 0, columns - 1
        )
        mapped = xp.asarray(self._heights.ravel())[index]
        feet = xp.maximum(plane, xp.minimum(mapped, soles[..., 2] - self._soles))
        return GroundBeneath(feet.mean(1), self._normal @ axes, feet)


def lay_floor(file: RobotFile, root: int) -> None:
    """Give the file a floor and a light, unless it has something for the robot to stand on."""
    spec = file.spec
    if Survey(spec.compile(), root).floor < 0:
        add_floor(spec, 0)
        file.repairs.append("laid a floor")


def add_floor(spec: mujoco.MjSpec, height: float) -> None:
    """With a light, and with squares by which a video shows the robot's travel."""
    name, tiles = "Surefoot's floor", {"rgb1": [0.3, 0.42, 0.55], "rgb2": [0.38, 0.5, 0.62]}
    texture = spec.add_texture(name=name, width=256, height=256, **tiles)
    texture.type, texture.builtin = (
        mujoco.mjtTexture.mjTEXTURE_2D,
        mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
    )
    material = spec.add_material(name=name, texrepeat=[3, 3], texuniform=True)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    floor = spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 0.05])
    floor.pos[2], floor.material, floor.contype, floor.conaffinity = height, name, -1, -1
    spec.worldbody.add_light(pos=[0, 0, 3], type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
