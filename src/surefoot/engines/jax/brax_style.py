"""Envs in the style of Brax and Playground: `reset(key)` and `step(state, action)` give a state."""

import contextlib
import copy
import inspect
import operator
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from gymnasium.spaces import Box

from surefoot.bridge.jax_setup import version_conflict
from surefoot.checks.comparison import EngineCheck
from surefoot.checks.randomization import check_randomizer
from surefoot.core import objects
from surefoot.core.errors import ConfigError, DependencyError, SimulatorError, brief
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.episodes import SimStep
from surefoot.engines.jax import to_mujoco
from surefoot.engines.jax.source import (
    Attributes,
    Fixed,
    Source,
    SourceState,
    State,
    iterations_advice,
)
from surefoot.tasks.randomization import FIELDS, Randomizer

if TYPE_CHECKING:
    from surefoot.engines.jax.warp import WarpBuffers

_DEFAULT_LIMIT = 1000
_PUBLISHERS = ("brax.", "mujoco_playground.")
_TRAINING_MODULES = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")
_FALSE_TIME_OUTS = (
    "brax.envs.inverted_pendulum",
    "mujoco_playground._src.dm_control_suite.cartpole",
)
"""These set `info["time_out"]` when the pole falls. To bootstrap there would make a fall free."""

_BRAX_COPIES: dict[str, tuple[str, Any]] = {
    "body_mass": ("link.inertia.mass", np.s_[1:]),
    "body_inertia": ("link.inertia.i", np.s_[1:]),
    "body_invweight0": ("link.invweight", np.s_[1:, 0]),
    "dof_invweight0": ("dof.invweight", np.s_[:]),
    "dof_armature": ("dof.armature", np.s_[:]),
    "dof_damping": ("dof.damping", np.s_[:]),
    "actuator_gear": ("actuator.gear", np.s_[:, 0]),
    "opt.gravity": ("gravity", np.s_[:]),
}
"""Brax's own backends read these parts of fields from copies, with inertias as matrices."""
_BRAX_FIELDS = {
    "generalized": ("body_mass", "body_inertia", "dof_armature", "dof_damping"),
    "spring": ("body_mass", "body_inertia"),
    "positional": ("body_mass", "body_inertia"),
}
"""The fields that each of Brax's own backends follows, with those that they all do."""
_ON_EVERY_BACKEND = ("actuator_gear", "geom_friction", "opt.gravity")


