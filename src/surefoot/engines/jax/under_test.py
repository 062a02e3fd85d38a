"""MJX as the engine under test in `engines.agreement`."""

import functools
from collections.abc import Callable, Sequence
from importlib import metadata

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjx

from surefoot.bridge.jax_setup import quietly
from surefoot.core.errors import brief
from surefoot.core.tree import Tree
from surefoot.engines.agreement.subject import Contacts, Fields, Step
from surefoot.engines.jax import stepping
from surefoot.engines.jax.constants import Constants

_CAPS = ("max_contact_points", "max_geom_pairs")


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
                    result = _step(self._advance, structure, leaves, given, forces)
            except (TypeError, ValueError, IndexError) as error:  # as where shapes do not fit
                raise NotImplementedError(brief(error)) from error
            after, contacts, active = jax.device_get(result)
            return after, Contacts(*(x[active] for x in contacts))

        return step

    @functools.cached_property
    def _held(self) -> mjx.Model:
        if self._given is None:
            return mjx.put_model(self._model, impl="jax")
        # Brax's System is a Model with more in it.
        return mjx.Model(**{x.name: getattr(self._given, x.name) for x in mjx.Model.fields()})


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def _step(
    advance: Callable[[mjx.Model, mjx.Data], mjx.Data],
    structure: jax.tree_util.PyTreeDef,
    leaves: Sequence[jax.Array],
    state: Fields,
    forces: bool,
) -> tuple[dict[str, jax.Array], tuple[jax.Array, ...], jax.Array]:
    """The model's values are arguments, so that all its draws share one compilation."""
    model = jax.tree.unflatten(structure, leaves)
    data = mjx.make_data(model, impl="jax")
    data = data.replace(**{k: jnp.asarray(x, getattr(data, k).dtype) for k, x in state.items()})
    data = advance(model, data)
    if forces:
        data = mjx.rne_postconstraint(model, data)
    fields = {
        name: jnp.asarray(value)
        for name, value in (vars(data._impl) | vars(data)).items()
        if name not in ("_impl", "contact") and not name.startswith("efc_")
    }
    contact = data._impl.contact
    points = (contact.geom, contact.dist, contact.pos, contact.frame.reshape(-1, 9))
    return fields, points, contact.dist < contact.includemargin


def _canonical(values: Tree) -> Tree:
    """NumPy arrays of JAX's types, which reach a program with no conversion to compile."""
    return jax.tree.map(lambda x: np.asarray(x, jnp.result_type(x)), values)


def _precision() -> str:
    return jax.default_matmul_precision.value or "highest"
