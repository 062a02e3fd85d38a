"""Runs a simulator on the host by the rules of `episodes`, all in NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypedDict, TypeVar

import numpy as np
from gymnasium import Space

from surefoot.core import spaces, tree
from surefoot.core.errors import CheckpointError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import episodes
from surefoot.engines.episodes import NUMPY, EpisodeCounters, SimStep
from surefoot.engines.mujoco_slot import MujocoSlot, Result, not_on_mujoco
from surefoot.tasks.task import Array

Saved = TypeVar("Saved")


class Slots(ABC, Generic[Saved]):
    """What a host engine provides: `size` simulations, with no rules of its own about episodes.

    Seeds and actions come for every slot. Given `ids`, a method works on those slots alone and
    returns their rows. `Saved` is a tree of arrays and JSON values.
    """

    name: str
    size: int
    observation_space: Space
    action_space: Space
    dt: float | None
    first_slot = 0
    """The number that the user knows slot 0 by."""
    why_lost = ""
    """Why `load` can fail to bring an episode back, and the cure."""
    can_rest = False
    """`step` leaves the slots outside `ids` exactly as they are."""

    @abstractmethod
    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree: ...

    @abstractmethod
    def step(self, ids: Array | None, action: Tree) -> SimStep: ...

    @abstractmethod
    def render(self, slot: int) -> np.ndarray: ...

    @abstractmethod
    def call(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> list[object]: ...

    @abstractmethod
    def set_attr(self, name: str, value: object) -> None: ...

    @abstractmethod
    def changed(self) -> dict[str, bool]:
        """The attributes that `call` has changed, and whether a saved state holds each."""

    @abstractmethod
    def save(self) -> Saved: ...

    @abstractmethod
    def load(self, state: Saved, obs: Tree) -> np.ndarray:
        """Go back to a state with the observations `obs`. Returns a mask of where that failed."""

    @abstractmethod
    def close(self) -> None: ...

    def drawn(self) -> dict[str, np.ndarray]:
        """The randomized fields, `[size, ...]`."""
        return {}

    def ends_with(self, done: np.ndarray) -> np.ndarray | None:
        """Called before the slots of `done` restart. A mask of others that must restart too."""
        return None

    def check(self) -> None:
        """Report the faults that steps have left unread on a device."""

    def mujoco(self, slot: int) -> MujocoSlot:
        raise not_on_mujoco(self.name)

    def visit(self, fn: Callable[[Any], object], ids: np.ndarray) -> list[object] | None:
        """What `fn` gives for each of these slots, if they are Gymnasium envs. See `tap`."""
        return None


class RunnerState(TypedDict, Generic[Saved]):
    ledger: dict[str, Tree]
    slots: Saved


class Runner(Protocol[Saved]):
    """`Slots` with limits, restarts and statistics. It never writes to what it has returned."""

    name: str
    observation_space: Space
    action_space: Space
    dt: float | None
    why_lost: str

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None: ...
    def step(self, action: Tree) -> Step: ...
    def observe(self) -> Tree: ...
    def drawn(self) -> dict[str, np.ndarray]: ...
    def render(self, slot: int) -> np.ndarray: ...
    def on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result: ...
    def call(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> list[object]: ...
    def set_attr(self, name: str, value: object) -> None: ...
    def changed(self) -> dict[str, bool]: ...
    def visit(self, fn: Callable[[Any], object], mask: np.ndarray) -> list[object] | None: ...
    def save(self) -> RunnerState[Saved]: ...
    def close(self) -> None: ...

    def rest(self, mask: np.ndarray) -> bool:
        """Leave these slots out of the next step, unless a reset comes first. Returns False if
        that cannot be done."""

    def load(self, state: RunnerState[Saved]) -> np.ndarray:
        """Go back to a saved state. Restarts the slots where that fails, and returns their mask."""


class LocalRunner(Generic[Saved]):
    """A `Runner` of slots in this process."""

    def __init__(self, slots: Slots[Saved], limit: int | None, repeat: int) -> None:
        self.slots, self.limit, self.repeat = slots, limit, repeat
        self.name, self.why_lost = slots.name, slots.why_lost
        self.observation_space, self.action_space = slots.observation_space, slots.action_space
        self.dt = slots.dt and slots.dt * repeat
        self.render, self.drawn, self.close = slots.render, slots.drawn, slots.close
        self.call, self.set_attr, self.changed = slots.call, slots.set_attr, slots.changed
        count = np.zeros(slots.size, np.int64)
        obs = spaces.zeros(self.observation_space, slots.size)
        self.ledger = EpisodeCounters(obs, count, count, np.zeros(slots.size))
        self._moving: np.ndarray | None = None

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        ids, self._moving = mask.nonzero()[0], None
        if not len(ids):
            return

        def put(old: np.ndarray, rows: np.ndarray) -> np.ndarray:
            new = old.copy()
            new[ids] = rows
            return new

        obs = self.slots.reset(ids, seeds)
        bad = episodes.non_finite(NUMPY, obs, False)
        if bad is not False:
            raise episodes.bad_reset(self.slots.first_slot + ids[bad][0])
        self.ledger = episodes.restart(
            NUMPY, self.ledger, mask, tree.map(put, self.ledger.obs, obs)
        )

    def step(self, action: Tree) -> Step:
        def simulate(_: None, live: np.ndarray | None) -> tuple[None, SimStep]:
            if live is None:
                return None, self.slots.step(None, action)
            ids = live.nonzero()[0]
            return None, self._spread(self.slots.step(ids, action), ids)

        if self._moving is None:
            _, ended, result = episodes.advance(
                NUMPY, simulate, None, self.ledger, self.limit, self.repeat
            )
        else:
            ended, result = self._advance_some(simulate, self._moving)
        self.ledger = ended
        done = result.terminated | result.truncated
        if NUMPY.maybe(done):
            if (others := self.slots.ends_with(done)) is not None:
                result, done = result._replace(truncated=result.truncated | others), done | others
            self.reset(None, done)
        return episodes.report(result, done, ended, self.ledger.obs)

    def rest(self, mask: np.ndarray) -> bool:
        self._moving = ~mask if self.slots.can_rest else None
        return self.slots.can_rest

    def visit(self, fn: Callable[[Any], object], mask: np.ndarray) -> list[object] | None:
        return self.slots.visit(fn, mask.nonzero()[0])

    def on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result:
        return fn(self.slots.mujoco(slot))

    def observe(self) -> Tree:
        return self.ledger.obs

    def save(self) -> RunnerState[Saved]:
        return {"ledger": self.ledger._asdict(), "slots": self.slots.save()}

    def load(self, state: RunnerState[Saved]) -> np.ndarray:
        require_fit(self.name, self.ledger._asdict(), state["ledger"])
        self.ledger = self._restored(EpisodeCounters(**state["ledger"]))
        lost = self.slots.load(state["slots"], self.ledger.obs)
        if lost.any():
            self.reset(None, lost)
        return lost

    def _restored(self, saved: EpisodeCounters) -> EpisodeCounters:
        return tree.map(lambda _, x: x, self.ledger, saved)

    def _advance_some(
        self, simulate: episodes.Simulate, moving: np.ndarray
    ) -> tuple[EpisodeCounters, SimStep]:
        """The other slots keep their observations, earn nothing and do not end."""
        before, no, self._moving = self.ledger, np.zeros_like(moving), None
        still = SimStep(before.obs, np.zeros(len(moving), np.float32), no, no, no, {})
        if not moving.any():
            return before, still

        def simulate_some(_: None, live: np.ndarray | None) -> tuple[None, SimStep]:
            _, tick = simulate(None, moving if live is None else live & moving)
            return None, tick._replace(terminated=tick.terminated | ~moving)  # so never live

        _, ended, tick = episodes.advance(
            NUMPY, simulate_some, None, before, self.limit, self.repeat
        )
        ended, kept = episodes.select(np, moving, (ended, tick._replace(info={})), (before, still))
        return ended, kept._replace(info=tick.info)

    def _spread(self, rows: SimStep, ids: np.ndarray) -> SimStep:
        """Rows for the slots `ids`, as a whole batch that is zero elsewhere."""

        def spread(leaf: np.ndarray) -> np.ndarray:
            whole = np.zeros((self.slots.size, *leaf.shape[1:]), leaf.dtype)
            whole[ids] = leaf
            return whole

        return tree.map(spread, rows)


def require_fit(name: str, own: Tree, saved: Tree) -> None:
    """Refuse saved arrays unless they have the paths and shapes of an env's own."""
    shapes, found = ({p: np.shape(x) for p, x in tree.paths(t).items()} for t in (own, saved))
    for path in sorted(shapes.keys() | found.keys()):
        if shapes.get(path) != found.get(path):
            raise CheckpointError(
                f"This state does not fit {name}: its {path} is {found.get(path, 'missing')}, and "
                f"the env's is {shapes.get(path, 'missing')}. Build the env the same way."
            )