class BraxStyleSource(Source):
    """The user's object is never changed: each trace works on a shallow copy of it."""

    def __init__(self, env: Any, randomize: Any) -> None:
        self._env, self.limit = _without_training_wrappers(env)
        core = objects.layers_of(self._env)[0]
        self._model_name = next((name for name in ("sys", "_mjx_model") if hasattr(core, name)), "")
        self._jax_model: Any = getattr(core, self._model_name) if self._model_name else None
        self._backend = getattr(core, "_backend", "mjx")
        self._on_brax = self._backend in _BRAX_FIELDS
        self.copied_at_reset = ["body_mass"] if self._backend in ("spring", "positional") else []
        if problem := version_conflict(self._backend):
            raise DependencyError(problem)
        self.model = getattr(self._jax_model, "mj_model", None) or getattr(core, "mj_model", None)
        self.action_space = Box(-1, 1, (int(env.action_size),), np.float32)
        self.dt = float(core.dt) if self._model_name and hasattr(core, "dt") else None
        self._times_out = not any(x.__module__ in _FALSE_TIME_OUTS for x in type(core).__mro__)
        self._randomize_fn = randomize if callable(randomize) else None
        self.has_published_draws = _is_published(randomize)
        self.is_as_published = _is_published(env) and (self.has_published_draws or not randomize)
        """Whether the env's class and its randomization are Brax's or Playground's own."""
        if randomize is True:
            raise ConfigError(
                "This env has no randomization of its own. Pass a dict of model fields, or a "
                "function (model, keys) -> (batched model, in_axes)."
            )
        if randomize and (self._jax_model is None or not (self._randomize_fn or self.model)):
            raise ConfigError("This env has no MuJoCo model in `sys` or `_mjx_model` to randomize.")
        if isinstance(randomize, Mapping):
            self.model = self._with_values_of(self._jax_model)
            self.randomizer = Randomizer(randomize, self.model, self._backend, self._drawable())
            check_randomizer(self.randomizer)
        self._warp: WarpBuffers | None = None
        if getattr(getattr(self._jax_model, "impl", None), "value", None) == "warp":
            from surefoot.engines.jax import warp

            self._warp, self.may_have_gradient = warp.WarpBuffers(self.model), False

    def reset(
        self, attributes: Attributes, fixed: Fixed, key: jax.Array, previous: State
    ) -> tuple[SourceState, Tree]:
        draw_key, key = jax.random.split(key)
        drawn, derived = self.draw_fields(draw_key)
        inner = self._slot_env(attributes, fixed, drawn | derived).reset(key)
        state: SourceState = {"drawn": drawn, "derived": derived, "inner": inner}
        return self._warp.after_reset(state) if self._warp else state, _plain(inner.obs)

    def step(
        self, attributes: Attributes, fixed: Fixed, state: SourceState, action: jax.Array
    ) -> tuple[SourceState, SimStep]:
        env = self._slot_env(attributes, fixed, state["drawn"] | state["derived"])
        state = self._warp.before_step(state) if self._warp else state
        state = {**state, "inner": env.step(state["inner"], action)}
        result = self._result_of(state["inner"])
        return self._warp.after_step(state, result) if self._warp else (state, result)

    def layers(self, attributes: Attributes) -> list[Any]:
        chain = objects.copies(objects.layers_of(self._env)[::-1])
        for name, value in attributes.items():
            if name == self._model_name and (self.randomizer or self._randomize_fn or self._warp):
                raise ConfigError(f"With randomize, or on Warp, {name} is fixed. Make a new env.")
            owners = [x for x in chain if inspect.getattr_static(x, name, x) is not x]
            setattr(owners[0], name, value)
        return chain

    def draw_fixed(self, keys: jax.Array) -> list[jax.Array]:
        if self._randomize_fn is None:
            return []
        try:
            self._batched_model, axes = self._randomize_fn(self._jax_model, keys)
            structure: Any = jax.tree.structure(self._batched_model)
            self._axes = structure.flatten_up_to(axes)
            leaves = zip(jax.tree.leaves_with_path(self._batched_model), self._axes, strict=True)
            drawn = {
                jax.tree_util.keystr(path, simple=True, separator="."): jnp.moveaxis(leaf, axis, 0)
                for (path, leaf), axis in leaves
                if axis is not None
            }
        except Exception as error:
            raise ConfigError(
                "A function given as randomize must take (model, keys) and return (batched model, "
                f"in_axes). This one failed: {brief(error)}"
            ) from error
        self.fixed_fields = list(drawn)
        return list(drawn.values())

    def engine_check(self, fixed: Fixed) -> EngineCheck | None:
        if self._on_brax or "mujoco.mjx" not in sys.modules:
            return None
        from surefoot.engines.jax.check import env_check, refuse_unfelt_draws

        draws = self.randomizer.samples if self.randomizer else ()
        check = env_check(objects.layers_of(self._env), [self._jax_model, self.model], draws)
        if check and not self.has_published_draws:
            refuse_unfelt_draws(check, dict(zip(self.fixed_fields, fixed, strict=True)))
        return check

    def model_with(self, fields: Mapping[str, np.ndarray], fixed: Fixed) -> mujoco.MjModel:
        if self._jax_model is None:
            return super().model_with(fields, fixed)
        if not self._on_brax:
            return to_mujoco.with_edits(self.model, self._slot_model(fixed, fields))
        model = self._with_values_of(self._slot_model(fixed, fields))
        mujoco.mj_setConst(model, mujoco.MjData(model))
        return model

    def why_no_gradient(self) -> str | None:
        if self._warp:
            return 'the Warp implementation has none. Use env_kwargs={"impl": "jax"}'
        if self._backend == "mjx" and hasattr(self._jax_model, "opt"):
            return iterations_advice(int(self._jax_model.opt.iterations))
        return None

    def _result_of(self, inner: Any) -> SimStep:
        """What the env's own state says of the step that led to it."""
        own = {**getattr(inner, "info", {}), **getattr(inner, "metrics", {})}
        info = {key: jnp.asarray(x) for key, x in infos.flatten(own).items() if _is_numeric(x)}
        if jnp.size(inner.reward) != 1 or jnp.size(inner.done) != 1:
            raise SimulatorError(
                "The env's reward and done must be scalars. Pass an unbatched env."
            )
        reward, done = jnp.reshape(inner.reward, ()), jnp.reshape(inner.done, ())
        ended, diverged = done != 0, ~jnp.isfinite(done)
        time_out = info.get("time_out", 0) if self._times_out else 0
        truncated = ended & (jnp.reshape(info.get("truncation", time_out), ()) != 0)
        return SimStep(_plain(inner.obs), reward, ended & ~truncated, truncated, diverged, info)

    def _slot_env(self, attributes: Attributes, fixed: Fixed, fields: State) -> Any:
        """A copy of the env, with one slot's model."""
        layers, model = self.layers(attributes), self._slot_model(fixed, fields)
        if model is not self._jax_model:
            setattr(layers[-1], self._model_name, model)
        return layers[0]

    def _slot_model(self, fixed: Fixed, fields: Mapping[str, Any]) -> Any:
        """The env's JAX model, with what was drawn for one slot."""
        model = self._jax_model
        if self._randomize_fn is not None:
            (leaves, structure), own = jax.tree.flatten(self._batched_model), iter(fixed)
            pairs = zip(leaves, self._axes, strict=True)
            model = jax.tree.unflatten(structure, [x if a is None else next(own) for x, a in pairs])
        elif fields:
            model = model.tree_replace(fields)
            for name in sorted(fields.keys() & _BRAX_COPIES.keys()) if self._on_brax else ():
                path, part = _BRAX_COPIES[name]
                value = fields[name][part]
                value = value[..., None] * jnp.eye(3) if name == "body_inertia" else value
                model = model.tree_replace({path: value})
        return self._warp.with_our_options(model) if self._warp else model

    def _with_values_of(self, jax_model: Any) -> mujoco.MjModel:
        """A copy of `model` with the randomizable fields of the env's own, which it may edit."""
        model = copy.copy(self.model)
        for name in FIELDS:
            path, part = (self._on_brax and _BRAX_COPIES.get(name)) or (name, np.s_[:])
            with contextlib.suppress(AttributeError):  # not every implementation keeps every one
                value = np.asarray(operator.attrgetter(path)(jax_model))
                value = value.diagonal(0, 1, 2) if path == "link.inertia.i" else value
                operator.attrgetter(name)(model)[part] = value
        return model

    def _drawable(self) -> list[str]:
        """The fields whose draws this env's backend would follow."""
        if not self._on_brax:
            return list(FIELDS)
        fields = {*_BRAX_FIELDS[self._backend], *_ON_EVERY_BACKEND}
        if self._backend != "generalized":  # these raise masses to the power 1 - scale
            scales = {"body_mass": "spring_mass_scale", "body_inertia": "spring_inertia_scale"}
            fields -= {field for field, x in scales.items() if getattr(self._jax_model, x) == 1}
        return sorted(fields)


