"""Square patches of rough ground, built of boxes that stand on the floor. Sizes suit a Go1.

Robots start on a platform in the middle of a patch: on top of a peak, or within a crater. Every
edge is low, so that any two patches fit together.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

PATCH, CELL = 6.0, 0.05
"""The side of a patch, and of a cell of the table of heights. Steps lie between those cells."""
STEP, SLOPE, _BUMP = 0.12, np.radians(20), 0.10
"""The height of a step, the angle of a slope and the height of a bump, at a difficulty of 1."""
_TREAD, _BLOCK, _BUMP_WIDTH = 0.3, 0.5, 0.2
_EDGE, _PLATFORM = PATCH / 2, 0.6
_RIM = (_EDGE + _PLATFORM) / 2
"""How far these are from a patch's middle."""
_BURIED = 0.2
"""How far a box reaches below the floor, so that a foot that sinks in leaves by the top."""
_QUARTER_TURN = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])

Top = np.ndarray
"""`[3, 3]`: a box's upper face, as its centre and the ways from there to two of its sides."""


def _top(corner: tuple[float, ...], along: tuple[float, ...], across: tuple[float, ...]) -> Top:
    """From one corner, and the two sides that leave it."""
    halves = np.array([along, across]) / 2
    return np.vstack([corner + halves.sum(0), halves])


def _all_round(top: Top) -> list[Top]:
    return [top @ np.linalg.matrix_power(_QUARTER_TURN, turns) for turns in range(4)]


def _flanks(summit: float, rise: float) -> Iterator[Top]:
    """Slopes from a square summit to the patch's edge.

    Each is a trapezoid, which takes three boxes: one beneath the summit, and one along each hip.
    """
    run = _EDGE - summit
    down, height = np.array([run, 0, -run * rise]), run * rise
    yield from _all_round(_top((summit, -summit, height), (*down,), (0, 2 * summit, 0)))
    for side in (-1, 1):
        hip = down + np.array([0, side * run, 0])
        inward = down - hip * (down @ hip) / (hip @ hip)
        yield from _all_round(_top((summit, side * summit, height), (*hip,), (*inward,)))


def _square(half: float, height: float) -> Top:
    return _top((-half, -half, height), (2 * half, 0, 0), (0, 2 * half, 0))


def _slope_up(difficulty: float, _: np.random.Generator) -> Iterator[Top]:
    rise, run = np.tan(SLOPE * difficulty), _RIM - _PLATFORM
    yield from _all_round(_top((_PLATFORM, -_RIM, 0), (run, 0, run * rise), (0, 2 * _RIM, 0)))
    yield from _flanks(_RIM, rise)


def _slope_down(difficulty: float, _: np.random.Generator) -> Iterator[Top]:
    rise = np.tan(SLOPE * difficulty)
    yield _square(_PLATFORM, (_EDGE - _PLATFORM) * rise)
    yield from _flanks(_PLATFORM, rise)


def _stairs_up(difficulty: float, _: np.random.Generator) -> Iterator[Top]:
    for count, inset in enumerate(np.arange(_TREAD / 2, _RIM - _PLATFORM, _TREAD), 1):
        inner, outer, height = _PLATFORM + inset, _EDGE - inset, count * STEP * difficulty
        side = _top((inner, -inner, height), (outer - inner, 0, 0), (0, inner + outer, 0))
        yield from _all_round(side)


def _stairs_down(difficulty: float, _: np.random.Generator) -> Iterator[Top]:
    for count, inset in enumerate(np.arange(_TREAD / 2, _EDGE - _PLATFORM, _TREAD), 1):
        yield _square(_EDGE - inset, count * STEP * difficulty)


def _bumps(difficulty: float, random: np.random.Generator) -> Iterator[Top]:
    """Ridges that cross."""
    for turn in (np.eye(3), _QUARTER_TURN):
        knots = np.pad(random.uniform(0, _BUMP * difficulty, round(PATCH / _BUMP_WIDTH) - 1), 1)
        for index, (near, far) in enumerate(itertools.pairwise(knots)):
            corner = (index * _BUMP_WIDTH - _EDGE, -_EDGE, near)
            yield _top(corner, (_BUMP_WIDTH, 0, far - near), (0, PATCH, 0)) @ turn


