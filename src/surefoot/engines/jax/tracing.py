"""Traces a source once, and keeps only the part of its state that a later step reads.

Most of a physics state is worked out afresh at each step. Leaving that out makes restarts, saves
and the memory of a gradient smaller, and keeps zeros times infinities out of the gradient.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from surefoot.core import tree
from surefoot.core.errors import ConfigError, SimulatorError
from surefoot.core.tree import Tree
from surefoot.engines.episodes import SimStep
from surefoot.engines.jax.source import Attributes, Source, SourceState, State

Types = dict[str, jax.ShapeDtypeStruct]

POSE = ("/q", "/qpos", "/mocap_pos", "/mocap_quat")
MOTION = ("/qd", "/qvel", "/ctrl", "/xfrc_applied")
"""Both are kept for `render` and `mujoco`, whether or not a step reads them."""


class Context(NamedTuple):
    """The arguments of a reset or a step that stay the same from one episode to the next."""

    attributes: Mapping[str, jax.Array]
    """Numbers and arrays from `set_attr`, which all slots share."""
    fixed: Sequence[jax.Array]
    """What `Source.draw_fixed` gave."""


class TracedSource:
    """`reset` and `step` of one slot, as functions of a flat `State`.

    Args:
        constants: The attributes to build into them.
        context: Arrays of the shapes and types that they will be given, for all the slots.
    """

    types: Types
    """The state that is kept."""
    differentiable: list[str]
    """The floats in it that later observations or rewards depend on."""
    unread_attributes: set[str]

    def __init__(self, source: Source, constants: Attributes, context: Context) -> None:
        self._source, self.constants = source, constants
        self.carried_over = dict(source.carried_over)
        rows: Tree = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in context.fixed]
        context = context._replace(fixed=rows)
        key = jax.ShapeDtypeStruct((2,), jnp.uint32)
        reset = _Program(self._flat_reset, context, key, self.carried_over)
        self._all_types, self.observation = reset.result
        step = self._trace_step(context)
        self._find_unread(reset, step)

        paths, nothing = self._all_types.keys(), _flags(step.result[1], False)
        everything = _flags(nothing, True)
        shown = {p for p in paths if p.endswith(POSE + MOTION) or p.startswith("drawn/")}
        kept = _read_by(step, shown | (paths & {*self.carried_over, "overflow"}), everything)
        self.types = {path: self._all_types[path] for path in sorted(kept)}
        learnt_from = _read_by(step, set(), nothing._replace(obs=everything.obs, reward=True))
        self.differentiable = [
            p for p in sorted(learnt_from) if jnp.issubdtype(self.types[p].dtype, jnp.floating)
        ]
        wanted = {path: path in kept for path in paths}
        self._reset = reset.pruned((wanted, _flags(self.observation, True)))
        self._step = step.pruned((wanted, everything))

    def reset(self, context: Context, key: jax.Array, previous: State) -> tuple[State, Tree]:
        """`previous` is the `carried_over` part of the state that the last episode ended in."""
        previous = {path: previous[path].astype(x.dtype) for path, x in self.carried_over.items()}
        state, obs = self._reset(context, key, previous)
        return self._as_kept(state), obs

    def step(self, context: Context, state: State, action: jax.Array) -> tuple[State, SimStep]:
        state, result = self._step(context, {p: state.get(p) for p in self._all_types}, action)
        return self._as_kept(state), result

    def _trace_step(self, context: Context) -> "_Program":
        """Until the state's types settle, as where reset gives the integer 0 and step a float."""
        action = jax.ShapeDtypeStruct(self._source.action_space.shape, jnp.float32)
        step = _Program(self._flat_step, context, self._all_types, action)
        while (wider := _widen(self._all_types, step.result[0])) != self._all_types:
            self._all_types = wider
            step = _Program(self._flat_step, context, self._all_types, action)
        if jax.tree.map(jnp.shape, step.result[1].obs) != jax.tree.map(jnp.shape, self.observation):
            raise SimulatorError("The env's reset and step give observations of different shapes.")
        return step

    def _find_unread(self, reset: "_Program", step: "_Program") -> None:
        """An env can hold on to its first model or attribute, in a closure that no copy reaches."""
        by_reset, by_step = (x.reads(_flags(x.result, True))[0] for x in (reset, step))
        read: Context = jax.tree.map(operator.or_, by_reset, by_step)
        self.unread_attributes = {name for name, flag in read.attributes.items() if not flag}
        used = _read_by(step, set(), _flags(step.result[1], True))
        used |= {f"drawn/{field}" for field in self._source.copied_at_reset}
        randomized = dict(zip(self._source.fixed_fields, read.fixed, strict=True)) | {
            p.removeprefix("drawn/"): p in used for p in self._all_types if p.startswith("drawn/")
        }
        unread = [field for field, flag in randomized.items() if not flag]
        if unread and not (self._source.has_published_draws and any(randomized.values())):
            raise ConfigError(
                f"Randomizing {', '.join(unread)} has no effect, as the env's step never reads "
                "that. Leave it out, or draw the field that this simulator reads in its place. An "
                "env object must take its model from self.sys or self._mjx_model at each call."
            )

    def _as_kept(self, state: State) -> State:
        return {
            p: jnp.broadcast_to(state[p], t.shape).astype(t.dtype) for p, t in self.types.items()
        }

    def _flat_reset(self, context: Context, key: jax.Array, previous: State) -> tuple[State, Tree]:
        attributes = {**self.constants, **context.attributes}
        state, obs = self._source.reset(attributes, context.fixed, key, previous)
        flat, self._unflatten = _flatten(state)
        return flat, tree.map(_with_float32, obs)

    def _flat_step(self, context: Context, flat: State, action: jax.Array) -> tuple[State, SimStep]:
        attributes = {**self.constants, **context.attributes}
        state, result = self._source.step(attributes, context.fixed, self._unflatten(flat), action)
        new, _ = _flatten(state)
        if odd := sorted(p for p in new.keys() ^ flat.keys() if p in flat or "/metrics/" not in p):
            raise SimulatorError(
                f"The env's state has {odd[0]!r} after only one of reset and step. Give it "
                "the same entries after both."
            )
        result = result._replace(reward=jnp.asarray(result.reward, jnp.float32))
        return {path: new[path] for path in flat}, tree.map(_with_float32, result)


