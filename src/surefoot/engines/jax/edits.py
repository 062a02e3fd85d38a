"""Reads an MJX model back into an `MjModel`, since an env may edit one and not the other."""

import contextlib
import copy
import operator
from collections.abc import Iterator, Mapping

import mujoco
import numpy as np
from mujoco import mjx

from surefoot.tasks import trials

_SETTINGS = (
    *("body_invweight0", "dof_invweight0", "tendon_invweight0", "actuator_acc0"),
    *("tendon_length0", "eq_data", "cam_pos0", "cam_poscom0", "cam_mat0"),
)
"""Derived constants that can be set freely. An env that leaves them stale steps with them so."""


def as_held(model: mujoco.MjModel, held: mjx.Model) -> mujoco.MjModel:
    """A copy of `model` with the values that MJX steps with."""
    model, arrays = copy.copy(model), {}
    for name in _shared_fields(model):
        own, theirs = (operator.attrgetter(name)(x) for x in (model, held))
        if np.size(own) != np.size(theirs):
            continue
        theirs = np.reshape(theirs, np.shape(own))
        edited = np.asarray(own).astype(theirs.dtype) != theirs
        if np.ndim(own) and edited.any():
            arrays[name] = np.where(edited, theirs, own)
        elif name.startswith("opt.") and edited.any():
            setattr(model.opt, name.removeprefix("opt."), theirs.item())
    trials.write(model, settings(held) | arrays)  # which also renews the shortcuts of C MuJoCo
    return model


def settings(held: mjx.Model) -> dict[str, np.ndarray]:
    return {name: np.asarray(getattr(held, name)) for name in _SETTINGS}


def writable(model: mujoco.MjModel, fields: Mapping[str, np.ndarray]) -> list[str]:
    """The fields that C MuJoCo can take. It will not move the mass of a "simple" body, say."""
    trial, names = copy.copy(model), []
    for name in sorted(fields.keys() & set(_shared_fields(model))):
        with contextlib.suppress(mujoco.FatalError):
            trials.write(trial, {name: fields[name]})
            names.append(name)
        trials.write(trial, {name: operator.attrgetter(name)(model)})
    return names


def _shared_fields(model: mujoco.MjModel) -> Iterator[str]:
    """The arrays and options that both kinds of model have."""
    for field in mjx.Model.fields():
        if isinstance(getattr(model, field.name, None), np.ndarray) and field.name[0] != "_":
            yield field.name
    yield from (f"opt.{x.name}" for x in mjx.Option.fields() if hasattr(model.opt, x.name))
