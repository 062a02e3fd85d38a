"""Independent random streams from one seed."""

import contextlib
import random
import secrets
import zlib
from collections.abc import Iterator

import numpy as np

from surefoot.core.settings import whole_number


def resolve(seed: int | None) -> int:
    """The user's seed, checked, or a fresh one."""
    return secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)


def derive(seed: int, purpose: str, rank: int = 0) -> int:
    """A 31-bit seed that is unrelated to that of any other seed, purpose or rank."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), rank))
    return int(sequence.generate_state(1)[0]) >> 1


def slot_seeds(seed: int, count: int, rank: int = 0) -> np.ndarray:
    """One seed a slot. Unlike `seed + slot`, runs 0 and 1 do not share all but one of them."""
    return (derive(seed, "slots", rank) + np.arange(count)) % 2**31


@contextlib.contextmanager
def separate_generators(seed: int) -> Iterator[None]:
    """An env may draw from the process's own generators. Those draws must not move training's."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
