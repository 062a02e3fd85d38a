"""Traces a source once, and keeps only the part of its state that a later step reads.

Most of a physics state is worked out afresh at each step. Leaving that out makes restarts, saves
and the memory of a gradient smaller, and keeps zeros times infinities out of the gradient.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from surefoot.core import tree
from surefoot.core.errors import ConfigError, SimulatorError
from surefoot.core.tree import Tree
from surefoot.engines.episodes import Tick
from surefoot.engines.jax.source import Attributes, Source, SourceState

State = dict[str, jax.Array]
"""The arrays that matter of a source's state, by path."""
Types = dict[str, jax.ShapeDtypeStruct]
Context = tuple[dict[str, jax.Array], list[jax.Array]]
"""The dynamic attributes, which all slots share, and each slot's fixed arrays."""

POSE = ("/q", "/qpos", "/mocap_pos", "/mocap_quat")
SHOWN = ("/qd", "/qvel", "/ctrl", "/xfrc_applied")
"""Both are kept for `render` and `mujoco`, whether or not a step reads them. Older saved states
hold one of `SHOWN` only if a step does."""


class Traced:
    """`reset` and `step` of one slot, as programs on a flat `State`.

    `static` attributes are built in. `dynamic` ones, like `fixed`, are the arguments `context`.
    """

    def __init__(
        self,
        source: Source,
        static: Attributes,
        dynamic: Mapping[str, jax.Array],
        fixed: Sequence[jax.ShapeDtypeStruct],
    ) -> None:
        self._source, self._static = source, static
        context = (dynamic, fixed)
        key = jax.ShapeDtypeStruct((2,), jnp.uint32)
        action = jax.ShapeDtypeStruct(source.action_space.shape, jnp.float32)
        reset = _Program(self._reset, context, key, dict(source.recalled))
        self.recalled = dict(source.recalled)
        self._types, self.observation = reset.result
        step = _Program(self._step, context, self._types, action)
        while (wider := _widen(self._types, step.result[0])) != self._types:
            self._types = wider  # as where reset gives the integer 0 and step a float
            step = _Program(self._step, context, self._types, action)
        if jax.tree.map(jnp.shape, step.result[1].obs) != jax.tree.map(jnp.shape, self.observation):
            raise SimulatorError("The env's reset and step give observations of different shapes.")

        pose = {p for p in self._types if p.endswith(POSE + SHOWN) or p.startswith("drawn/")}
        kept = _read_by(
            step,
            pose | {*self.recalled, "overflow"} & self._types.keys(),
            _flags(step.result[1], True),
        )
        unused = _flags(step.result[1], False)
        learning = _read_by(step, set(), unused._replace(obs=_flags(unused.obs, True), reward=True))
        self._find_unread(reset, step)
        self.paths = sorted(kept)
        self.differentiable = [
            p for p in sorted(learning) if jnp.issubdtype(self._types[p].dtype, jnp.floating)
        ]
        self.types = {path: self._types[path] for path in self.paths}
        wanted = {path: path in kept for path in self._types}
        self._run_reset = reset.pruned((wanted, _flags(self.observation, True)))
        self._run_step = step.pruned((wanted, _flags(step.result[1], True)))

    def reset(self, context: Context, key: jax.Array, ended: State) -> tuple[State, Tree]:
        """`ended` is the `recalled` part of the state that the last episode ended in."""
        ended = {path: ended[path].astype(x.dtype) for path, x in self.recalled.items()}
        state, obs = self._run_reset(context, key, ended)
        return self._conform(state), obs

    def step(self, context: Context, state: State, action: jax.Array) -> tuple[State, Tick]:
        state, tick = self._run_step(
            context, {path: state.get(path) for path in self._types}, action
        )
        return self._conform(state), tick

    def _find_unread(self, reset: "_Program", step: "_Program") -> None:
        """An env can hold on to its first model or attribute, in a closure that no copy reaches."""
        (of_reset, *_), (of_step, *_) = (x.reads(_flags(x.result, True)) for x in (reset, step))
        attributes, fixed = jax.tree.map(operator.or_, of_reset, of_step)
        self.unread = {name for name, read in attributes.items() if not read}
        felt = _read_by(step, set(), _flags(step.result[1], True))
        randomized = dict(zip(self._source.fixed_fields, fixed, strict=True)) | {
            p.removeprefix("drawn/"): p in felt for p in self._types if p.startswith("drawn/")
        }
        self.unread_fields = [field for field, read in randomized.items() if not read]
        if randomized and not any(randomized.values()):
            raise ConfigError(
                "The env's step reads none of the randomized fields. It must take its model from "
                "self.sys or self._mjx_model at each call."
            )

    def _conform(self, state: State) -> State:
        return {
            p: jnp.broadcast_to(state[p], t.shape).astype(t.dtype) for p, t in self.types.items()
        }

    def _reset(self, context: Context, key: jax.Array, ended: State) -> tuple[State, Tree]:
        state, obs = self._source.after(ended).reset(
            {**self._static, **context[0]}, context[1], key
        )
        flat, self._structure, self._key_kinds = _flatten(state)
        self._order = list(flat)
        return flat, tree.map(_as_delivered, obs)

    def _step(self, context: Context, flat: State, action: jax.Array) -> tuple[State, Tick]:
        leaves = [
            jax.random.wrap_key_data(flat[p], impl=self._key_kinds[p])
            if p in self._key_kinds
            else flat[p]
            for p in self._order
        ]
        attributes = {**self._static, **context[0]}
        state, tick = self._source.step(
            attributes, context[1], self._structure.unflatten(leaves), action
        )
        new = _flatten(state)[0]
        changed = sorted(
            path for path in new.keys() ^ flat.keys() if path in flat or "/metrics/" not in path
        )
        if changed:
            raise SimulatorError(
                f"The env's state has {changed[0]!r} after only one of reset and step. Give it "
                "the same entries after both."
            )
        tick = tick._replace(reward=jnp.asarray(tick.reward, jnp.float32))
        return {path: new[path] for path in flat}, tree.map(_as_delivered, tick)


