"""Each slot's next start, drawn ahead of need, since a reset of many costs little more than one's.

A start takes its slot's random numbers in the same order either way, so no result changes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from surefoot.core import tree
from surefoot.core.tree import Tree

Draw = Callable[[np.ndarray], Tree]
"""Starts some slots of a second batch from their generators, and gives their observations."""


class Spares:
    def __init__(self, generators: Sequence[np.random.Generator]) -> None:
        self._generators = generators
        self._undrawn: dict[int, Any] = {}
        """For each slot that has a spare, the state of its generator without that."""
        self._obs: Tree = None
        self._ahead = 0

    def prepare(self, ids: np.ndarray, draw: Draw) -> None:
        """Make sure that the second batch holds these slots' starts."""
        if needed := [slot for slot in ids.tolist() if slot not in self._undrawn]:
            others = sorted(set(range(len(self._generators))) - {*self._undrawn, *needed})
            self._fill(np.sort(needed + others[: self._ahead]), draw)
            self._ahead = min(2 * self._ahead + 4, len(self._generators))  # few, if soon dropped

    def take(self, ids: np.ndarray) -> Tree:
        """Use them up. Gives their observations."""
        for slot in ids.tolist():
            del self._undrawn[slot]
        return tree.map(lambda rows: rows[ids], self._obs)

    def drop(self) -> None:
        """Leave the generators as if nothing had been drawn ahead."""
        for slot, state in self._undrawn.items():
            self._generators[slot].bit_generator.state = state
        self._undrawn, self._ahead = {}, 0

    def _fill(self, ids: np.ndarray, draw: Draw) -> None:
        states = {slot: self._generators[slot].bit_generator.state for slot in ids.tolist()}
        obs = draw(ids)
        if self._obs is None:
            self._obs = tree.map(
                lambda x: np.zeros((len(self._generators), *x.shape[1:]), x.dtype), obs
            )
        tree.map(lambda rows, new: rows.__setitem__(ids, new), self._obs, obs)
        self._undrawn |= states
