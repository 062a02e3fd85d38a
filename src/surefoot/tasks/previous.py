"""`sim.previous` for a task's very first reset, before the shapes of its memory are known."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.tasks.task import Memory

_SHAPES = (None, (), (1,), (2,), (3,), (4,))
"""What to try for one slot's value. None is a lone zero, which broadcasts with anything."""
_MOST_TRIES = 2000


class Guess(Mapping[str, Tree]):
    """Zeros under any key. It notes the keys that are read."""

    def __init__(self, size: int, shapes: Mapping[str, tuple[int, ...] | None]) -> None:
        self._size, self.shapes = size, dict(shapes)

    def __getitem__(self, key: str) -> np.ndarray:
        shape = self.shapes.setdefault(key, None)
        return np.zeros(() if shape is None else (self._size, *shape), int)

    def __iter__(self) -> Iterator[str]:
        raise TypeError("read sim.previous by key, since it has none before the first reset")

    def __len__(self) -> int:
        return len(list(self))


def first_memory(size: int, reset: Callable[[Guess], Memory]) -> tuple[Memory, list[str]]:
    """What `reset` gives for the first guess that it can work with, and the keys that it reads."""
    keys: list[str] = []
    errors: list[ConfigError] = []
    guesses = itertools.product(_SHAPES, repeat=0)
    while len(errors) < _MOST_TRIES and (shapes := next(guesses, None)) is not None:
        guess = Guess(size, dict(zip(keys, shapes, strict=True)))
        try:
            return reset(guess), list(guess.shapes)
        except ConfigError as error:
            errors.append(error)
        if len(guess.shapes) > len(keys):
            keys, guesses = list(guess.shapes), itertools.product(_SHAPES, repeat=len(guess.shapes))
    if not keys:
        raise errors[0]
    raise ConfigError(
        f"{errors[0]} At that trial sim.previous held zeros of a guessed shape, since the memory's "
        "are not known before reset has run. Use its entries whole, as arrays."
    ) from errors[0]
