"""The ground beneath a robot: a field of heights with a curriculum.

Lengths here are in metres for a Go1, and are multiplied by `scale` for another robot.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

import mujoco
import numpy as np

from surefoot import Array, ConfigError, Memory, Sim, TooLargeError, read_setting
from surefoot.robots.ground import Ground, GroundBeneath
from surefoot.robots.patches import CELL, KINDS, PATCH, SLOPE, STEP, patches
from surefoot.robots.reading import Reading, squares
from surefoot.robots.stance import Stance
from surefoot.robots.symmetry import Permutation

Terrain: TypeAlias = str | os.PathLike[str] | np.ndarray | Sequence[Sequence[float]]

_NAME = "surefoot_terrain"
_COLOUR = (0.62, 0.58, 0.5, 1)
_GEOM = mujoco.mjtGeom
_FLOOR_DROP = 0.03
"""The floor is lowered by this, so that a soft foot on the lowest ground does not reach it."""
_CONTACT = ("condim", "friction", "solref", "solimp", "margin", "gap")
_PAIRED = 1 << 30
"""The `contype` of the geoms that the file pairs with its floor."""
_CLIMBABLE_STEP, _HIGHEST_WALL, _ABSURD_STEP = 0.25, 3, 100
_MOST_HEIGHTS = 10**8

_TRUNK_SCAN = np.mgrid[-0.4:0.61:0.2, -0.4:0.41:0.2].reshape(2, -1).T.round(2)
"""The points (forward, left) that are scanned about the trunk."""
_ANGLES = np.arange(8) * np.pi / 4
_RING = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)
_FOOT_SCAN = np.concatenate([[[0, 0]], 0.08 * _RING, 0.18 * _RING])
"""The points that are scanned about each foot."""
_PLANE_POINTS = np.mgrid[-0.2:0.21:0.1, -0.15:0.16:0.1].reshape(2, -1).T
"""The points to which the plane beneath the trunk is fitted."""

_HARDEST_ROW, _COLUMNS = 6, 6
"""Row 0 of rough ground is flat. Robots start in this many of its columns."""
_START_SCATTER = 0.15


class Uneven(Ground, ABC):
    """Ground that a robot scans. `scale` is the robot's size, where a Go1's is 1."""

    def __init__(self, stance: Stance, scale: float) -> None:
        self._trunk_scan, self._foot_scan = _TRUNK_SCAN * scale, _FOOT_SCAN * scale
        self._plane_points = points = _PLANE_POINTS * scale
        self._plane_fit = np.linalg.pinv(np.column_stack([np.ones(len(points)), points])).T
        corners = np.concatenate([sole.centres[:, :2] for sole in stance.soles])
        reach = np.linalg.norm(corners, axis=1).max() + 0.1 * scale
        self._footprint = np.mgrid[-reach:reach:15j, -reach:reach:15j].reshape(2, -1).T

    @abstractmethod
    def height_at(self, xp: ModuleType, points: Array) -> Array:
        """The height at points `[..., 2]`."""

    def _standing_at(self, xp: ModuleType, place: Array) -> Array:
        """`place` with the height at which no foot is in the ground, whichever way it faces."""
        highest = self.height_at(xp, place[:, None] + self._footprint).max(1)
        return xp.concatenate([place, highest[:, None]], 1)

    def beneath(self, xp: ModuleType, trunk: Array, axes: Array, soles: Array) -> GroundBeneath:
        heading, count = _heading(xp, axes), len(self._plane_points)
        around = trunk[:, None, :2] + self._plane_points @ heading
        heights = self.height_at(xp, xp.concatenate([around, soles[..., :2]], 1))
        plane = heights[:, :count] @ self._plane_fit
        normal = xp.concatenate([-plane[:, None, 1:] @ heading, xp.ones((len(plane), 1, 1))], 2)
        normal = normal / xp.linalg.norm(normal, axis=2, keepdims=True)
        return GroundBeneath(plane[:, 0], (normal @ axes)[:, 0], heights[:, count:])

    def scan(self, xp: ModuleType, trunk: Array, axes: Array, soles: Array) -> Array:
        """How far the ground at the scan's points lies above the trunk, and above each sole."""
        heading = _heading(xp, axes)
        grid = self.height_at(xp, trunk[:, None, :2] + self._trunk_scan @ heading) - trunk[:, 2:]
        rings = self.height_at(xp, soles[:, :, None, :2] + (self._foot_scan @ heading)[:, None])
        return xp.concatenate([grid, (rings - soles[..., 2:]).reshape(len(grid), -1)], 1)