def _blocks(difficulty: float, random: np.random.Generator) -> Iterator[Top]:
    for x, y in itertools.product(np.arange(-_EDGE, _EDGE, _BLOCK), repeat=2):
        yield _top((x, y, random.uniform(0, STEP * difficulty)), (_BLOCK, 0, 0), (0, _BLOCK, 0))


KINDS: dict[str, Callable[[float, np.random.Generator], Iterator[Top]]] = {
    kind.__name__[1:]: kind
    for kind in (_slope_up, _slope_down, _stairs_up, _stairs_down, _bumps, _blocks)
}


class Patches:
    """A column of patches for each kind and a row for each difficulty, from the origin onward.

    Attributes:
        pos, axes, size: Each box's centre, its axes as rows, and its half sides.
        planes: `[y, x, 3]`: the height in the middle of each cell, and its slopes along x and y.
    """

    def __init__(self, kinds: tuple[str, ...], difficulties: tuple[float, ...], seed: int) -> None:
        random, tops = np.random.default_rng(seed), []
        for (y, level), (x, kind) in itertools.product(enumerate(difficulties), enumerate(kinds)):
            middle = np.outer([1, 0, 0], [x + 0.5, y + 0.5, 0]) * PATCH
            tops += [top + middle for top in KINDS[kind](level, random) if level]
        centres, sides = np.split(np.reshape(tops, (-1, 3, 3)), [1], axis=1)
        normals = np.cross(sides[:, :1], sides[:, 1:])
        normals /= np.linalg.norm(normals, axis=2, keepdims=True) * np.sign(normals[..., 2:])
        halves = np.concatenate([sides, normals * (centres[..., 2:] + _BURIED) / 2], 1)
        halves[:, 1] *= np.sign(np.linalg.det(halves))[:, None]
        self.pos, self.size = centres[:, 0] - halves[:, 2], np.linalg.norm(halves, axis=2)
        self.axes = halves / self.size[..., None]

        cells = round(PATCH / CELL)
        self.planes = np.zeros((len(difficulties) * cells, len(kinds) * cells, 3), np.float32)
        for top, normal in zip(tops, normals[:, 0], strict=True):
            self._raise_to(top, -normal[:2] / normal[2])

    def surface(self) -> tuple[np.ndarray, np.ndarray]:
        """The vertices and the triangles of all the boxes. Each face has corners of its own."""
        square = np.array([[-1, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]])
        corners = np.concatenate([square, *_all_round(np.roll(square, 1, 1))])
        vertices = self.pos[:, None] + (corners * self.size[:, None]) @ self.axes
        firsts = np.arange(0, vertices.size // 3, 4)[:, None, None]
        return vertices.reshape(-1, 3), (firsts + np.array([[0, 1, 2], [0, 2, 3]])).reshape(-1, 3)

    def _raise_to(self, top: Top, slopes: np.ndarray) -> None:
        centre, sides = top[0, :2], top[1:, :2]
        ends = np.rint((centre + [[-1], [1]] * np.abs(sides).sum(0)) / CELL).astype(int)
        low, high = ends.clip(0, self.planes.shape[1::-1])
        x, y = np.meshgrid(*map(np.arange, low, high))
        offsets = (np.stack([x, y], 2) + 0.5) * CELL - centre
        heights, known = top[0, 2] + offsets @ slopes, self.planes[y, x, 0]
        covers = (np.abs(offsets @ np.linalg.inv(sides)) < 1 + 1e-6).all(2) & (heights > known)
        x, y = x[covers], y[covers]
        self.planes[y, x, 0], self.planes[y, x, 1:] = heights[covers], slopes


patches = functools.lru_cache(2)(Patches)
