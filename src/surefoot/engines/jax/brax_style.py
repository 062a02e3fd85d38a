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
import numpy as np
from gymnasium.spaces import Box

from surefoot.bridge.jax_setup import version_conflict
from surefoot.core import objects
from surefoot.core.errors import ConfigError, DependencyError, SimulatorError, brief
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.agreement.subject import Subject
from surefoot.engines.episodes import Tick
from surefoot.engines.jax.constants import Constants
from surefoot.engines.jax.source import Fixed, Source, SourceState, iterations_advice
from surefoot.tasks.randomizer import FIELDS, Randomizer

if TYPE_CHECKING:
    from surefoot.engines.jax.warp import OnWarp

_DEFAULT_LIMIT = 1000
_TRAINING_MODULES = ("brax.envs.wrappers.training", "mujoco_playground._src.wrapper")
_FALSE_TIME_OUTS = (
    "brax.envs.inverted_pendulum",
    "mujoco_playground._src.dm_control_suite.cartpole",
)
"""These set `info["time_out"]` when the pole falls. To bootstrap there would make a fall free."""

_BRAX_PLACES: dict[str, tuple[str, Any]] = {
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
_ON_EVERY_BACKEND = ("actuator_gear", "geom_friction", "opt.gravity")


class BraxStyleSource(Source):
    """The user's object is never changed: each trace works on a shallow copy of it."""

    def __init__(self, env: Any, randomize: Any) -> None:
        self._env, self.limit = _without_training_wrappers(env)
        core = _chain(self._env)[-1]
        self._slot = next((name for name in ("sys", "_mjx_model") if hasattr(core, name)), None)
        self._nominal: Any = getattr(core, self._slot) if self._slot else None
        self._backend = getattr(core, "_backend", "mjx")
        self._own_backend = self._backend in _BRAX_FIELDS
        if problem := version_conflict(self._backend):
            raise DependencyError(problem)
        self.model = getattr(self._nominal, "mj_model", None) or getattr(core, "mj_model", None)
        self.action_space = Box(-1, 1, (int(env.action_size),), np.float32)
        self.dt = float(core.dt) if self._slot and hasattr(core, "dt") else None
        self._times_out = not any(x.__module__ in _FALSE_TIME_OUTS for x in type(core).__mro__)
        self._once = randomize if callable(randomize) else None
        self._axes: list[int | None] = []
        if randomize is True:
            raise ConfigError(
                "This env has no randomization of its own. Pass a dict of model fields, or a "
                "function (model, keys) -> (batched model, in_axes)."
            )
        if randomize and (self._nominal is None or not (self._once or self.model)):
            raise ConfigError("This env has no MuJoCo model in `sys` or `_mjx_model` to randomize.")
        if isinstance(randomize, Mapping):
            self.model = self._as_simulated(self._nominal)
            self.randomizer = Randomizer(randomize, self.model, self._backend, self._supported())
        self._constants = Constants(self.model)
        self._on_warp: OnWarp | None = None
        if "warp" in str(getattr(self._nominal, "impl", "")).lower():
            from surefoot.engines.jax import warp

            self._on_warp = warp.OnWarp(self.model)

    def reset(self, attributes: Mapping[str, Any], fixed: Any, key: jax.Array) -> tuple[Any, Tree]:
        draw_key, key = jax.random.split(key)
        drawn = self.draw(draw_key)
        derived = self._constants.derive(drawn)
        inner = self._with_model(attributes, fixed, drawn | derived).reset(key)
        state: SourceState = {"drawn": drawn, "derived": derived, "inner": inner}
        return self._on_warp.kept(state) if self._on_warp else state, _plain(inner.obs)

    def step(
        self, attributes: Mapping[str, Any], fixed: Any, state: Any, action: jax.Array
    ) -> tuple[Any, Tick]:
        env = self._with_model(attributes, fixed, state["drawn"] | state["derived"])
        inner = env.step((self._on_warp.whole(state) if self._on_warp else state)["inner"], action)
        own = {**getattr(inner, "info", {}), **getattr(inner, "metrics", {})}
        info = {key: jnp.asarray(x) for key, x in infos.flatten(own).items() if _is_numeric(x)}
        if jnp.size(inner.reward) != 1 or jnp.size(inner.done) != 1:
            raise SimulatorError(
                "The env's reward and done must be scalars. Pass an unbatched env."
            )
        done = jnp.reshape(inner.done, ()) != 0
        time_out = info.get("time_out", 0) if self._times_out else 0
        cut = done & (jnp.reshape(info.get("truncation", time_out), ()) != 0)
        # A NaN in `done` is no termination.
        broken = ~jnp.isfinite(jnp.reshape(inner.done, ()))
        tick = Tick(
            _plain(inner.obs), jnp.reshape(inner.reward, ()), done & ~cut, cut, broken, info
        )
        state = {**state, "inner": inner}
        return self._on_warp.stepped(state, tick) if self._on_warp else (state, tick)

    def layers(self, attributes: Mapping[str, Any]) -> list[Any]:
        chain = objects.copies(_chain(self._env))
        for name, value in attributes.items():
            owners = [x for x in chain if inspect.getattr_static(x, name, x) is not x]
            setattr(owners[0], name, value)
        return chain

    def fix(self, keys: jax.Array) -> list[jax.Array]:
        if self._once is None:
            return []
        try:
            self._batched, axes = self._once(self._nominal, keys)
            structure: Any = jax.tree.structure(self._batched)
            self._axes = structure.flatten_up_to(axes)
            leaves = zip(jax.tree.leaves_with_path(self._batched), self._axes, strict=True)
            drawn = {
                jax.tree_util.keystr(path, simple=True, separator="."): jnp.moveaxis(leaf, axis, 0)
                for (path, leaf), axis in leaves
                if axis is not None
            }
            self.fixed_fields = list(drawn)
            return list(drawn.values())
        except Exception as error:
            raise ConfigError(
                "A function given as randomize must take (model, keys) and return (batched model, "
                f"in_axes). This one failed: {brief(error)}"
            ) from error

    def subject(self, fixed: Fixed) -> Subject | None:
        if self._own_backend or "mujoco.mjx" not in sys.modules:
            return None
        from surefoot.engines.jax import subjects

        draws = self.randomizer.samples if self.randomizer else ()
        subject = subjects.of_env(_chain(self._env)[::-1], [self._nominal, self.model], draws)
        if subject is None or self._once is None:
            return subject
        drawn = dict(zip(self.fixed_fields, map(np.asarray, fixed), strict=True))
        return subjects.with_function(subject, self._nominal, self._once, drawn)

    def model_with(self, fields: Mapping[str, np.ndarray], fixed: Fixed) -> Any:
        if self._nominal is None:
            return super().model_with(fields, fixed)
        import mujoco

        from surefoot.engines.jax import edits

        held = getattr(_chain(self._with_model({}, fixed, dict(fields)))[-1], str(self._slot))
        if not self._own_backend:
            return edits.as_held(self.model, held)
        model = self._as_simulated(held)
        mujoco.mj_setConst(model, mujoco.MjData(model))
        return model

    def why_no_gradient(self) -> str | None:
        if self._on_warp:
            return 'the Warp implementation has none. Use env_kwargs={"impl": "jax"}'
        if self._backend == "mjx" and hasattr(self._nominal, "opt"):
            return iterations_advice(int(self._nominal.opt.iterations))
        return None

    def _with_model(self, attributes: Mapping[str, Any], fixed: Any, fields: dict[str, Any]) -> Any:
        layers, model = self.layers(attributes), self._nominal
        if self._once is not None:
            leaves, structure = jax.tree.flatten(self._batched)
            own = iter(fixed)
            pairs = zip(leaves, self._axes, strict=True)
            model = jax.tree.unflatten(
                structure, [x if axis is None else next(own) for x, axis in pairs]
            )
        elif fields:
            model = model.tree_replace(fields)
            for name in sorted(fields.keys() & _BRAX_PLACES.keys()) if self._own_backend else ():
                path, part = _BRAX_PLACES[name]
                value = fields[name][part]
                value = value[..., None] * jnp.eye(3) if name == "body_inertia" else value
                model = model.tree_replace({path: value})
        if self._on_warp:
            model = self._on_warp.hushed(model)
        if model is not self._nominal:
            setattr(layers[-1], str(self._slot), model)
        return layers[0]

    def _as_simulated(self, held: Any) -> Any:
        """The `MjModel` with the values that the env steps with, which it may have edited."""
        model = copy.copy(self.model)
        for name in FIELDS:
            path, part = (self._own_backend and _BRAX_PLACES.get(name)) or (name, np.s_[:])
            with contextlib.suppress(AttributeError):  # not every implementation keeps every one
                value = np.asarray(operator.attrgetter(path)(held))
                value = value.diagonal(0, 1, 2) if path == "link.inertia.i" else value
                operator.attrgetter(name)(model)[part] = value
        return model

    def _supported(self) -> list[str]:
        if not self._own_backend:
            return list(FIELDS)
        fields = {*_BRAX_FIELDS[self._backend], *_ON_EVERY_BACKEND}
        if self._backend != "generalized":  # these raise masses to the power 1 - scale
            scales = {"body_mass": "spring_mass_scale", "body_inertia": "spring_inertia_scale"}
            fields -= {
                field for field, scale in scales.items() if getattr(self._nominal, scale) == 1
            }
        return sorted(fields)


def _chain(env: Any) -> list[Any]:
    """An env's wrappers, outermost first, and then the env itself."""
    inner = getattr(env, "__dict__", {}).get("env")
    return [env, *_chain(inner)] if hasattr(inner, "step") else [env]


def _without_training_wrappers(env: Any) -> tuple[Any, int]:
    """Limits, restarts and batching are ours, so those of `brax.envs.create` come off."""
    config = getattr(_chain(env)[-1], "_config", None)
    limit = int(getattr(config, "episode_length", _DEFAULT_LIMIT))
    removable = ("AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper", "EpisodeWrapper")
    while type(env).__module__ in _TRAINING_MODULES and type(env).__name__ in removable:
        if vars(env).get("action_repeat", 1) != 1:
            break
        limit, env = vars(env).get("episode_length", limit), env.env
    for layer in _chain(env):
        if type(layer).__module__ in _TRAINING_MODULES and type(layer).__name__ != "Wrapper":
            raise ConfigError(
                f"This env is wrapped in {type(layer).__name__}, whose work Surefoot does itself. "
                "Pass the env without it, and use make's action_repeat and randomize."
            )
    return env, limit


def _plain(obs: Any) -> Tree:
    if hasattr(obs, "items"):
        return {key: _plain(value) for key, value in obs.items()}
    return tuple(map(_plain, obs)) if isinstance(obs, (tuple, list)) else jnp.asarray(obs)


def _is_numeric(value: Any) -> bool:
    """Numbers and arrays, but not random keys, which are typed or uint32."""
    if not isinstance(value, (jax.Array, np.ndarray, np.generic, bool, int, float)):
        return False
    dtype = jnp.result_type(value)
    return not jnp.issubdtype(dtype, jax.dtypes.prng_key) and dtype != jnp.uint32
