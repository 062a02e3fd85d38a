"""A slot's state and an MJX model, read back into C MuJoCo."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import mujoco
import numpy as np

from surefoot.core.errors import ConfigError, brief
from surefoot.engines.jax.source import Fixed, Source, State
from surefoot.engines.mujoco import data_at, not_on_mujoco, state_of
from surefoot.tasks.model import set_fields

if TYPE_CHECKING:
    from mujoco import mjx

_STATE = (
    *("time", "qpos", "qvel", "act", "qacc_warmstart", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
_DATA_FIELDS = {"q": "qpos", "qd": "qvel"} | {name: name for name in _STATE}
"""The field of `MjData` for each entry of a physics state, Brax's or MJX's."""
_CONSTANTS = (
    *("body_invweight0", "dof_invweight0", "tendon_invweight0", "actuator_acc0"),
    *("tendon_length0", "eq_data", "cam_pos0", "cam_poscom0", "cam_mat0"),
)
"""Derived constants that can be set freely. An env that leaves them stale steps with them so."""


@dataclasses.dataclass
class JaxSlot:
    """The `MujocoSlot` of one row of an env's state."""

    name: str
    source: Source
    rows: State
    fixed: Fixed
    slot: int
    seconds: float
    """The episode's time, for a state that has none."""
    write: Callable[[State], None]
    """Gives the env new `rows`."""

    def __post_init__(self) -> None:
        model = self.source.model
        owners = [
            path.rpartition("/")[0]
            for path, x in self.rows.items()
            if path.endswith(("/q", "/qpos")) and model and x.shape[1:] == (model.nq,)
        ]
        if not owners:
            raise not_on_mujoco(self.name)
        self._physics = min(owners, key=lambda path: path.count("/"))  # not a copy within `info`

    def model(self) -> mujoco.MjModel:
        fields = {
            path.partition("/")[2]: self._row(path)
            for path in self.rows
            if path.startswith(("drawn/", "derived/"))
        }
        try:
            return self.source.model_with(fields, [x[self.slot] for x in self.fixed])
        except mujoco.FatalError as error:
            raise ConfigError(
                f"C MuJoCo cannot take the values that this slot's MJX model has ({brief(error)}). "
                "Make the env without the randomization or the edit that gives them."
            ) from error

    def state(self) -> np.ndarray:
        data = mujoco.MjData(self.source.model)
        data.time = self.seconds
        for name, field in _DATA_FIELDS.items():
            if (path := f"{self._physics}/{name}") in self.rows:
                setattr(data, field, self._row(path))
        return state_of(data)

    def kick(self, change: np.ndarray) -> None:
        changes = {"qvel": change, "qd": change}
        if f"{self._physics}/xd_i/vel" in self.rows:  # Brax's backends that move each link alone
            changes["xd_i/ang"], changes["xd_i/vel"] = self._link_velocities(change)
        rows = dict(self.rows)
        for name, value in changes.items():
            if (path := f"{self._physics}/{name}") in rows:
                rows[path] = rows[path].at[self.slot].add(value)
        self.write(rows)

    def remembered(self, name: str) -> np.ndarray | None:
        paths = (f"inner/memory/{name}", f"inner/info/{name}")  # a Task's, and an env object's
        return next((self._row(path) for path in paths if path in self.rows), None)

    def _link_velocities(self, qvel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The angular and linear velocities that `qvel` gives to each body but the world."""
        model = self.source.model
        assert model is not None
        data = data_at(model, self.state())
        linear, angular = np.zeros((2, model.nbody, 3, model.nv))
        for body in range(model.nbody):
            mujoco.mj_jacBodyCom(model, data, linear[body], angular[body], body)
        return angular[1:] @ qvel, linear[1:] @ qvel

    def _row(self, path: str) -> np.ndarray:
        return np.asarray(self.rows[path])[self.slot]


def with_edits(model: mujoco.MjModel, mjx_model: "mjx.Model") -> mujoco.MjModel:
    """A copy of `model` with the values that MJX steps with, as an env may edit only those."""
    model, arrays = copy.copy(model), {}
    for name in _shared_fields(model, mjx_model):
        own, theirs = map(operator.attrgetter(name), (model, mjx_model))
        if np.size(own) != np.size(theirs):
            continue
        theirs = np.reshape(theirs, np.shape(own))
        edited = np.asarray(own).astype(theirs.dtype) != theirs
        if np.ndim(own) and edited.any():
            arrays[name] = np.where(edited, theirs, own)
        elif name.startswith("opt.") and edited.any():
            setattr(model.opt, name.removeprefix("opt."), theirs.item())
    # MJX's constants, which C MuJoCo would otherwise work out anew as it renews its shortcuts.
    set_fields(model, {name: np.asarray(getattr(mjx_model, name)) for name in _CONSTANTS} | arrays)
    return model


def _shared_fields(model: mujoco.MjModel, mjx_model: "mjx.Model") -> Iterator[str]:
    """The arrays and options that both kinds of model have."""
    for name in vars(mjx_model):
        if isinstance(getattr(model, name, None), np.ndarray) and not name.startswith("_"):
            yield name
    yield from (f"opt.{name}" for name in vars(mjx_model.opt) if hasattr(model.opt, name))