class HeightField(Uneven):
    """Heights `[y, x]` that are `cell` apart, about the origin. Beyond them lies the floor.

    Robots start anywhere in the middle half.
    """

    def __init__(self, heights: np.ndarray, cell: float, stance: Stance, scale: float) -> None:
        super().__init__(stance, scale)
        self.heights, self.cell = (heights - heights.min()).astype(np.float32), cell
        self._max_height, self._outside = max(float(self.heights.max()), 1e-3), -_FLOOR_DROP * scale
        self.half = (np.array(heights.shape[::-1]) - 1) * cell / 2
        self.summary = "your own, {:.3g} by {:.3g} m, and {:.3g} m high".format(
            *2 * self.half, self.heights.max()
        )

    def add_to_spec(self, stance: Stance) -> None:
        spec, (rows, columns) = stance.anatomy.spec, self.heights.shape
        floor, size = spec.geoms[stance.survey.floor], [*self.half, self._max_height, 1.0]
        blank = np.zeros(rows * columns)
        spec.add_hfield(name=_NAME, size=size, nrow=rows, ncol=columns, userdata=blank)
        geom = spec.worldbody.add_geom(name=_NAME, type=_GEOM.mjGEOM_HFIELD, **_contact_of(floor))
        geom.hfieldname, geom.pos, geom.rgba = _NAME, [0, 0, stance.ground], _COLOUR
        for pair, other in _pairs_with(spec, floor):
            settings = {name: getattr(pair, name) for name in (*_CONTACT, "solreffriction")}
            spec.add_pair(geomname1=_NAME, geomname2=other.name, **settings)
        floor.pos[2] += self._outside
        spec.stat.extent = stance.model.stat.extent  # which sets a camera's nearest distance

    def fill_model(self, model: mujoco.MjModel) -> None:
        model.hfield(_NAME).data[:] = self.heights / self._max_height

    def start(self, sim: Sim) -> tuple[Array, Memory]:
        return self._standing_at(sim.xp, sim.random.uniform(-0.5, 0.5, (2,)) * self.half), {}

    def height_at(self, xp: ModuleType, points: Array) -> Array:
        """On the very triangles that MuJoCo makes."""
        rows, columns = self.heights.shape
        x, y = ((points[..., axis] + self.half[axis]) / self.cell for axis in (0, 1))
        inside = (x >= 0) & (x <= columns - 1) & (y >= 0) & (y <= rows - 1)
        column, row = xp.clip(x.astype(int), 0, columns - 2), xp.clip(y.astype(int), 0, rows - 2)
        x, y, first = x - column, y - row, row * columns + column
        table = xp.asarray(self.heights.ravel())
        near, far = table[first], table[first + columns + 1]
        side = table[first + xp.where(x > y, 1, columns)]
        height = near + (side - near) * xp.maximum(x, y) + (far - side) * xp.minimum(x, y)
        return xp.where(inside, height, self._outside)


