"""Runs a simulator on the host by the rules of `episodes`, all in NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space
from numpy.typing import DTypeLike

from surefoot.core import spaces, tree
from surefoot.core.errors import CheckpointError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import episodes
from surefoot.engines.attributes import Attributes
from surefoot.engines.episodes import NUMPY, EpisodeCounters, SimStep
from surefoot.engines.mujoco import MujocoSlot, not_on_mujoco
from surefoot.tasks.task import Array

Result = TypeVar("Result")
OnRunner = Callable[["LocalRunner", np.ndarray], list[Result] | None]
"""A function of the runner in one process, and of that runner's part of a mask."""


class Slots(ABC):
    """What a host engine provides: `size` simulations, with no rules of its own about episodes.

    Seeds and actions come for every slot. Given `ids`, a method works on those slots alone and
    returns their rows.
    """

    name: str
    size: int
    observation_space: Space
    action_space: Space
    dt: float | None
    attributes: Sequence[Attributes]
    """Those of each slot's env, or of the one object that has all the slots."""
    first_slot = 0
    """The number that the user knows slot 0 by."""
    can_pause = False
    """Whether `step` leaves the slots outside `ids` exactly as they are."""

    @abstractmethod
    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree: ...

    @abstractmethod
    def step(self, ids: Array | None, action: Tree) -> SimStep: ...

    @abstractmethod
    def render(self, slot: int) -> np.ndarray: ...

    @abstractmethod
    def call(self, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """What a method returns, or else the attribute of that name, for each slot."""

    @abstractmethod
    def set_attr(self, name: str, value: object) -> None: ...

    @abstractmethod
    def save(self) -> Tree:
        """A tree of arrays and JSON values."""

    @abstractmethod
    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        """Go back to a state with the observations `obs`. Returns a mask of where that failed."""

    @abstractmethod
    def close(self) -> None: ...

    def drawn(self) -> dict[str, np.ndarray]:
        """The randomized fields, `[size, ...]`."""
        return {}

    def mujoco(self, slot: int) -> MujocoSlot:
        raise not_on_mujoco(self.name)

    def visit(self, fn: Callable[[Any], Result], mask: np.ndarray) -> list[Result]:
        """What `fn` gives for the `GymSlot` of each of these slots. Other engines have none."""
        return []


class LocalRunner:
    """`Slots` with limits, restarts and statistics. It never writes to what it has returned.

    A `WorkerPool` has one in each worker, and has the same methods but for `pause`.
    """

    ops = NUMPY

    def __init__(self, slots: Slots, limit: int | None, repeat: int) -> None:
        self.slots, self.limit, self.repeat = slots, limit, repeat
        self.name, self.size = slots.name, slots.size
        self.observation_space, self.action_space = slots.observation_space, slots.action_space
        self.dt = slots.dt and slots.dt * repeat
        count = np.zeros(slots.size, np.int64)
        obs = spaces.zeros(self.observation_space, slots.size)
        self.counters = EpisodeCounters(obs, count, count, np.zeros(slots.size))
        self._paused: np.ndarray | None = None

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        ids, self._paused = mask.nonzero()[0], None
        if not len(ids):
            return

        def put(old: np.ndarray, rows: np.ndarray) -> np.ndarray:
            new = old.copy()
            new[ids] = rows
            return new

        rows = self.slots.reset(ids, seeds)
        bad = episodes.non_finite(NUMPY, rows, False)
        if bad is not False:
            raise episodes.bad_reset(self.slots.first_slot + ids[bad][0])
        obs = tree.map(put, self.counters.obs, rows)
        self.counters = episodes.restart(NUMPY, self.counters, mask, obs)

    def step(self, action: Tree) -> Step:
        if self._paused is None:
            _, ended, result = episodes.advance(
                self.ops, self._simulate, action, self.counters, self.limit, self.repeat
            )
        else:
            ended, result = self._advance_some(action, ~self._paused)
        self.counters = ended
        done = result.terminated | result.truncated
        if self.ops.maybe(done):
            self.reset(None, done)
        return episodes.report(result, done, ended, self.counters.obs)

    def pause(self, mask: np.ndarray) -> bool:
        """Leave these slots out of the next step, unless a reset comes first. Returns False if
        the engine cannot."""
        self._paused = mask.copy() if self.slots.can_pause else None
        return self.slots.can_pause

    def observe(self) -> Tree:
        return self.counters.obs

    def save(self) -> Tree:
        return {"ledger": self.counters._asdict(), "slots": self.slots.save()}

    def load(self, state: Tree) -> np.ndarray:
        """Go back to a saved state. Restarts the slots where that fails, and returns their mask."""
        require_fit(self.name, self.counters._asdict(), state["ledger"])
        self.counters = self._restored(EpisodeCounters(**state["ledger"]))
        lost = self.slots.load(state["slots"], self.counters.obs)
        if lost.any():
            self.reset(None, lost)
        return lost

    def apply(self, fn: OnRunner[Result], mask: np.ndarray, grace: float = 0) -> list[Result]:
        """Run `fn` in each process that holds slots, and join the lists that it gives. A worker
        gets `grace` seconds more than its timeout."""
        return fn(self, mask) or []

    def close(self) -> None:
        self.slots.close()

    def _simulate(self, action: Tree, live: Array | None) -> tuple[Tree, SimStep]:
        """The slots keep their own state, so all that `episodes.advance` carries is the action."""
        if live is None:
            return action, self.slots.step(None, action)
        return action, spread(self.slots.step(live.nonzero()[0], action), live)

    def _advance_some(self, action: Tree, moving: np.ndarray) -> tuple[EpisodeCounters, SimStep]:
        """The other slots keep their observations, earn nothing and do not end."""
        before, no, self._paused = self.counters, np.zeros_like(moving), None
        still = SimStep(before.obs, np.zeros(len(moving), np.float32), no, no, no, {})
        if not moving.any():
            return before, still

        def simulate(action: Tree, live: np.ndarray | None) -> tuple[Tree, SimStep]:
            _, result = self._simulate(action, moving if live is None else live & moving)
            # Counted as ended, the paused slots stay out of the rest of an action repeat.
            return action, result._replace(terminated=result.terminated | ~moving)

        _, ended, moved = episodes.advance(NUMPY, simulate, action, before, self.limit, self.repeat)
        ended, kept = episodes.select(np, moving, (ended, moved._replace(info={})), (before, still))
        return ended, kept._replace(info=moved.info)

    def _restored(self, saved: EpisodeCounters) -> EpisodeCounters:
        """The saved counters in the containers of ours, whose order a file need not keep."""
        return tree.map(lambda _, x: x, self.counters, saved)


def spread(rows: Tree, mask: np.ndarray) -> Tree:
    """The rows of the slots of `mask`, as a whole batch that is zero elsewhere."""

    def whole(leaf: np.ndarray) -> np.ndarray:
        batch = np.zeros((len(mask), *leaf.shape[1:]), leaf.dtype)
        batch[mask] = leaf
        return batch

    return tree.map(whole, rows)


def require_fit(name: str, own: Tree, saved: Tree) -> None:
    """Refuse saved arrays unless they have the paths and shapes of an env's own."""
    shapes, found = ({p: np.shape(x) for p, x in tree.paths(t).items()} for t in (own, saved))
    for path in sorted(shapes.keys() | found.keys()):
        if shapes.get(path) != found.get(path):
            raise CheckpointError(
                f"This state does not fit {name}: its {path} is {found.get(path, 'missing')}, and "
                f"the env's is {shapes.get(path, 'missing')}. Build the env the same way."
            )


def as_dtype(batch: np.ndarray, dtype: DTypeLike | None) -> np.ndarray:
    """Raises a `ValueError` if the conversion changes an integer."""
    if batch.dtype == dtype:
        return batch
    with np.errstate(all="ignore"):  # too large for float32 becomes infinite, and so diverged
        converted = batch.astype(dtype)
    if converted.dtype.kind != "f" and (converted != batch).any():
        raise ValueError(f"its values do not fit in {dtype}")
    return converted
