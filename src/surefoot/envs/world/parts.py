"""A world as JSON values: named parts, each a summary that survives a change of CPU."""

import functools
import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    digest: str
    """Of its text and its shapes, which must be equal."""
    slack: float
    sums: list[float]
    """Weighted sums of its numbers, which may differ by the slack."""


World = dict[str, Part]
"""A key is a phrase for messages, and may go on with `|` and a detail. A part that a world lacks is
unknown, and differs from nothing."""

VERSION = "version|"
"""Begins the keys of simulators' versions. A version explains a difference, but is none itself."""

_BLOCK = 4096


def summarize(values: Iterable[object], tolerance: float = 1e-5) -> Part:
    """One part, from pieces of text, numbers and numeric arrays."""
    pieces = list(values)
    outline = [x if isinstance(x, str) else getattr(x, "shape", ()) for x in pieces]
    numbers = [x for x in pieces if isinstance(x, int | float)]
    arrays = [x for x in pieces if isinstance(x, np.ndarray)]
    arrays.append(np.array(numbers, float))
    is_rounded = [x.dtype.kind == "f" for x in arrays[:-1]] + [float in map(type, numbers)]
    sums, squares = np.zeros(2), 0.0
    for array, rounded in zip(arrays, is_rounded, strict=True):
        for start in range(0, array.size, _BLOCK):
            block = array.flat[start : start + _BLOCK].astype(float)
            # Compressed, so that one huge value, such as a limit, does not hide the others.
            block = np.arcsinh(np.where(np.isfinite(block), block, _stand_ins(block)))
            sums = _TURN @ sums + _weights()[:, : len(block)] @ block
            squares += block @ block * rounded
    digest = hashlib.sha256(ascii(outline).encode()).hexdigest()[:16]
    return Part(digest, float(tolerance * squares**0.5 + 1e-9), sums.tolist())


def differences(one: World, other: World) -> list[str]:
    keys = [key for key in one if key in other and not key.startswith(VERSION)]
    return list(dict.fromkeys(x.partition("|")[0] for x in keys if not same(one[x], other[x])))


def same(one: Part, other: Part) -> bool:
    one, other = Part(*one), Part(*other)  # a file holds them as plain tuples
    slack = max(one.slack, other.slack)
    return one.digest == other.digest and np.allclose(one.sums, other.sums, rtol=0, atol=slack)


def joined(each: list[Part]) -> Part:
    """One part that is the same as another only if each of these is."""
    digest = summarize(part.digest for part in each).digest
    return Part(digest, max(part.slack for part in each), [x for part in each for x in part.sums])


def version(text: str) -> Part:
    return Part(text, 0.0, [])


def other_versions(then: World, now: World) -> str:
    """A phrase on the simulators whose versions differ. It is empty if there are none."""
    keys = [x for x in then if x.startswith(VERSION) and x in now and then[x][0] != now[x][0]]
    return ", ".join(
        f"{x.removeprefix(VERSION)} {then[x][0]}, and this is {now[x][0]}" for x in keys
    )


_TURN = np.array([[np.cos(1), -np.sin(1)], [np.sin(1), np.cos(1)]])
"""Turns the sums between blocks, so that the order of the blocks counts."""


@functools.cache
def _weights() -> np.ndarray:
    weights = np.random.RandomState(0).uniform(-1, 1, (2, _BLOCK))  # NumPy never changes this one
    return weights + np.sign(weights)


def _stand_ins(block: np.ndarray) -> np.ndarray:
    """Ordinary numbers for infinity, its negative and NaN."""
    return 0.3 + 0.4 * (block > 0) - 0.9 * (block < 0)
