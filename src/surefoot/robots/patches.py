"""The shapes of rough ground. Lengths are in metres for a Go1, and are scaled for other robots."""

from collections.abc import Callable, Sequence

import numpy as np

CELL, PATCH = 0.05, 6.0
"""The distance between heights, and the side of a patch."""
STEP, SLOPE, BUMP = 0.12, np.radians(20), 0.10
"""At a difficulty of 1."""
_TREAD, _PLATFORM, _BLOCK, _BUMP_WIDTH = 0.3, 0.6, 0.5, 0.2

_CELLS = round(PATCH / CELL)
_ALONG = np.arange(_CELLS) * CELL
_FROM_MIDDLE = np.maximum.outer(*[np.abs(_ALONG - PATCH / 2)] * 2)
_TO_EDGE = PATCH / 2 - _FROM_MIDDLE
_PEAK = np.minimum(_TO_EDGE, PATCH / 2 - _PLATFORM)
_CRATER = np.minimum(_TO_EDGE, np.maximum(_FROM_MIDDLE - _PLATFORM, 0))
"""How far each point is from the low ground. Robots start on a platform in the middle: on top of a
peak, or within a crater. Every edge is low, so that any two patches fit together."""

Shape = Callable[[float, np.random.Generator], np.ndarray]


def _slope(distance: np.ndarray) -> Shape:
    return lambda difficulty, _: np.tan(SLOPE * difficulty) * distance


def _stairs(distance: np.ndarray) -> Shape:
    return lambda difficulty, _: STEP * difficulty * np.floor(distance / _TREAD + 0.501)


def _bumps(difficulty: float, random: np.random.Generator) -> np.ndarray:
    knots = np.arange(round(PATCH / _BUMP_WIDTH) + 1) * _BUMP_WIDTH
    blend = np.maximum(1 - np.abs(_ALONG[:, None] - knots) / _BUMP_WIDTH, 0)
    return blend @ random.uniform(0, BUMP * difficulty, (len(knots), len(knots))) @ blend.T


def _blocks(difficulty: float, random: np.random.Generator) -> np.ndarray:
    tops = random.uniform(0, STEP * difficulty, [round(PATCH / _BLOCK)] * 2)
    return np.kron(tops, np.ones([round(_BLOCK / CELL)] * 2))


KINDS: dict[str, Shape] = {
    "slope_up": _slope(_CRATER),
    "slope_down": _slope(_PEAK),
    "stairs_up": _stairs(_CRATER),
    "stairs_down": _stairs(_PEAK),
    "bumps": _bumps,
    "blocks": _blocks,
}


def field(kinds: Sequence[str], difficulties: Sequence[float], seed: int) -> np.ndarray:
    """Heights `[y, x]`, with a column of patches for each kind and a row for each difficulty."""
    random = np.random.default_rng(seed)
    patches = [[KINDS[kind](level, random) for kind in kinds] for level in difficulties]
    return np.pad(np.block(patches), (0, 1))
