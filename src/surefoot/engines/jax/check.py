"""MJX as an engine to hold to C MuJoCo, and what to check of an env that steps MJX itself."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.tree_util import PyTreeDef
from mujoco import mjx

from surefoot.bridge.jax_setup import quietly
from surefoot.checks.comparison import Contacts, EngineCheck, Fields, Step
from surefoot.checks.randomization import refuse_no_effect
from surefoot.core.tree import Tree
from surefoot.core.users_code import mentions
from surefoot.engines.jax import to_mujoco
from surefoot.engines.jax.source import derived_fields
from surefoot.engines.jax.tracing import matmul_precision
from surefoot.tasks.randomization import FIELDS, SAMPLES

DRAWS = 6
"""The draws of a randomized model that are checked: one for each trial."""
_MIN_SLOTS = 8
"""With fewer, a draw that matters only now and then could be taken for one that never does."""
_CONTACT_CAPS = ("max_contact_points", "max_geom_pairs")
_LIBRARIES = {"builtins", "flax", "jax", "mujoco", "numpy"}

Advance = Callable[[mjx.Model, mjx.Data], mjx.Data]
Result = tuple[dict[str, jax.Array], tuple[jax.Array, ...], jax.Array]
"""The fields after a step, those of `Contacts` for every contact, and which of those are active."""


class Mjx:
    """Implements `checks.comparison.Engine`.

    Args:
        mjx_model: The model as an env holds it. By default `model` is put on MJX.
        advance: One step of the physics.
    """

    name = "MJX"

    def __init__(
        self, model: mujoco.MjModel, mjx_model: mjx.Model | None = None, advance: Advance = mjx.step
    ) -> None:
        self._model, self._given = model, mjx_model
        self._run: Callable[..., Result] = functools.partial(_step, advance)
        numerics = map(model.numeric, range(model.nnumeric))
        self.caps_contacts = any(x.name in _CONTACT_CAPS and x.data[0] >= 0 for x in numerics)

    def version(self) -> str:
        packages = [metadata.version(name) for name in ("mujoco-mjx", "jax", "jaxlib")]
        device = jax.local_devices()[0].device_kind
        return repr([*packages, device, jax.enable_x64.value, matmul_precision()])

    def stepper(self, drawn: Fields, forces: bool) -> Step:
        derived = derived_fields(np, self._model, drawn)
        leaves, structure = jax.tree.flatten(self._mjx_model.tree_replace({**drawn, **derived}))
        leaves = jax.device_put(_in_jax_types(leaves))

        def step(state: Fields) -> tuple[Fields, Contacts]:
            with quietly(), jax.default_matmul_precision(matmul_precision()):
                result = self._run(structure, leaves, _in_jax_types(dict(state)), forces)
            after, contacts, active = jax.device_get(result)
            return after, Contacts(*(x[active] for x in contacts))

        return step

    @functools.cached_property
    def _mjx_model(self) -> mjx.Model:
        if self._given is None:
            return mjx.put_model(self._model, impl="jax")
        # Brax's System is a Model with more in it.
        return mjx.Model(**{x.name: getattr(self._given, x.name) for x in mjx.Model.fields()})


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def _step(
    advance: Advance, structure: PyTreeDef, leaves: Sequence[jax.Array], state: Fields, forces: bool
) -> Result:
    """The model's values are arguments, so that all its draws share one compilation."""
    model = jax.tree.unflatten(structure, leaves)
    data = advance(model, with_state(mjx.make_data(model, impl="jax"), state))
    if forces:
        data = mjx.rne_postconstraint(model, data)
    contact = data._impl.contact
    points = (contact.geom, contact.dist, contact.pos, contact.frame.reshape(-1, 9))
    return data_fields(data), points, contact.dist < contact.includemargin


def with_state(data: mjx.Data, state: Fields) -> mjx.Data:
    return data.replace(**{k: jnp.asarray(x, getattr(data, k).dtype) for k, x in state.items()})


def data_fields(data: mjx.Data) -> dict[str, jax.Array]:
    """All but the contacts and the constraints, which each engine lays out in its own way."""
    return {
        name: jnp.asarray(value)
        for name, value in (vars(data._impl) | vars(data)).items()
        if value is not None and name not in ("_impl", "contact") and not name.startswith("efc_")
    }


def _in_jax_types(values: Tree) -> Tree:
    """NumPy arrays that reach a program with no conversion to compile."""
    return jax.tree.map(lambda x: np.asarray(x, jnp.result_type(x)), values)


def env_check(
    layers: Sequence[object], known: Iterable[object], draws: Sequence[Fields]
) -> EngineCheck | None:
    """For an env and its wrappers, if they hold an MJX model and the `MjModel` that it came from.

    Those are looked for in `known`, and then among their attributes.
    """
    stored = [*known, *(x for layer in layers for x in getattr(layer, "__dict__", {}).values())]
    mjx_model = next((x for x in stored if isinstance(x, mjx.Model)), None)
    if mjx_model is None or mjx_model.impl != mjx.Impl.JAX:
        return None
    models = (x for x in stored if isinstance(x, mujoco.MjModel) and x.names == mjx_model.names)
    if (model := next(models, None)) is None:
        return None
    try:
        model = to_mujoco.with_edits(model, mjx_model)
    except mujoco.FatalError:  # C MuJoCo cannot take the env's edits, so both do without them
        mjx_model = mjx.put_model(model, impl="jax")
    # MJX leaves some fields at 0, which matters only to an env that reads them. An env steps its
    # own physics, so unlike a task it cannot be watched as it reads the result.
    public = {field.name for field in mjx.Data.fields()} - {"_impl"}
    fields = frozenset(public & mentions(layers, _is_envs_code) | {"sensordata"})
    return EngineCheck(model, Mjx(model, mjx_model), fields, draws=draws[:DRAWS])


def refuse_unfelt_draws(check: EngineCheck, drawn: Mapping[str, jax.Array]) -> None:
    """For the fields, `[N, ...]`, that a user's function has drawn, where C MuJoCo can try them."""
    samples = {name: np.asarray(rows[:SAMPLES]) for name, rows in drawn.items() if name in FIELDS}
    if any(len(rows) >= _MIN_SLOTS for rows in samples.values()):
        with contextlib.suppress(mujoco.FatalError):
            refuse_no_effect(check.model, samples, check.fields)


def _is_envs_code(code: object) -> bool:
    """The libraries beneath an env read fields for their own ends."""
    return (code.__module__ or "").partition(".")[0] not in _LIBRARIES
