"""The ground beneath a robot: the file's flat floor, or a field of heights upon it."""

from types import ModuleType
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot import Array, Memory, Sim
from surefoot.robots.rewards import Reading
from surefoot.robots.stance import Stance
from surefoot.robots.symmetry import Swap

NAME = "surefoot_terrain"
"""Of the height field, and of its geom."""

_SUNK = 0.03
"""The floor is lowered by this, so that a soft foot on the lowest ground does not reach it."""
_GRID = np.mgrid[-0.4:0.61:0.2, -0.4:0.41:0.2].reshape(2, -1).T.round(2)
_TURN = np.arange(8) * np.pi / 4
_RING = np.stack([np.cos(_TURN), np.sin(_TURN)], 1)
_RINGS = np.concatenate([[[0, 0]], 0.08 * _RING, 0.18 * _RING])
_BENEATH = np.mgrid[-0.2:0.21:0.1, -0.15:0.16:0.1].reshape(2, -1).T
"""Points (forward, left) for a Go1: the scan's about the trunk and about each foot, and those that
the ground beneath the trunk is fitted to."""
_PAIR_SETTINGS = ("condim", "friction", "solref", "solreffriction", "solimp", "margin", "gap")


class Beneath(NamedTuple):
    """Heights are measured from the file's floor."""

    trunk: Array
    """`[size]`: that of the plane that best fits the ground there."""
    normal: Array
    """`[size, 3]`: that plane's, in the trunk's frame."""
    feet: Array
    """`[size, feet]`"""


class Ground:
    """A flat floor. A `Joystick` asks all that depends on the ground of one of these."""

    summary = "flat"

    def add_to(self, stance: Stance) -> None:
        """Put it in the robot's spec."""

    def fill(self, model: mujoco.MjModel) -> None:
        """Finish that, in the compiled model."""

    def start(self, sim: Sim) -> tuple[Array, Memory]:
        """Where an episode starts, as `[size, 3]` from the origin, and what it must remember."""
        return sim.xp.zeros((sim.size, 3)), {}

    def judge(self, memory: Memory, robot: Reading, fell: Array) -> tuple[Memory, dict[str, Array]]:
        """After a step: that memory, and entries for `info`."""
        return {}, {}

    def beneath(self, xp: ModuleType, trunk: Array, axes: Array, soles: Array) -> Beneath:
        """For the trunk's place `[size, 3]` and axes `[size, 3, 3]`, and the soles' places."""
        return Beneath(0.0, axes[:, 2], 0.0)


