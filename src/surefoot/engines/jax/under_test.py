"""MJX, or Warp behind it, as the engine under test in `engines.agreement`."""

import functools
from collections.abc import Callable, Sequence
from importlib import metadata

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.tree_util import PyTreeDef
from mujoco import mjx

from surefoot.bridge.jax_setup import quietly
from surefoot.core.errors import brief
from surefoot.core.tree import Tree
from surefoot.engines.agreement.subject import Contacts, Fields, Step
from surefoot.engines.jax import stepping
from surefoot.engines.jax.constants import Constants
from surefoot.engines.jax.warp import OnWarp, lean

_CAPS = ("max_contact_points", "max_geom_pairs")
Result = tuple[dict[str, jax.Array], tuple[jax.Array, ...], jax.Array]
"""The fields after a step, those of `Contacts` for every contact, and which of those are active."""


class Mjx:
    """Implements `agreement.subject.Engine`.

    Args:
        held: The model as an env holds it. By default `model` is put on MJX, and is stepped
            as a `Task`'s is.
        derives: Whether the derived constants follow a draw, as they do all but a user's function.
    """

    name = "MJX"

    def __init__(
        self, model: mujoco.MjModel, held: mjx.Model | None = None, derives: bool = True
    ) -> None:
        self._model, self._given = model, held
        self._advance = stepping.step if held is None else mjx.step
        self._constants = Constants(model) if derives else None
        caps = (model.numeric(index) for index in range(model.nnumeric))
        self.caps_contacts = any(cap.name in _CAPS and cap.data[0] >= 0 for cap in caps)

    def version(self) -> str:
        packages = [metadata.version(name) for name in ("mujoco-mjx", "jax", "jaxlib")]
        device = jax.local_devices()[0].device_kind
        return repr([*packages, device, jax.enable_x64.value, _precision()])

    def stepper(self, drawn: Fields, forces: bool) -> Step:
        derived = self._constants.derive(drawn, np) if self._constants else {}
        leaves, structure = jax.tree.flatten(self._held.tree_replace({**drawn, **derived}))
        leaves = jax.device_put(_canonical(leaves))

        def step(state: Fields) -> tuple[Fields, Contacts]:
            try:
                with quietly(), jax.default_matmul_precision(_precision()):
                    given = _canonical(dict(state))
                    result = self._run(structure, leaves, given, forces)
            except (TypeError, ValueError, IndexError) as error:  # as where shapes do not fit
                raise NotImplementedError(brief(error)) from error
            after, contacts, active = jax.device_get(result)
            return after, Contacts(*(x[active] for x in contacts))

        return step

    def _run(
        self, structure: PyTreeDef, leaves: Sequence[jax.Array], state: Fields, forces: bool
    ) -> Result:
        return _step(self._advance, structure, leaves, state, forces)

    @functools.cached_property
    def _held(self) -> mjx.Model:
        if self._given is None:
            return mjx.put_model(self._model, impl="jax")
        # Brax's System is a Model with more in it.
        return mjx.Model(**{x.name: getattr(self._given, x.name) for x in mjx.Model.fields()})


class Warp(Mjx):
    """`held` says whether its step works out the forces."""

    name = "MuJoCo Warp"

    def __init__(self, model: mujoco.MjModel, held: mjx.Model, derives: bool = True) -> None:
        super().__init__(model, held, derives)
        self._warp, self.caps_contacts = OnWarp(model), False
        self._jitted = jax.jit(self._step, static_argnums=0)

    def version(self) -> str:
        return f"{super().version()} warp {metadata.version('warp-lang')}"

    def _run(
        self, structure: PyTreeDef, leaves: Sequence[jax.Array], state: Fields, forces: bool
    ) -> Result:
        return self._jitted(structure, leaves, state)

    def _step(self, structure: PyTreeDef, leaves: Sequence[jax.Array], state: Fields) -> Result:
        data = _given(self._warp.roomy(), state)
        data = mjx.step(self._warp.hushed(jax.tree.unflatten(structure, leaves)), data)
        own, fields = data._impl, _fields(lean(data))
        frames = own.contact__frame.reshape(-1, 9)
        points = (own.contact__geom, own.contact__dist, own.contact__pos, frames)
        found = jnp.arange(own.naconmax) < own.nacon
        return fields, points, found & (own.contact__dist < own.contact__includemargin)


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def _step(
    advance: Callable[[mjx.Model, mjx.Data], mjx.Data],
    structure: PyTreeDef,
    leaves: Sequence[jax.Array],
    state: Fields,
    forces: bool,
) -> Result:
    """The model's values are arguments, so that all its draws share one compilation."""
    model = jax.tree.unflatten(structure, leaves)
    data = advance(model, _given(mjx.make_data(model, impl="jax"), state))
    if forces:
        data = mjx.rne_postconstraint(model, data)
    contact = data._impl.contact
    points = (contact.geom, contact.dist, contact.pos, contact.frame.reshape(-1, 9))
    return _fields(data), points, contact.dist < contact.includemargin


def _given(data: mjx.Data, state: Fields) -> mjx.Data:
    return data.replace(**{k: jnp.asarray(x, getattr(data, k).dtype) for k, x in state.items()})


def _fields(data: mjx.Data) -> dict[str, jax.Array]:
    return {
        name: jnp.asarray(value)
        for name, value in (vars(data._impl) | vars(data)).items()
        if value is not None and name not in ("_impl", "contact") and not name.startswith("efc_")
    }


def _canonical(values: Tree) -> Tree:
    """NumPy arrays of JAX's types, which reach a program with no conversion to compile."""
    return jax.tree.map(lambda x: np.asarray(x, jnp.result_type(x)), values)


def _precision() -> str:
    return jax.default_matmul_precision.value or "highest"
