"""Runs a CPU simulator by the rules of `episodes`, all in NumPy."""

from typing import Any, Protocol

import numpy as np
from gymnasium import Space

from surefoot.core import spaces, tree
from surefoot.core.errors import SimulatorError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import episodes
from surefoot.engines.episodes import NUMPY, Ledger, Tick


class Simulator(Protocol):
    """`size` simulations. Given `ids`, a method takes and returns rows for those slots alone."""

    name: str
    size: int
    first_slot: int
    observation_space: Space
    action_space: Space
    dt: float | None

    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree: ...
    def step(self, ids: np.ndarray | None, action: Tree) -> Tick: ...
    def render(self, slot: int) -> np.ndarray: ...
    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]: ...
    def set_attr(self, name: str, value: Any) -> None: ...
    def save(self) -> Tree: ...
    def close(self) -> None: ...

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        """Go back to a state with the observations `obs`. Returns a mask of where that failed."""


class Runner:
    """A simulator with limits, restarts and statistics. It never writes to what it has returned."""

    def __init__(self, simulator: Simulator, limit: int | None, repeat: int) -> None:
        self.simulator, self.limit, self.repeat = simulator, limit, repeat
        self.name = simulator.name
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space
        self.dt = simulator.dt and simulator.dt * repeat
        self.render, self.call, self.close = simulator.render, simulator.call, simulator.close
        self.set_attr = simulator.set_attr
        count = np.zeros(simulator.size, np.int64)
        obs = spaces.zeros(self.observation_space, simulator.size)
        self.ledger = Ledger(obs, count, count, np.zeros(simulator.size))

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        ids = mask.nonzero()[0]
        if not len(ids):
            return

        def put(old: np.ndarray, rows: np.ndarray) -> np.ndarray:
            new = old.copy()
            new[ids] = rows
            return new

        obs = self.simulator.reset(ids, None if seeds is None else seeds[ids])
        bad = episodes.non_finite(NUMPY, obs, False)
        if bad is not False:
            raise SimulatorError(
                f"The reset of slot {self.simulator.first_slot + ids[bad][0]} gave an observation "
                "with NaN or infinity. Mend the env's reset."
            )
        self.ledger = episodes.restart(
            NUMPY, self.ledger, mask, tree.map(put, self.ledger.obs, obs)
        )

    def step(self, action: Tree) -> Step:
        def simulate(_: None, live: np.ndarray | None) -> tuple[None, Tick]:
            if live is None:
                return None, self.simulator.step(None, action)
            ids = live.nonzero()[0]
            result = self.simulator.step(ids, tree.map(lambda leaf: leaf[ids], action))
            return None, self._spread(result, ids)

        _, ended, result = episodes.advance(
            NUMPY, simulate, None, self.ledger, self.limit, self.repeat
        )
        self.ledger = ended
        done = result.terminated | result.truncated
        if NUMPY.maybe(done):
            self.reset(None, done)
        return episodes.report(result, done, ended, self.ledger.obs)

    def observe(self) -> Tree:
        return self.ledger.obs

    def save(self) -> Tree:
        return {"ledger": self.ledger._asdict(), "slots": self.simulator.save()}

    def load(self, state: Tree) -> np.ndarray:
        """Go back to a saved state. Restarts the slots where that fails, and returns their mask."""
        self.ledger = tree.map(lambda _, saved: saved, self.ledger, Ledger(**state["ledger"]))
        lost = self.simulator.load(state["slots"], self.ledger.obs)
        self.reset(None, lost)
        return lost

    def _spread(self, rows: Tree, ids: np.ndarray) -> Tree:
        """Rows for the slots `ids`, as a whole batch that is zero elsewhere."""

        def spread(leaf: np.ndarray) -> np.ndarray:
            whole = np.zeros((self.simulator.size, *leaf.shape[1:]), leaf.dtype)
            whole[ids] = leaf
            return whole

        return tree.map(spread, rows)
