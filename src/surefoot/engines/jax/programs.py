"""The programs that the `jax` engine compiles: reset, step, and the step's gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from surefoot.bridge.dlpack import Packed
from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.engines import episodes
from surefoot.engines.episodes import Carried, EpisodeCounters, SimStep
from surefoot.engines.jax.source import State
from surefoot.engines.jax.tracing import Context, TracedSource

FAULTS = ("diverged", "bad_actions", "bad_resets")


class Carry(NamedTuple):
    """All that the engine keeps between steps. Each array but the spare is `[N, ...]`."""

    state: State
    counters: EpisodeCounters
    key: jax.Array
    started: jax.Array
    """How many episodes a slot has started. With its key, that decides the next start."""
    spare: Packed
    """That next start and its observation, drawn ahead of need, where `has_spare`."""
    has_spare: jax.Array
    faults: jax.Array
    """`[N, 3]`: counts of `FAULTS` that `check` has not read yet."""
    overflows: jax.Array
    """The bits of Warp's `OverflowType` that have ever been set."""


class JaxOps(episodes.Ops):
    xp = jnp

    def repeat(self, times: int, body: Callable[[Carried], Carried], carry: Carried) -> Carried:
        return jax.lax.scan(lambda carry, _: (body(carry), None), carry, length=times)[0]


_OPS = JaxOps()
_SLOT_AXES: Tree = (Context._make([None, 0]), 0, 0)
"""The `in_axes` of a source's reset and step: only the attributes are the same for all slots."""


