"""MuJoCo Warp behind MJX's interface, fitted to an engine that keeps a row of state for each slot.

Warp's contacts are one array for all slots, so they can be neither mapped over nor restarted by
row. Every step works them out afresh, so they are left out of the state, with the solver's scratch.
"""

import dataclasses
from collections.abc import Callable, Sequence
from importlib import metadata

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.tree_util import PyTreeDef
from mujoco import mjx
from mujoco.mjx.third_party.mujoco_warp import OverflowType as Overflow
from mujoco.mjx.warp.types import GraphMode

from surefoot.bridge.jax_setup import quietly
from surefoot.checks.comparison import EngineCheck, Fields
from surefoot.core.tree import Tree
from surefoot.engines.episodes import SimStep
from surefoot.engines.jax import check
from surefoot.engines.jax.source import Attributes, Fixed, SourceState, State
from surefoot.engines.jax.task import MjxPhysics, TaskSource
from surefoot.tasks.prepared import FORCES, PreparedTask
from surefoot.tasks.randomization import Randomizer

_CONTACTS, _ROWS_PER_CONTACT = 48, 4
"""The room of one slot, where the model does not say. A height field gets three times as much."""
_SIZES = ("naconmax", "naccdmax", "njmax", "nvmax")

_DROPS_ANYTHING = Overflow.ALL & ~(Overflow.ITERATIONS | Overflow.LS_ITERATIONS)
"""A step that has set one of these bits counts as diverged."""


class WarpBuffers:
    """Takes Warp's scratch arrays out of a slot's state, and puts blank ones back for a step."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, self._blanks = model, dict[tuple[int | None, ...], mjx.Data]()

    def make_data(self, *sizes: int | None) -> mjx.Data:
        """`mjx.make_data` within a trace, for the given `_SIZES`."""
        if sizes not in self._blanks:
            with jax.ensure_compile_time_eval(), quietly():
                room = dict(zip(_SIZES, sizes, strict=True))
                self._blanks[sizes] = jax.device_get(
                    mjx.make_data(self._model, impl="warp", **room)
                )
        return jax.tree.map(_as_traced, self._blanks[sizes])

    def before_step(self, state: SourceState) -> SourceState:
        """The state with blank scratch."""

        def filled(data: mjx.Data) -> mjx.Data:
            blank = vars(self.make_data(*(getattr(data._impl, name) for name in _SIZES))._impl)
            scratch = {name: blank[name] for name, x in vars(data._impl).items() if x is None}
            return data.replace(_impl=data._impl.replace(**scratch))

        return _map_data(filled, state)

    def after_reset(self, state: SourceState) -> SourceState:
        """The state without its scratch, and with a note of what has overflowed."""
        bits = state.get("overflow", jnp.int32(0))
        for data in filter(_is_data, jax.tree.leaves(state, is_leaf=_is_data)):
            bits |= _overflow_bits(data)
        return _map_data(_without_scratch, state) | {"overflow": bits}

    def after_step(self, state: SourceState, step: SimStep) -> tuple[SourceState, SimStep]:
        """The same as after a reset. If anything was dropped, the step has diverged."""
        state = self.after_reset(state)
        return state, step._replace(diverged=step.diverged | (state["overflow"] != 0))

    @staticmethod
    def with_our_options(model: mjx.Model) -> mjx.Model:
        """A model that suits being stepped from Python.

        Else Warp's kernels print a line for each slot and step that overflows. And on CUDA, MJX's
        default mode captures a new graph whenever a step's buffers are new, as ours always are.
        """
        mode = model.opt._impl.graph_mode
        mode = GraphMode.WARP_STAGED if mode == GraphMode.WARP else mode
        return model.tree_replace({"opt._impl.warn_overflow": 0, "opt._impl.graph_mode": mode})


def overflow_cause(name: str, bits: int) -> str:
    """Why episodes of an env whose state has had these `overflow` bits count as diverged."""
    return (
        f"MuJoCo Warp had no room for part of a step of {name} ({Overflow(bits).name}), so that "
        "episode counts as diverged. Raise nconmax and njmax in the model's <size>, or for a "
        "Playground env naconmax and njmax in env_kwargs. If that does not help, simplify the "
        "geoms that collide."
    )


class WarpPhysics(MjxPhysics):
    name = "MuJoCo Warp"

    def _step(self, data: mjx.Data) -> mjx.Data:
        return mjx.step(self._model, data)

    def _with_forces(self, data: mjx.Data) -> mjx.Data:
        return data  # its model says whether a step works them out


class WarpTaskSource(TaskSource):
    """A `Task` on Warp: the `jax` engine's, with other physics beneath it."""

    engine, physics = "warp", WarpPhysics

    def __init__(self, task: PreparedTask, randomizer: Randomizer | None, num_envs: int) -> None:
        super().__init__(task, randomizer)
        self._buffers, self._num_envs = WarpBuffers(task.model), num_envs

    def reset(
        self, attributes: Attributes, fixed: Fixed, key: jax.Array, previous: State
    ) -> tuple[SourceState, Tree]:
        state, obs = super().reset(attributes, fixed, key, previous)
        return self._buffers.after_reset(state), obs

    def step(
        self, attributes: Attributes, fixed: Fixed, state: SourceState, action: jax.Array
    ) -> tuple[SourceState, SimStep]:
        state = self._buffers.before_step(state)
        return self._buffers.after_step(*super().step(attributes, fixed, state, action))

    def engine_check(self, fixed: Fixed) -> EngineCheck:
        engine = Warp(self._prepared.model, self._mjx_model)
        return dataclasses.replace(super().engine_check(fixed), engine=engine)

    def _put_model(self) -> mjx.Model:
        with quietly():
            model = WarpBuffers.with_our_options(mjx.put_model(self.model, impl="warp"))
        forces = bool(self._prepared.fields & FORCES)
        return model.tree_replace({"opt._impl.run_rne_postconstraint": forces})

    def _make_data(self) -> mjx.Data:
        """With the room that the model's `<size nconmax njmax>` asks for each slot."""
        model = self._prepared.model
        contacts = model.nconmax if model.nconmax >= 0 else _CONTACTS * (3 if model.nhfield else 1)
        others = 2 * model.nv + 2 * model.ntendon + 6 * model.neq
        rows = model.njmax if model.njmax >= 0 else _ROWS_PER_CONTACT * contacts + others
        return self._buffers.make_data(contacts * self._num_envs, None, rows, None)


