"""Masks of a model's elements, such as those that a draw chooses."""

from collections.abc import Iterable

import mujoco
import numpy as np

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.randomization import Draw
from surefoot.tasks.task import model_field

_OWNERS = {
    "body": ("body", "nbody"),
    "geom": ("geom", "ngeom"),
    "jnt": ("joint", "njnt"),
    "dof": ("joint", "njnt"),
    "actuator": ("actuator", "nactuator"),
}
"""By a field's prefix, what its rows belong to, and the count of those."""


def chosen(model: mujoco.MjModel, field: str, draw: Draw) -> np.ndarray:
    """A mask of the elements that a draw names and that the physics reads. It is never empty."""
    nominal = model_field(model, field)
    mask = np.ones(nominal.shape, bool) if draw.names is None else named(model, field, draw.names)
    if draw.column is not None:
        columns = nominal.shape[-1] if nominal.ndim == 2 or field == "opt.gravity" else 0
        if not 0 <= draw.column < columns:
            raise ConfigError(f"{field} has {columns or 'no'} columns, so no column {draw.column}.")
        mask &= np.arange(columns) == draw.column
    used, condition = _used(model, field)
    mask &= used
    if not mask.any():
        raise ConfigError(f"{field}: {draw} would change nothing, since only {condition} count.")
    return mask


def named(model: mujoco.MjModel, field: str, names: Iterable[str]) -> np.ndarray:
    """A mask of the elements that belong to some bodies, geoms, joints or actuators."""
    prefix = field.partition("_")[0]
    if prefix not in _OWNERS:
        raise ConfigError(f"{field} has no named rows. Leave names out.")
    kind, count = _OWNERS[prefix]
    known = [getattr(model, kind)(index).name for index in range(getattr(model, count))]
    for name in names:
        if not name or name not in known:
            raise ConfigError(
                f"The model has no {kind} {name!r}. {suggest(name, filter(None, known))}"
            )
    rows = np.isin(known, list(names))
    if prefix == "dof":
        rows = rows[model.dof_jntid]
    elif field == "actuator_gear":
        rows = by_output(model, rows)
    mask = np.zeros(model_field(model, field).shape, bool)
    mask[rows] = True
    return mask


def by_output(model: mujoco.MjModel, values: np.ndarray) -> np.ndarray:
    """From a row for each actuator to a row for each force output, of which one can have three."""
    return np.repeat(values, model.actuator_outnum, axis=0)


def meeting(model: mujoco.MjModel) -> np.ndarray:
    """`[ngeom, ngeom]`: whether two geoms of different bodies pass the collision bitmasks."""
    meets = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    body = model.body_weldid[model.geom_bodyid]
    return (meets | meets.T) & (body[:, None] != body)


def sliding(model: mujoco.MjModel) -> np.ndarray:
    """`[nv]`: whether a dof is a length, and not an angle."""
    kind = model.jnt_type[model.dof_jntid]
    index = np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    free = (kind == mujoco.mjtJoint.mjJNT_FREE.value) & (index < 3)
    return free | (kind == mujoco.mjtJoint.mjJNT_SLIDE.value)


def _used(model: mujoco.MjModel, field: str) -> tuple[np.ndarray, str]:
    """A mask of the elements of a field that the physics could read, and that in words."""
    if field == "geom_friction":
        meets = meeting(model)
        meets[model.pair_geom1, model.pair_geom2] = meets[model.pair_geom2, model.pair_geom1] = 0
        collides = (meets & (model.geom_priority[:, None] >= model.geom_priority)).any(1)
        columns = np.array([3, 4, 6]) <= model.geom_condim[collides].max(initial=0)
        return collides[:, None] & columns, (
            "geoms that collide, outside a <pair> and with no geom of higher priority, in the "
            "columns that condim uses,"
        )
    if field.startswith("body_"):
        moving = model.body_weldid != 0
        return moving if field == "body_mass" else moving[:, None], "bodies that move"
    if field in ("actuator_gainprm", "actuator_biasprm"):
        gain = field == "actuator_gainprm"
        types = model.actuator_gaintype if gain else model.actuator_biastype
        counts = np.select([types == 0, types == 1], [int(gain), 3], mujoco.mjNGAIN)
        columns = np.arange(mujoco.mjNGAIN) < counts[:, None]
        return columns, "the columns that an actuator's type reads"
    if field == "actuator_forcerange":
        return model.actuator_forcelimited[:, None] != 0, "actuators that have a forcerange"
    if field == "actuator_gear":
        joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
        scalar = joint & np.isin(model.actuator_trnid[:, 0], np.flatnonzero(model.jnt_type >= 2))
        used = by_output(model, ~scalar)[:, None] | (np.arange(6) == 0)
        return used, "column 0 of a hinge's or a slide's motor"
    return np.array(True), "elements that exist"