class _Program:
    """A traced function of pytrees."""

    def __init__(self, fn: Callable[..., Tree], *args: Tree) -> None:
        # On a GPU, JAX's default rounds matrix products to 10 bits, too few for physics.
        with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
            self._closed, result = jax.make_jaxpr(fn, return_shape=True)(*args)
        self.result = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result)
        self._inputs: Any = jax.tree.structure(args)

    def reads(self, wanted: Tree) -> Tree:
        """Which inputs the results flagged in `wanted` depend on."""
        return self._inputs.unflatten(dce_jaxpr(self._closed.jaxpr, jax.tree.leaves(wanted))[1])

    def pruned(self, wanted: Tree) -> Callable[..., Tree]:
        """The function, with None for each result not wanted. Inputs not read may be None."""
        flags, outputs = jax.tree.flatten(wanted)
        jaxpr, read = dce_jaxpr(self._closed.jaxpr, flags)
        run = jaxpr_as_fun(ClosedJaxpr(jaxpr, self._closed.consts))

        def function(*args: Tree) -> Tree:
            given = zip(self._inputs.flatten_up_to(args), read, strict=True)
            results = iter(run(*[value for value, needed in given if needed]))
            return jax.tree.unflatten(outputs, [next(results) if flag else None for flag in flags])

        return function


def _read_by(step: _Program, paths: set[str], outputs: Tick) -> set[str]:
    """The state that `paths` and the flagged `outputs` depend on, after any number of steps."""
    while True:
        reads = step.reads(({path: path in paths for path in step.result[0]}, outputs))[1]
        more = paths | {path for path, read in reads.items() if read}
        if more == paths:
            return paths
        paths = more


def _flatten(state: SourceState) -> tuple[State, Any, dict[str, Any]]:
    """A state's arrays by path, its structure, and the kind of each typed key, held as its data."""
    pairs: Sequence[tuple[Any, Any]]
    pairs, structure = jax.tree_util.tree_flatten_with_path(state)
    flat = {
        jax.tree_util.keystr(path, simple=True, separator="/"): jnp.asarray(x) for path, x in pairs
    }
    keys = {p: x for p, x in flat.items() if jnp.issubdtype(x.dtype, jax.dtypes.prng_key)}
    flat |= {path: jax.random.key_data(key) for path, key in keys.items()}
    return flat, structure, {path: jax.random.key_impl(key) for path, key in keys.items()}


def _widen(first: Types, later: Types) -> Types:
    wider = {}
    for path, a in first.items():
        b = later[path]
        if a.shape not in (b.shape, ()) and b.shape != ():
            raise SimulatorError(
                f"The env's state has {path!r} of shape {a.shape} after reset, but {b.shape} after "
                "step. Give it one shape."
            )
        wider[path] = jax.ShapeDtypeStruct(a.shape or b.shape, jnp.result_type(a.dtype, b.dtype))
    return wider


def _flags(like: Tree, value: bool) -> Tree:
    return jax.tree.map(lambda _: value, like)


def _as_delivered(x: jax.typing.ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype)