def _is_published(value: object) -> bool:
    return (getattr(value, "__module__", None) or "").startswith(_PUBLISHERS)


def _without_training_wrappers(env: Any) -> tuple[Any, int]:
    """Limits, restarts and batching are ours, so those of `brax.envs.create` come off."""
    config = getattr(objects.layers_of(env)[0], "_config", None)
    limit = int(getattr(config, "episode_length", _DEFAULT_LIMIT))
    removable = ("AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper", "EpisodeWrapper")
    while type(env).__module__ in _TRAINING_MODULES and type(env).__name__ in removable:
        if vars(env).get("action_repeat", 1) != 1:
            break
        limit, env = vars(env).get("episode_length", limit), env.env
    for layer in reversed(objects.layers_of(env)):
        if type(layer).__module__ in _TRAINING_MODULES and type(layer).__name__ != "Wrapper":
            raise ConfigError(
                f"This env is wrapped in {type(layer).__name__}, whose work Surefoot does itself. "
                "Pass the env without it, and use make's action_repeat and randomize."
            )
    return env, limit


def _plain(obs: Any) -> Tree:
    """An observation as dicts, tuples and arrays, whatever containers the env used."""
    if hasattr(obs, "items"):
        return {key: _plain(value) for key, value in obs.items()}
    return tuple(map(_plain, obs)) if isinstance(obs, (tuple, list)) else jnp.asarray(obs)


def _is_numeric(value: Any) -> bool:
    """Numbers and arrays, but not random keys, which are typed or uint32."""
    if not isinstance(value, (jax.Array, np.ndarray, np.generic, bool, int, float)):
        return False
    dtype = jnp.result_type(value)
    return not jnp.issubdtype(dtype, jax.dtypes.prng_key) and dtype != jnp.uint32