class HeightField(Ground):
    """Heights `[y, x]` that are `cell` apart, about the origin. Beyond them lies the floor.

    `scale` is the robot's size, where a Go1's is 1. Robots start anywhere in the middle half.
    """

    def __init__(self, heights: np.ndarray, cell: float, stance: Stance, scale: float) -> None:
        self.heights, self.cell = np.float32(heights - heights.min()), cell
        self._shape: tuple[int, ...] = heights.shape
        self.half = (np.array(heights.shape[::-1]) - 1) * cell / 2
        self.summary = "your own, {:.3g} by {:.3g} m, and {:.3g} m high".format(
            *2 * self.half, self.heights.max()
        )
        self._grid, self._rings, self._beneath = _GRID * scale, _RINGS * scale, _BENEATH * scale
        self._fit = np.linalg.pinv(np.column_stack([np.ones(len(_BENEATH)), self._beneath])).T
        self._outside = -_SUNK * scale
        corners = np.concatenate([sole.centres[:, :2] for sole in stance.soles])
        reach = np.linalg.norm(corners, axis=1).max() + 0.1 * scale
        self._footprint = np.mgrid[-reach:reach:15j, -reach:reach:15j].reshape(2, -1).T

    def add_to(self, stance: Stance) -> None:
        spec, (rows, columns) = stance.anatomy.spec, self._shape
        floor, size = spec.geoms[stance.anatomy.floor], [*self.half, self._tallest, 1.0]
        blank = np.zeros(rows * columns)
        spec.add_hfield(name=NAME, size=size, nrow=rows, ncol=columns, userdata=blank)
        geom = spec.worldbody.add_geom(name=NAME, type=mujoco.mjtGeom.mjGEOM_HFIELD)
        geom.hfieldname, geom.pos, geom.rgba = NAME, [0, 0, stance.ground], [0.62, 0.58, 0.5, 1]
        for name in ("contype", "conaffinity", "priority", "solmix", *_PAIR_SETTINGS):
            if hasattr(floor, name):
                setattr(geom, name, getattr(floor, name))
        for pair in [x for x in spec.pairs if floor.name in (x.geomname1, x.geomname2)]:
            other = pair.geomname2 if pair.geomname1 == floor.name else pair.geomname1
            settings = {name: getattr(pair, name) for name in _PAIR_SETTINGS}
            spec.add_pair(geomname1=NAME, geomname2=other, **settings)
        floor.pos[2] += self._outside
        spec.stat.extent = stance.model.stat.extent  # which sets a camera's nearest distance

    def fill(self, model: mujoco.MjModel) -> None:
        model.hfield(NAME).data[:] = self.heights / self._tallest

    def start(self, sim: Sim) -> tuple[Array, Memory]:
        return self.standing_at(sim.xp, sim.random.uniform(-0.5, 0.5, (2,)) * self.half), {}

    def standing_at(self, xp: ModuleType, place: Array) -> Array:
        """`place` with the height at which no foot is in the ground, whichever way it faces."""
        highest = self.at(xp, place[:, None] + self._footprint).max(1)
        return xp.concatenate([place, highest[:, None]], 1)

    def at(self, xp: ModuleType, points: Array) -> Array:
        """The height at points `[..., 2]`, on the very triangles that MuJoCo makes."""
        rows, columns = self._shape
        x, y = ((points[..., axis] + self.half[axis]) / self.cell for axis in (0, 1))
        inside = (x >= 0) & (x <= columns - 1) & (y >= 0) & (y <= rows - 1)
        column, row = xp.clip(x.astype(int), 0, columns - 2), xp.clip(y.astype(int), 0, rows - 2)
        x, y, first = x - column, y - row, row * columns + column
        table = xp.asarray(self.heights.ravel())
        near, far = table[first], table[first + columns + 1]
        side = table[first + xp.where(x > y, 1, columns)]
        height = near + (side - near) * xp.maximum(x, y) + (far - side) * xp.minimum(x, y)
        return xp.where(inside, height, self._outside)

    def beneath(self, xp: ModuleType, trunk: Array, axes: Array, soles: Array) -> Beneath:
        heading, count = _heading(xp, axes), len(self._beneath)
        points = xp.concatenate([trunk[:, None, :2] + self._beneath @ heading, soles[..., :2]], 1)
        heights = self.at(xp, points)
        plane = heights[:, :count] @ self._fit
        normal = xp.concatenate([-plane[:, None, 1:] @ heading, xp.ones((len(plane), 1, 1))], 2)
        normal = normal / xp.linalg.norm(normal, axis=2, keepdims=True)
        return Beneath(plane[:, 0], (normal @ axes)[:, 0], heights[:, count:])

    def scan(self, xp: ModuleType, trunk: Array, axes: Array, soles: Array) -> Array:
        """How far the ground at the scan's points lies above the trunk, and above each sole."""
        heading = _heading(xp, axes)
        grid = self.at(xp, trunk[:, None, :2] + self._grid @ heading) - trunk[:, 2:]
        rings = self.at(xp, soles[:, :, None, :2] + (self._rings @ heading)[:, None])
        return xp.concatenate([grid, (rings - soles[..., 2:]).reshape(len(grid), -1)], 1)

    @property
    def _tallest(self) -> float:
        return max(float(self.heights.max()), 1e-3)


def scan_mirror(feet: Swap) -> Swap:
    def images(points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points[:, None] * [1, -1] - points, axis=-1).argmin(1)

    rings = len(_GRID) + feet.source[:, None] * len(_RINGS) + images(_RINGS)
    source = np.concatenate([images(_GRID), rings.ravel()])
    return Swap(source, np.ones(len(source)))


def _heading(xp: ModuleType, axes: Array) -> Array:
    """`[size, 2, 2]`: the level directions forward and to the left, as rows."""
    yaw = xp.arctan2(axes[:, 1, 0], axes[:, 0, 0])
    cos, sin = xp.cos(yaw), xp.sin(yaw)
    return xp.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)
