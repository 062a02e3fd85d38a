"""MuJoCo Warp behind MJX's interface, fitted to an engine that keeps a row of state for each slot.

Warp's contacts are one array for all slots, so they can be neither mapped over nor restarted by
row. Every step works them out afresh, so they are left out of the state, with the solver's scratch.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.bridge.jax_setup import quietly
from surefoot.core.tree import Tree
from surefoot.engines.episodes import Tick
from surefoot.engines.jax.overflows import SPOILING, Overflow
from surefoot.engines.jax.source import SourceState

_CONTACTS, _ROWS_OF_A_CONTACT = 48, 4
"""The room of one slot, where the model does not say. A height field gets three times as much."""
_SIZES = ("naconmax", "naccdmax", "njmax", "nvmax")


class OnWarp:
    """One model's ways into and out of Warp."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, self._blanks = model, dict[tuple[int | None, ...], mjx.Data]()

    def put_model(self, forces: bool) -> mjx.Model:
        """With `forces`, each step does what `mj_rnePostConstraint` does."""
        with quietly():
            held = mjx.put_model(self._model, impl="warp")
        return self.hushed(held).tree_replace({"opt._impl.run_rne_postconstraint": forces})

    def hushed(self, held: mjx.Model) -> mjx.Model:
        """Else its kernels print a line for each slot and step that overflows."""
        return held.tree_replace({"opt._impl.warn_overflow": 0})

    def kept(self, state: SourceState) -> SourceState:
        """What goes on to the next step."""
        found = map(_overflow, _datas(state))
        bits = functools.reduce(operator.or_, found, state.get("overflow", jnp.int32(0)))
        kept: SourceState = lean(state)
        return kept | {"overflow": bits}

    def stepped(self, state: SourceState, tick: Tick) -> tuple[SourceState, Tick]:
        """What is kept after a step. If forces were dropped, it has diverged."""
        state = self.kept(state)
        spoilt = state["overflow"] & SPOILING.value != 0
        return state, tick._replace(diverged=tick.diverged | spoilt)

    def fresh(self, num_envs: int) -> mjx.Data:
        """With the room that the model's `<size nconmax njmax>` asks for each slot."""
        model = self._model
        contacts = model.nconmax if model.nconmax >= 0 else _CONTACTS * (3 if model.nhfield else 1)
        others = 2 * model.nv + 2 * model.ntendon + 6 * model.neq
        rows = model.njmax if model.njmax >= 0 else _ROWS_OF_A_CONTACT * contacts + others
        return self._blank(contacts * num_envs, None, rows, None)

    def roomy(self) -> mjx.Data:
        """For one slot in the check's trials, which press a model harder than its task does."""
        return self._blank(8 * _CONTACTS, None, 8 * _CONTACTS * _ROWS_OF_A_CONTACT, None)

    def whole(self, state: Tree) -> Tree:
        """A state that was `kept`, with blank scratch."""

        def filled(data: mjx.Data) -> mjx.Data:
            blank = vars(self._blank(*(getattr(data._impl, name) for name in _SIZES))._impl)
            scratch = {name: blank[name] for name, x in vars(data._impl).items() if x is None}
            return data.replace(_impl=data._impl.replace(**scratch))

        return _map(filled, state)

    def _blank(self, *sizes: int | None) -> mjx.Data:
        if sizes not in self._blanks:
            with jax.ensure_compile_time_eval(), quietly():
                room = dict(zip(_SIZES, sizes, strict=True))
                data = mjx.make_data(self._model, impl="warp", **room)
            self._blanks[sizes] = jax.device_get(data)
        return jax.tree.map(_traced, self._blanks[sizes])


def _overflow(data: mjx.Data) -> jax.Array:
    """The slot's bits of `Overflow`. Warp sets the commonest in a step, but not in a `forward`."""
    own = data._impl
    contacts = (jnp.maximum(own.nacon, own.ncollision) > own.naconmax).any()
    full = contacts * Overflow.NARROWPHASE.value | (own.nefc > own.njmax) * Overflow.NEFC.value
    return (own.overflow | full) & (~Overflow(0)).value


def _datas(state: Tree) -> list[mjx.Data]:
    return list(filter(_is_data, jax.tree.leaves(state, is_leaf=_is_data)))


def lean(state: Tree) -> Tree:
    """With only those arrays of each `Data` that C MuJoCo's has too."""

    def stripped(data: mjx.Data) -> mjx.Data:
        arrays = (name for name, x in vars(data._impl).items() if isinstance(x, jax.Array))
        scratch = {name: None for name in arrays if not hasattr(mujoco.MjData, name)}
        return data.replace(_impl=data._impl.replace(**scratch))

    return _map(stripped, state)


def _traced(array: np.ndarray) -> jax.Array:
    """Megabytes of one value are made when they are needed, and not stored in the program."""
    if array.size and (array == array.flat[0]).all():
        return jnp.full(array.shape, array.flat[0], array.dtype)
    return jnp.asarray(array)


def _is_data(value: object) -> bool:
    return isinstance(value, mjx.Data) and value.impl == mjx.Impl.WARP


def _map(fn: Callable[[mjx.Data], mjx.Data], state: Tree) -> Tree:
    return jax.tree.map(lambda x: fn(x) if _is_data(x) else x, state, is_leaf=_is_data)
