"""The jitted programs of the `jax` engine: reset, step, and the step's gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from surefoot.bridge.packing import Packed
from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.engines import episodes
from surefoot.engines.episodes import Carried, Ledger, Tick
from surefoot.engines.jax.tracing import Context, State, Traced

FAULTS = ("diverged", "bad_actions", "bad_resets")


class Carry(NamedTuple):
    """All that the engine keeps between steps. Each array but the spare is `[N, ...]`."""

    state: State
    ledger: Ledger
    key: jax.Array
    started: jax.Array
    """How many episodes a slot has started. With its key, that decides the next start."""
    spare: Packed
    """That next start and its observation, drawn ahead of need, where `has_spare`."""
    has_spare: jax.Array
    faults: jax.Array
    """`[N, 3]`: counts of `FAULTS` that `check` has not read yet."""
    overflows: jax.Array
    """The bits of Warp's `Overflow` that have ever been set."""


class JaxOps(episodes.Ops):
    xp = jnp

    def maybe(self, mask: jax.Array) -> bool:
        return True

    def surely(self, mask: jax.Array) -> bool:
        return False

    def cleared(self, column: jax.Array, mask: jax.Array) -> jax.Array:
        return jnp.where(mask, 0, column)

    def repeat(self, times: int, body: Callable[[Carried], Carried], carry: Carried) -> Carried:
        return jax.lax.scan(lambda carry, _: (body(carry), None), carry, length=times)[0]


_OPS = JaxOps()


class Programs:
    def __init__(self, traced: Traced, limit: int | None, repeat: int, on_cpu: bool) -> None:
        self.traced, self._limit, self._repeat, self._on_cpu = traced, limit, repeat, on_cpu

    def blank(self, size: int) -> Carry:
        def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((size, *like.shape), like.dtype)

        state, obs = jax.tree.map(zeros, (self.traced.types, self.traced.observation))
        count, key = jnp.zeros(size, jnp.int32), jnp.zeros((size, 2), jnp.uint32)
        ledger = Ledger(obs, count, count, jnp.zeros(size, jnp.float32))
        faults = jnp.zeros((size, len(FAULTS)), jnp.int32)
        spare = Packed.of((state, obs))
        return Carry(state, ledger, key, count, spare, jnp.zeros(size, bool), faults, count)

    def reset(self, context: Context, carry: Carry, mask: jax.Array, seeds: jax.Array) -> Carry:
        """Restart the slots of `mask`, with a new stream where their seed is not negative."""
        reseed = mask & (seeds >= 0)
        key = episodes.select(jnp, reseed, jax.vmap(jax.random.PRNGKey)(seeds), carry.key)
        carry = carry._replace(key=key, started=jnp.where(reseed, 0, carry.started))
        return self._restart(carry, mask, self._draw(context, carry))

    def step(
        self, context: Context, carry: Carry, action: jax.Array
    ) -> tuple[Carry, dict[str, Tree]]:
        """The next carry, and the fields of the `Step`."""
        bad_action = episodes.non_finite(_OPS, action, jnp.zeros(len(action), bool))
        state, ended, tick = self._advance(context, carry.state, carry.ledger, action)
        done = tick.terminated | tick.truncated
        faults = carry.faults.at[:, 0].add(tick.diverged).at[:, 1].add(bad_action)
        overflows = carry.overflows | state.get("overflow", 0)
        carry = carry._replace(state=state, ledger=ended, faults=faults, overflows=overflows)
        if self._on_cpu:
            # A reset for every slot at every step would be dear. Draw only once a slot that has
            # used its spare needs another, and then for all.
            # A start that depends on how the last episode ended cannot be drawn ahead.
            stale = (done if self.traced.recalled else done & ~carry.has_spare).any()
            spare = jax.lax.cond(
                stale, lambda: Packed.of(self._draw(context, carry)), lambda: carry.spare
            )
            carry = carry._replace(spare=spare, has_spare=carry.has_spare | stale)
            start = spare.unpacked()
        else:  # on a GPU that choice would wait for the host, which costs more than the draw
            start = self._draw(context, carry)
        carry = self._restart(carry, done, start)
        return carry, vars(episodes.report(tick, done, ended, carry.ledger.obs))

    def pull(
        self,
        context: Context,
        state: State,
        ledger: Ledger,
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

        def forward(inputs: State, action: jax.Array) -> tuple[Tree, Tick]:
            new, _, tick = self._advance(context, state | inputs, ledger, action)
            floats = [x for x in jax.tree.leaves(tick.obs) if x.dtype == jnp.float32]
            return (flat(new), floats, tick.reward), tick

        inputs = {path: state[path] for path in paths}
        outputs, vjp, tick = jax.vjp(forward, inputs, action, has_aux=True)
        onward, of_obs, of_reward = jax.tree.map(
            lambda c, x: c.astype(x.dtype), cotangents, outputs
        )
        onward = jnp.where((tick.terminated | tick.truncated)[:, None], 0, onward)
        of_state, of_action = vjp((onward, of_obs, of_reward))
        gradients = flat(of_state).astype(jnp.float32), of_action
        bad = episodes.non_finite(_OPS, gradients, tick.diverged)
        of_state, of_action = episodes.select(
            jnp, bad, tree.map(jnp.zeros_like, gradients), gradients
        )
        return of_state, of_action, count + (bad & ~tick.diverged)

    def _advance(
        self, context: Context, state: State, ledger: Ledger, action: jax.Array
    ) -> tuple[State, Ledger, Tick]:
        action = jnp.where(jnp.isfinite(action), action, 0)  # `check` reports it
        step = jax.vmap(self.traced.step, ((None, 0), 0, 0))

        def simulate(state: State, live: jax.Array | None) -> tuple[State, Tick]:
            return step(context, state, action)  # a slot that has ended is about to restart

        return episodes.advance(_OPS, simulate, state, ledger, self._limit, self._repeat)

    def _draw(self, context: Context, carry: Carry) -> tuple[State, Tree]:
        keys = jax.vmap(jax.random.fold_in)(carry.key, carry.started)
        ended = {path: carry.state[path] for path in self.traced.recalled}
        ended = episodes.select(jnp, carry.started > 0, ended, tree.map(jnp.zeros_like, ended))
        return jax.vmap(self.traced.reset, ((None, 0), 0, 0))(context, keys, ended)

    def _restart(self, carry: Carry, mask: jax.Array, start: tuple[State, Tree]) -> Carry:
        state, obs = start
        bad = episodes.non_finite(_OPS, obs, jnp.zeros_like(mask)) & mask
        return carry._replace(
            state=episodes.select(jnp, mask, state, carry.state),
            ledger=episodes.restart(
                _OPS, carry.ledger, mask, episodes.select(jnp, mask, obs, carry.ledger.obs)
            ),
            started=carry.started + mask,
            has_spare=carry.has_spare & ~mask,
            faults=carry.faults.at[:, 2].add(bad),
        )