def matmul_precision() -> str:
    """The user's choice, else full float32. JAX's default on a GPU is too coarse for physics."""
    return jax.default_matmul_precision.value or "highest"


class _Program:
    """A traced function of pytrees."""

    def __init__(self, fn: Callable[..., Tree], *args: Tree) -> None:
        with jax.default_matmul_precision(matmul_precision()):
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


def _read_by(step: _Program, paths: set[str], outputs: SimStep) -> set[str]:
    """The state that `paths` and the flagged `outputs` depend on, after any number of steps."""
    while True:
        reads = step.reads(({path: path in paths for path in step.result[0]}, outputs))[1]
        more = paths | {path for path, read in reads.items() if read}
        if more == paths:
            return paths
        paths = more


def _flatten(state: SourceState) -> tuple[State, Callable[[State], SourceState]]:
    """A state's arrays by path, with typed keys as their data, and a function that undoes this."""
    pairs: Sequence[tuple[Any, Any]]
    pairs, structure = jax.tree_util.tree_flatten_with_path(state)
    flat = {
        jax.tree_util.keystr(path, simple=True, separator="/"): jnp.asarray(x) for path, x in pairs
    }
    paths = list(flat)
    keys = [path for path in paths if jnp.issubdtype(flat[path].dtype, jax.dtypes.prng_key)]
    kinds = {path: jax.random.key_impl(flat[path]) for path in keys}

    def unflatten(arrays: State) -> SourceState:
        typed = {p: jax.random.wrap_key_data(arrays[p], impl=kind) for p, kind in kinds.items()}
        return jax.tree.unflatten(structure, [typed.get(p, arrays[p]) for p in paths])

    return flat | {path: jax.random.key_data(flat[path]) for path in keys}, unflatten


def _widen(first: Types, later: Types) -> Types:
    """Types that hold both the state after a reset and the state after a step."""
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


def _with_float32(x: jax.typing.ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype)