class Warp(check.Mjx):
    """Warp as an engine to hold to C MuJoCo. Its model says whether a step works out the forces."""

    name = WarpPhysics.name

    def __init__(self, model: mujoco.MjModel, mjx_model: mjx.Model) -> None:
        super().__init__(model, mjx_model)
        self._buffers, self.caps_contacts = WarpBuffers(model), False
        self._run = jax.jit(self._step, static_argnums=(0, 3))

    def version(self) -> str:
        return f"{super().version()} warp {metadata.version('warp-lang')}"

    def _step(
        self, structure: PyTreeDef, leaves: Sequence[jax.Array], state: Fields, forces: bool
    ) -> check.Result:
        room = 8 * _CONTACTS  # the check's trials press a model harder than its task does
        data = self._buffers.make_data(room, None, room * _ROWS_PER_CONTACT, None)
        data = mjx.step(jax.tree.unflatten(structure, leaves), check.with_state(data, state))
        own = data._impl
        frames = own.contact__frame.reshape(-1, 9)
        points = (own.contact__geom, own.contact__dist, own.contact__pos, frames)
        found = jnp.arange(own.naconmax) < own.nacon
        active = found & (own.contact__dist < own.contact__includemargin)
        return check.data_fields(_without_scratch(data)), points, active


def _overflow_bits(data: mjx.Data) -> jax.Array:
    """What was dropped for the slot. Warp notes the commonest in a step, but not in a `forward`."""
    own = data._impl
    contacts = (jnp.maximum(own.nacon, own.ncollision) > own.naconmax).any()
    full = contacts * Overflow.NARROWPHASE.value | (own.nefc > own.njmax) * Overflow.NEFC.value
    return (own.overflow | full) & _DROPS_ANYTHING.value


def _without_scratch(data: mjx.Data) -> mjx.Data:
    """With only those arrays that C MuJoCo's `MjData` has too."""
    arrays = (name for name, x in vars(data._impl).items() if isinstance(x, jax.Array))
    scratch = {name: None for name in arrays if not hasattr(mujoco.MjData, name)}
    return data.replace(_impl=data._impl.replace(**scratch))


def _as_traced(array: np.ndarray) -> jax.Array:
    """Megabytes of one value are made when they are needed, and not stored in the program."""
    if array.size and (array == array.flat[0]).all():
        return jnp.full(array.shape, array.flat[0], array.dtype)
    return jnp.asarray(array)


def _is_data(value: object) -> bool:
    return isinstance(value, mjx.Data) and value.impl == mjx.Impl.WARP


def _map_data(fn: Callable[[mjx.Data], mjx.Data], state: Tree) -> Tree:
    return jax.tree.map(lambda x: fn(x) if _is_data(x) else x, state, is_leaf=_is_data)