class Rough(Uneven):
    """Patches in rows of rising difficulty, or else all at one `level`.

    No robot starts in the outermost patches, except in the flat row. So few walk off the field.
    """

    def __init__(
        self, kinds: Sequence[str], level: float | None, seed: int, stance: Stance, scale: float
    ) -> None:
        super().__init__(stance, scale)
        columns = tuple(kinds[column % len(kinds)] for column in range(-1, _COLUMNS + 1))
        rising = tuple(min(row / _HARDEST_ROW, 1) for row in range(_HARDEST_ROW + 2))
        self._patches = patches(columns, rising if level is None else (level,) * len(rising), seed)
        self.level, self.scale, self.patch = level, scale, scale * PATCH
        self.half = np.array([len(columns), len(rising)]) * self.patch / 2
        hardest = 1 if level is None else level
        self.summary = (
            f"{', '.join(kinds)}, {'rising to' if level is None else 'with'} steps of "
            f"{100 * scale * STEP * hardest:.3g} cm and slopes of "
            f"{np.degrees(SLOPE) * hardest:.3g} degrees"
        )

    def add_to_spec(self, stance: Stance) -> None:
        """The boxes are drawn as one mesh, which is many times quicker."""
        spec, boxes, quat = stance.anatomy.spec, self._patches, np.zeros(4)
        floor, corner = spec.geoms[stance.survey.floor], [*-self.half, stance.ground]
        contact = _contact_of(floor) | {"type": _GEOM.mjGEOM_BOX, "group": 4}
        for pair, other in _pairs_with(spec, floor):  # one for each box would be too many
            contact["conaffinity"] |= _PAIRED
            other.contype, other.priority = other.contype | _PAIRED, floor.priority + 1
            for name in _CONTACT:
                value = getattr(pair, name)
                setattr(other, name, value[1:4] if name == "friction" else value)
        for pos, axes, size in zip(boxes.pos, boxes.axes, boxes.size, strict=True):
            mujoco.mju_mat2Quat(quat, axes.T.ravel())
            place = {"pos": corner + pos * self.scale, "quat": quat, "size": size * self.scale}
            spec.worldbody.add_geom(**place, **contact)
        if len(boxes.pos):
            vertices, faces = boxes.surface()
            mesh = spec.add_mesh(name=_NAME, uservert=vertices.ravel(), userface=faces.ravel())
            mesh.scale, mesh.inertia = [self.scale] * 3, mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
            geom = spec.worldbody.add_geom(type=_GEOM.mjGEOM_MESH, contype=0, conaffinity=0)
            geom.meshname, geom.pos, geom.rgba, geom.group = _NAME, corner, _COLOUR, 0
        spec.stat.extent = stance.model.stat.extent

    def height_at(self, xp: ModuleType, points: Array) -> Array:
        """On the highest box in the middle of the cell that each point is in."""
        (rows, columns, _), table = self._patches.planes.shape, self._patches.planes.ravel()
        x, y = ((points[..., axis] + self.half[axis]) / (CELL * self.scale) for axis in (0, 1))
        column, row = xp.clip(x.astype(int), 0, columns - 1), xp.clip(y.astype(int), 0, rows - 1)
        first = 3 * (row * columns + column)
        height, along_x, along_y = (xp.asarray(table)[first + k] for k in range(3))
        height = height + CELL * (along_x * (x - column - 0.5) + along_y * (y - row - 0.5))
        return xp.where((x >= 0) & (x < columns) & (y >= 0) & (y < rows), height * self.scale, 0.0)

    def start(self, sim: Sim) -> tuple[Array, Memory]:
        """A slot's first row is one of the harder half, and after a fall it keeps its column."""
        xp, draws, zeros = sim.xp, sim.random.uniform(0, 1, (4,)), sim.xp.zeros(sim.size)
        column, row = 1 + xp.floor(draws[:, :2] * np.array([_COLUMNS, _HARDEST_ROW])).T
        if self.level is None:
            before, first = sim.previous, xp.ceil((row + _HARDEST_ROW) / 2)
            row = xp.where(before["placed"] > 0, before["next_row"], first)
            column = xp.where(before["retried"] > 0, before["retried"], column)
        middle = (xp.stack([column, row], 1) + 0.5) * self.patch - self.half
        place = self._standing_at(xp, middle + (2 * draws[:, 2:] - 1) * _START_SCATTER * self.scale)
        progress = dict.fromkeys(("reached", "asked", "covered"), zeros)
        progress |= {"placed": zeros + 1, "row": row, "next_row": row, "middle": middle}
        progress |= {"column": column, "retried": zeros}
        return place, progress

    def track_progress(
        self, memory: Memory, robot: Reading, fell: Array
    ) -> tuple[Memory, dict[str, Array]]:
        """Choose the next episode's row.

        It is a row up if this episode leaves its patch and does not fall. It is a row down if it
        falls within its patch, or covers under half of the commanded distance.
        """
        xp, row, command = robot.xp, memory["row"], robot.command[:, :2]
        if self.level is not None:
            return {}, {"terrain_level": 0 * row + self.level}
        away = xp.abs(robot.task.trunk.position(robot.sim)[:, :2] - memory["middle"]).max(1)
        speed = xp.sqrt(squares(command) + 1e-12)
        along = (robot.velocity[:, :2] * command).sum(1) / speed
        reached = xp.maximum(memory["reached"], away)
        asked, covered = memory["asked"] + speed, memory["covered"] + along
        left, slow = reached > self.patch / 2, covered < asked / 2 - 1e-2
        move = xp.where(slow | (fell & ~left), -1, left & ~fell)
        next_row = xp.clip(row + move, 0, _HARDEST_ROW)
        progress = {"reached": reached, "asked": asked, "covered": covered, "next_row": next_row}
        progress["retried"] = memory["column"] * fell
        return progress, {"terrain_level": row / _HARDEST_ROW}


def _contact_of(floor: mujoco.MjsGeom) -> dict[str, Any]:
    names = ("contype", "conaffinity", "priority", "solmix", *_CONTACT)
    return {name: getattr(floor, name) for name in names if hasattr(floor, name)}


def _pairs_with(
    spec: mujoco.MjSpec, floor: mujoco.MjsGeom
) -> list[tuple[mujoco.MjsPair, mujoco.MjsGeom]]:
    """Each `<pair>` of the floor's, and its other geom."""
    others = [(pair, {pair.geomname1, pair.geomname2} - {floor.name}) for pair in spec.pairs]
    return [(pair, spec.geom(*names)) for pair, names in others if len(names) == 1]


