"""The rules of an episode, written once: limits, action repeat, divergence and statistics.

These are pure functions over an array namespace. CPU engines run them on NumPy, simulators
in tensors on PyTorch, and the `jax` engine inside its jit.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, TypeVar

import numpy as np

from surefoot.core import tree
from surefoot.core.errors import SimulatorError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.tasks.task import Array

Carried = TypeVar("Carried")


class SimStep(NamedTuple):
    """What one simulator step gave, for every slot."""

    obs: Tree
    reward: Array
    terminated: Array
    truncated: Array
    diverged: Array
    """The simulator knows that it failed, though its outputs may look finite."""
    info: dict[str, Array]


class EpisodeCounters(NamedTuple):
    """Where each slot's episode stands."""

    obs: Tree
    ticks: Array
    """The simulator's steps so far, of which an action repeat takes several at a time."""
    step_count: Array
    """The env's steps so far."""
    episode_return: Array


class Ops:
    """Control flow that reads no mask, and so neither waits for a device nor stops a trace."""

    xp: ModuleType

    def maybe(self, mask: Array) -> bool:
        """False only if no entry is set."""
        return True

    def surely(self, mask: Array) -> bool:
        """True only if every entry is set."""
        return False

    def is_float(self, values: Array) -> bool:
        return values.dtype.kind == "f"

    def repeat(self, times: int, body: Callable[[Carried], Carried], carry: Carried) -> Carried:
        for _ in range(times):
            carry = body(carry)
        return carry


class NumpyOps(Ops):
    """On the host, a mask can be read to skip work."""

    xp = np

    def maybe(self, mask: Array) -> bool:
        return b"\1" in mask.tobytes()  # on a small batch, several times quicker than any()

    def surely(self, mask: Array) -> bool:
        return b"\0" not in mask.tobytes()


NUMPY: Ops = NumpyOps()

Simulate = Callable[[Carried, Array | None], tuple[Carried, SimStep]]
"""Steps a state. Slots outside the mask have ended: what it gives for them is ignored."""


def advance(
    ops: Ops,
    simulate: Simulate[Carried],
    state: Carried,
    counters: EpisodeCounters,
    limit: int | None,
    repeat: int,
) -> tuple[Carried, EpisodeCounters, SimStep]:
    """One env step up to, but without, the restart of the slots that it ends."""
    xp = ops.xp

    def simulate_once(
        state: Carried, last_obs: Tree, ticks: Array, live: Array | None
    ) -> tuple[Carried, SimStep]:
        state, result = simulate(state, live)
        if limit is not None and ops.maybe(over := ticks >= limit):
            result = SimStep(*result[:3], result.truncated | over, *result[4:])
        return state, _contain(ops, result, last_obs)

    def again(carry: tuple[Carried, Array, SimStep]) -> tuple[Carried, Array, SimStep]:
        state, ticks, so_far = carry
        live = ~(so_far.terminated | so_far.truncated)
        if not ops.maybe(live):
            return carry
        ticks = ticks + live
        state, new = simulate_once(state, so_far.obs, ticks, live)
        new = new._replace(reward=xp.where(new.diverged, 0, so_far.reward + new.reward))
        merged = select(xp, live, new._replace(info={}), so_far._replace(info={}))
        return state, ticks, merged._replace(info=_latest_info(xp, so_far, new, live))

    ticks = counters.ticks + 1
    state, result = simulate_once(state, counters.obs, ticks, None)
    if repeat > 1:
        state, ticks, result = ops.repeat(repeat - 1, again, (state, ticks, result))
    count = counters.step_count + 1 if repeat > 1 else ticks
    return (
        state,
        EpisodeCounters(result.obs, ticks, count, counters.episode_return + result.reward),
        result,
    )


def restart(ops: Ops, counters: EpisodeCounters, mask: Array, obs: Tree) -> EpisodeCounters:
    """The counters with new episodes in the slots of `mask`. `obs` is every slot's from now on."""
    return EpisodeCounters(obs, *[ops.xp.where(mask, 0, column) for column in counters[1:]])


def bad_reset(slot: object) -> SimulatorError:
    return SimulatorError(
        f"The reset of slot {slot} gave an observation with NaN or infinity. Mend the env's reset."
    )


def report(result: SimStep, done: Array, ended: EpisodeCounters, next_obs: Tree) -> Step:
    """The step as the user sees it, from the counters before any restart."""
    info = {
        "step_count": ended.step_count,
        "episode_return": ended.episode_return,
        "diverged": result.diverged,
        **result.info,
    }
    return Step(
        next_obs, result.obs, result.reward, result.terminated, result.truncated, done, info
    )


def select(xp: ModuleType, mask: Array, chosen: Tree, other: Tree) -> Tree:
    """Rows of `chosen` where `mask` is set, else rows of `other`. `xp` may be PyTorch too."""
    return tree.map(lambda a, b: xp.where(per_row(mask, a), a, b), chosen, other)


def per_row(mask: Array, like: Array) -> Array:
    """`mask`, shaped to broadcast over the trailing axes of `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


def non_finite(ops: Ops, values: Tree, found: Array) -> Array:
    """`found`, with the slots added in which a leaf of `values` holds NaN or infinity."""
    for leaf in tree.leaves(values):
        if ops.is_float(leaf) and not ops.surely(finite := ops.xp.isfinite(leaf)):
            found = found | ~finite.all(axis=tuple(range(1, leaf.ndim)))
    return found


def _latest_info(xp: ModuleType, so_far: SimStep, new: SimStep, live: Array) -> dict[str, Array]:
    """Each entry as it was last reported within an action repeat. A divergence blanks them all."""
    columns = infos.align(xp, [new.info, so_far.info], [live, live])
    newest = {key: pair[0] for key, pair in columns.items()}
    latest = {}
    for key, pair in columns.items():
        mask = infos.reported(newest, key)
        latest[key] = select(xp, live if mask is None else live & (mask | new.diverged), *pair)
    return latest


def _contain(ops: Ops, result: SimStep, last_obs: Tree) -> SimStep:
    """End each diverged episode as truncated, with no reward, on its last finite observation."""
    xp = ops.xp
    diverged = non_finite(ops, result.reward, non_finite(ops, result.obs, result.diverged))
    if not ops.maybe(diverged):
        return result
    blank = tree.map(xp.zeros_like, result.info)
    return SimStep(
        obs=select(xp, diverged, last_obs, result.obs),
        reward=xp.where(diverged, 0, result.reward),
        terminated=result.terminated & ~diverged,
        truncated=result.truncated | diverged,
        diverged=diverged,
        info=select(xp, diverged, blank, result.info),
    )
