"""What the vector envs of other libraries have in common: they restart episodes by themselves."""

import weakref
from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import Space

from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, SimulatorError, warn
from surefoot.core.tree import Tree
from surefoot.engines import attributes, episodes
from surefoot.engines.episodes import NUMPY, SimStep
from surefoot.engines.runner import Slots

_IN_USE = weakref.WeakValueDictionary[int, "VectorSlots"]()
"""By the id of their source."""
_ENDS_TO_BE_SURE = 20


class VectorSlots(Slots[None]):
    """A source that has restarted a slot is not asked to again: its first observation waits here
    until the env's own rules call for it."""

    why_lost = "since a vector env cannot save its state. sf.make of the env's id or factory can."
    dt = None
    limit: int | None = None
    """The source's own, where it tells."""
    seeded = True
    """`reset` takes seeds."""
    cure: str
    """For a source that cannot reset one slot."""

    def __init__(self, source: Any, observation_space: Space, action_space: Space) -> None:
        self.source, self.name, self.size = source, type(source).__name__, int(source.num_envs)
        if id(source) in _IN_USE:
            raise ConfigError(f"This {self.name} already belongs to an env. Build another.")
        self.observation_space = spaces.as_delivered(observation_space)
        self.action_space = action_space
        self._spaces = spaces.as_tree(self.observation_space)
        self._obs = spaces.zeros(self.observation_space, self.size)
        """Where the source's slots stand."""
        self._fresh = np.zeros(self.size, bool)
        """Those that the source has restarted, and the env has not."""
        self._no, self._said = np.zeros(self.size, bool), set[str]()
        self._overwritten: int | None = 0
        """The ends so far whose final observation was the next first. None once one was not."""
        _IN_USE[id(source)] = self

    @abstractmethod
    def _reset_all(self, seeds: np.ndarray | None) -> Tree: ...

    @abstractmethod
    def _reset_some(self, mask: np.ndarray, seeds: np.ndarray | None) -> Tree | None:
        """The observations of the slots of `mask`. None if it cannot leave the others alone, and
        then it may have restarted any."""

    @abstractmethod
    def _picture(self, slot: int) -> object: ...

    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree:
        mask = np.zeros(self.size, bool)
        mask[ids] = True
        if not self._restart(mask if seeds is not None else mask & ~self._fresh, seeds, mask):
            raise ConfigError(
                f"{self.name} cannot reset some slots and leave the others, as a masked reset, a "
                f"TimeLimit transform and stagger_steps need. {self.cure}"
            )
        self._fresh[ids] = False
        return tree.map(lambda x: x[ids], self._obs)

    def ends_with(self, done: np.ndarray) -> np.ndarray | None:
        if self._restart(done & ~self._fresh, None, done):
            return None
        self._say_once(
            f"{self.name} cannot reset one slot, so when an episode ends that it does not restart "
            f"at once, all the others are truncated. That shortens episodes. {self.cure}"
        )
        return ~done

    def render(self, slot: int) -> np.ndarray:
        if self.source.render_mode != "rgb_array":
            raise ConfigError(f"To draw this {self.name}, build it with render_mode='rgb_array'.")
        return np.array(self._picture(slot), np.uint8)

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        value = attributes.attribute(self.source, name)
        return [value(*args, **kwargs) if callable(value) else value] * self.size

    def set_attr(self, name: str, value: object) -> None:
        attributes.attribute(self.source, name)
        setattr(self.source, name, value)

    def changed(self) -> dict[str, bool]:
        return {}

    def save(self) -> None:
        return None

    def load(self, state: None, obs: Tree) -> np.ndarray:
        self._fresh[:] = False
        return ~self._no

    def close(self) -> None:
        del _IN_USE[id(self.source)]
        self.source.close()

    def _restart(self, mask: np.ndarray, seeds: np.ndarray | None, ending: np.ndarray) -> bool:
        """Returns False if slots outside `ending` had to be restarted with those of `mask`."""
        if not NUMPY.maybe(mask):
            return True
        rows = None if NUMPY.surely(mask) else self._reset_some(mask, seeds)
        if rows is None:
            self._obs, self._fresh = self._observation(self._reset_all(seeds)), ~self._no
            return NUMPY.surely(ending)
        self._obs = self._with_rows(mask, rows)
        self._fresh |= mask
        return True

    def _tick(self, obs: Tree, reward: Any, terminated: Any, truncated: Any, info: Tree) -> SimStep:
        """For a step of all slots, after which the source stands at `obs`."""
        self._obs = self._observation(obs)
        flags = (host.to_host(x).astype(bool, copy=False) for x in (terminated, truncated))
        with np.errstate(over="ignore"):  # too large for float32 becomes infinite, and so diverged
            reward = host.to_host(reward).astype(np.float32, copy=False)
        return SimStep(self._obs, reward, next(flags), next(flags), self._no.copy(), info)

    def _restarted(self, tick: SimStep, finals: list[Tree | None], before: Tree) -> SimStep:
        """For a step within which the source has restarted the slots that ended. `finals` are the
        last observations of those."""
        self._fresh = done = tick.terminated | tick.truncated
        if any(final is None for final in finals):
            self._say_once(
                f"{self.name} gives no final observation, so the one before stands in for it. "
                "Values at a time limit are then a step out of date."
            )
            return tick._replace(obs=episodes.select(np, done, before, tick.obs))
        final = self._with_rows(done, self._stacked(finals))
        if self._overwritten is not None:
            self._watch_for_overwriting(done, before, final)
        return tick._replace(obs=final)

    def _watch_for_overwriting(self, done: np.ndarray, before: Tree, final: Tree) -> None:
        """These sources keep the very array that an env's last step gave, and then reset it."""
        if not _same_rows(done, final, self._obs):
            self._overwritten = None
        elif not _same_rows(done, final, before):
            self._overwritten = (self._overwritten or 0) + 1
        if self._overwritten == _ENDS_TO_BE_SURE:
            self._say_once(
                f"Every final observation of {self.name} equals the next episode's first. Its envs "
                "seem to reuse one array, which their reset overwrites. Have them return a copy."
            )

    def _with_rows(self, mask: np.ndarray, rows: Tree) -> Tree:
        obs = tree.map(np.copy, self._obs)
        tree.map(lambda x, new: x.__setitem__(mask, new), obs, self._observation(rows, mask.sum()))
        return obs

    def _stacked(self, observations: list[Tree]) -> Tree:
        def stack(_: Space, *rows: Any) -> np.ndarray:
            return np.stack([host.to_host(x) for x in rows])

        return tree.map(stack, self._spaces, *observations)

    def _observation(self, obs: Tree, rows: int | None = None) -> Tree:
        """A copy, since sources reuse their buffers."""

        def convert(space: Any, value: Any) -> np.ndarray:
            array = value if type(value) is np.ndarray else host.to_host(value)
            if array.shape != (expected := (rows or self.size, *space.shape)):
                raise SimulatorError(
                    f"{self.name} gave an observation of shape {array.shape}, where its space "
                    f"calls for {expected}. Mend the one or the other."
                )
            return array.astype(space.dtype)

        with np.errstate(over="ignore"):
            return tree.map(convert, self._spaces, obs)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


def _same_rows(mask: np.ndarray, a: Tree, b: Tree) -> bool:
    return all(tree.leaves(tree.map(lambda x, y: np.array_equal(x[mask], y[mask]), a, b)))