def make_ground(
    terrain: Terrain,
    level: float | None,
    seed: int | None,
    cell: float | None,
    stance: Stance,
    own: Ground,
) -> Ground:
    """The ground for `Joystick`'s arguments of those names. Any that would go unused is refused."""
    level = read_setting("terrain_level", level, float | None, at_least=0, at_most=1)
    seed = read_setting("terrain_seed", seed, int | None, at_least=0)
    cell = read_setting("terrain_cell", cell, float | None, above=0)
    name = terrain if isinstance(terrain, str) and not terrain.lower().endswith(".npy") else None
    if name not in (None, "flat", "rough", *KINDS):
        raise ConfigError(
            f"There is no terrain {name!r}. Choose flat, rough, {', '.join(KINDS)}, or "
            "give your own heights as an array or a .npy file."
        )
    unused = {
        "terrain_level": level if name == "flat" else None,
        "terrain_seed": seed if name in ("flat", None) else None,
        "terrain_cell": cell if name else None,
    }
    for argument, value in unused.items():
        if value is not None:
            on = f"terrain={name!r}" if name else "your own heights"
            raise ConfigError(f"{argument} has no effect on {on}. Leave it out, or change terrain.")
    if name == "flat":
        return own
    if type(own) is not Ground:
        raise ConfigError(
            "terrain is laid on a level floor, and the robot's file has other ground. Give the "
            "file of the robot alone, or leave terrain out."
        )
    scale = stance.scales.terrain
    if name is None:
        heights = _read_heights(terrain) * (1 if level is None else level)
        _require_metres(heights, cell or CELL, scale)
        return HeightField(heights, cell or CELL, stance, scale)
    return Rough([*KINDS] if name == "rough" else [name], level, seed or 0, stance, scale)


def _require_metres(heights: np.ndarray, cell: float, scale: float) -> None:
    """Ground may have walls, but not at every few steps, and not every step is a cliff."""
    steps = np.abs(np.concatenate([np.diff(heights, axis=axis).ravel() for axis in (0, 1)]))
    cure = "Give heights in metres, with no marks for missing data, and their terrain_cell."
    if steps.max() > _ABSURD_STEP * max(scale, cell):
        raise ConfigError(f"terrain has a step of {steps.max():.4g} m between neighbours. {cure}")
    steep = np.mean(steps > max(cell, _CLIMBABLE_STEP * scale))
    cliffs = np.sum(steps > _HIGHEST_WALL * max(1, scale, cell))
    if steep > 0.25 or cliffs > np.count_nonzero(steps) / 2:
        raise ConfigError(
            f"Much of terrain is too steep to stand on, with heights that span "
            f"{np.ptp(heights):.3g} m. {cure}"
        )


def _read_heights(given: Terrain) -> np.ndarray:
    try:
        stored = isinstance(given, str | os.PathLike)
        rows: Any = np.load(os.path.expanduser(given), "r") if stored else given  # type: ignore[arg-type]
        if (count := len(rows) and len(rows) * np.size(rows[0])) > _MOST_HEIGHTS:
            raise TooLargeError(
                f"terrain has {count:,} heights, and the most is {_MOST_HEIGHTS:,}. Give a smaller "
                "piece, or fewer heights with a larger terrain_cell."
            )
        heights = np.array(rows, float)
    except (OSError, ValueError, TypeError, EOFError, KeyError) as error:
        raise ConfigError(
            f"terrain cannot be read as heights ({error}). Give a 2-D array of metres, or a file "
            "that numpy.save wrote."
        ) from error
    if heights.ndim != 2 or min(heights.shape) < 2 or not np.isfinite(heights).all():
        raise ConfigError(
            "terrain's heights must be finite metres, in at least 2 rows and 2 columns. These have "
            f"the shape {heights.shape}, and {np.sum(~np.isfinite(heights))} are not finite."
        )
    return heights


def scan_mirror(feet: Permutation) -> Permutation:
    """The mirror of `Uneven.scan`, given that of the feet."""

    def images(points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points[:, None] * [1, -1] - points, axis=-1).argmin(1)

    rings = len(_TRUNK_SCAN) + feet.source[:, None] * len(_FOOT_SCAN) + images(_FOOT_SCAN)
    source = np.concatenate([images(_TRUNK_SCAN), rings.ravel()])
    return Permutation(source, np.ones(len(source)))


def _heading(xp: ModuleType, axes: Array) -> Array:
    """`[size, 2, 2]`: the level directions forward and to the left, as rows."""
    yaw = xp.arctan2(axes[:, 1, 0], axes[:, 0, 0])
    cos, sin = xp.cos(yaw), xp.sin(yaw)
    return xp.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2)