class Programs:
    """Pure functions of all the slots: a traced source under the rules of an episode."""

    def __init__(self, traced: TracedSource, limit: int | None, repeat: int, on_cpu: bool) -> None:
        self.traced, self._limit, self._repeat, self._on_cpu = traced, limit, repeat, on_cpu
        self.gradient_width = sum(math.prod(traced.types[p].shape) for p in traced.differentiable)
        """`D`: how many numbers of a slot's state have a gradient."""

    def blank(self, size: int) -> Carry:
        def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((size, *like.shape), like.dtype)

        state, obs = jax.tree.map(zeros, (self.traced.types, self.traced.observation))
        count, key = jnp.zeros(size, jnp.int32), jnp.zeros((size, 2), jnp.uint32)
        counters = EpisodeCounters(obs, count, count, jnp.zeros(size, jnp.float32))
        faults = jnp.zeros((size, len(FAULTS)), jnp.int32)
        spare = Packed.of((state, obs))
        return Carry(state, counters, key, count, spare, jnp.zeros(size, bool), faults, count)

    def reset(self, context: Context, carry: Carry, mask: jax.Array, seeds: jax.Array) -> Carry:
        """Restart the slots of `mask`, with a new stream where their seed is not negative."""
        reseed = mask & (seeds >= 0)
        key = episodes.select(jnp, reseed, jax.vmap(jax.random.PRNGKey)(seeds), carry.key)
        carry = carry._replace(key=key, started=jnp.where(reseed, 0, carry.started))
        return self._restart(carry, mask, self._draw_starts(context, carry))

    def step(self, context: Context, carry: Carry, action: jax.Array) -> tuple[Carry, Packed]:
        """The next carry, and the fields of the `Step`."""
        bad_action = episodes.non_finite(_OPS, action, jnp.zeros(len(action), bool))
        state, ended, result = self._advance(context, carry.state, carry.counters, action)
        done = result.terminated | result.truncated
        faults = carry.faults.at[:, 0].add(result.diverged).at[:, 1].add(bad_action)
        overflows = carry.overflows | state.get("overflow", 0)
        carry = carry._replace(state=state, counters=ended, faults=faults, overflows=overflows)
        if self._on_cpu:
            # A reset for every slot at every step would be dear. Draw only once a slot that has
            # used its spare needs another, and then for all.
            # A start that depends on how the last episode ended cannot be drawn ahead.
            stale = (done if self.traced.carried_over else done & ~carry.has_spare).any()
            spare = jax.lax.cond(
                stale, lambda: Packed.of(self._draw_starts(context, carry)), lambda: carry.spare
            )
            carry = carry._replace(spare=spare, has_spare=carry.has_spare | stale)
            start = spare.unpacked()
        else:  # on a GPU that choice would wait for the host, which costs more than the draw
            start = self._draw_starts(context, carry)
        carry = self._restart(carry, done, start)
        return carry, Packed.of(vars(episodes.report(result, done, ended, carry.counters.obs)))

    def backward(
        self,
        context: Context,
        state: State,
        counters: EpisodeCounters,
        action: jax.Array,
        cotangents: Tree,
        count: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The gradients of a step's state and action, worked out again from its inputs.

        `cotangents` are those of the next state, as `[N, D]`, of `final_obs`'s floats and of the
        reward. `count` comes back with one added for each slot whose gradient had to be zeroed.
        """
        paths = self.traced.differentiable

        def flat(state: State) -> jax.Array:
            parts = [state[path].reshape(len(action), -1) for path in paths]
            return jnp.concatenate([jnp.zeros((len(action), 0), jnp.float32), *parts], axis=1)

        def forward(inputs: State, action: jax.Array) -> tuple[Tree, SimStep]:
            new, _, result = self._advance(context, state | inputs, counters, action)
            return (flat(new), _floats(result.obs), result.reward), result

        inputs = {path: state[path] for path in paths}
        outputs, vjp, result = jax.vjp(forward, inputs, action, has_aux=True)
        onward, of_obs, of_reward = jax.tree.map(
            lambda c, x: c.astype(x.dtype), cotangents, outputs
        )
        onward = jnp.where((result.terminated | result.truncated)[:, None], 0, onward)
        of_state, of_action = vjp((onward, of_obs, of_reward))
        gradients = flat(of_state).astype(jnp.float32), of_action
        bad = episodes.non_finite(_OPS, gradients, result.diverged)
        of_state, of_action = episodes.select(
            jnp, bad, tree.map(jnp.zeros_like, gradients), gradients
        )
        return of_state, of_action, count + (bad & ~result.diverged)

    def backward_arguments(
        self, context: Context, action: jax.ShapeDtypeStruct
    ) -> tuple[Tree, ...]:
        """Shapes and types to trace `backward` with."""
        carry = jax.eval_shape(lambda: self.blank(len(action)))
        of_state = jax.ShapeDtypeStruct((len(action), self.gradient_width), jnp.float32)
        cotangents = (of_state, _floats(carry.counters.obs), carry.counters.episode_return)
        return context, carry.state, carry.counters, action, cotangents, carry.started

    def _advance(
        self, context: Context, state: State, counters: EpisodeCounters, action: jax.Array
    ) -> tuple[State, EpisodeCounters, SimStep]:
        action = jnp.where(jnp.isfinite(action), action, 0)  # `check` reports it
        step = jax.vmap(self.traced.step, _SLOT_AXES)

        def simulate(state: State, live: jax.Array | None) -> tuple[State, SimStep]:
            return step(context, state, action)  # a slot that has ended is about to restart

        return episodes.advance(_OPS, simulate, state, counters, self._limit, self._repeat)

    def _draw_starts(self, context: Context, carry: Carry) -> tuple[State, Tree]:
        keys = jax.vmap(jax.random.fold_in)(carry.key, carry.started)
        ended = {path: carry.state[path] for path in self.traced.carried_over}
        ended = episodes.select(jnp, carry.started > 0, ended, tree.map(jnp.zeros_like, ended))
        return jax.vmap(self.traced.reset, _SLOT_AXES)(context, keys, ended)

    def _restart(self, carry: Carry, mask: jax.Array, start: tuple[State, Tree]) -> Carry:
        state, obs = start
        bad = episodes.non_finite(_OPS, obs, jnp.zeros_like(mask)) & mask
        return carry._replace(
            state=episodes.select(jnp, mask, state, carry.state),
            counters=episodes.restart(
                _OPS, carry.counters, mask, episodes.select(jnp, mask, obs, carry.counters.obs)
            ),
            started=carry.started + mask,
            has_spare=carry.has_spare & ~mask,
            faults=carry.faults.at[:, 2].add(bad),
        )


def _floats(obs: Tree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(obs) if x.dtype == jnp.float32]
