"""One slot of the `jax` engine, in the terms of C MuJoCo."""

from collections.abc import Callable

import mujoco
import numpy as np

from surefoot.core.errors import ConfigError, brief
from surefoot.engines.jax.source import Fixed, Source
from surefoot.engines.jax.tracing import State
from surefoot.engines.mujoco_slot import data_at, not_on_mujoco, state_of

_FIELDS = (
    *("time", "qpos", "qvel", "act", "qacc_warmstart", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("eq_active", "mocap_pos", "mocap_quat", "userdata"),
)
_FIELD_OF = {"q": "qpos", "qd": "qvel"} | {name: name for name in _FIELDS}
"""The field of `MjData` for each entry of a physics state, Brax's or MJX's."""


class JaxSlot:
    """A `MujocoSlot`. `seconds` serves where the state has no time. `write` takes a new state."""

    def __init__(
        self,
        name: str,
        source: Source,
        state: State,
        fixed: Fixed,
        slot: int,
        seconds: float,
        write: Callable[[State], None],
    ) -> None:
        self._source, self._state, self._fixed = source, state, fixed
        self._slot, self._seconds, self._write = slot, seconds, write
        owners = [
            path.rpartition("/")[0]
            for path, x in state.items()
            if path.endswith(("/q", "/qpos")) and source.model and x.shape[1:] == (source.model.nq,)
        ]
        if not owners:
            raise not_on_mujoco(name)
        self._owner = min(owners, key=lambda path: path.count("/"))  # not a copy within `info`

    def model(self) -> mujoco.MjModel:
        fields = {
            path.partition("/")[2]: self._row(path)
            for path in self._state
            if path.startswith(("drawn/", "derived/"))
        }
        try:
            return self._source.model_with(fields, [x[self._slot] for x in self._fixed])
        except mujoco.FatalError as error:
            raise ConfigError(
                f"C MuJoCo cannot take the values that this slot's MJX model has ({brief(error)}). "
                "Make the env without the randomization or the edit that gives them."
            ) from error

    def state(self) -> np.ndarray:
        data = mujoco.MjData(self._source.model)
        data.time = self._seconds
        for name, field in _FIELD_OF.items():
            if (path := f"{self._owner}/{name}") in self._state:
                setattr(data, field, self._row(path))
        return state_of(data)

    def kick(self, change: np.ndarray) -> None:
        changes = {"qvel": change, "qd": change}
        if f"{self._owner}/xd_i/vel" in self._state:  # Brax's backends that move each link alone
            changes["xd_i/ang"], changes["xd_i/vel"] = self._of_links(change)
        state = dict(self._state)
        for name, value in changes.items():
            if (path := f"{self._owner}/{name}") in state:
                state[path] = state[path].at[self._slot].add(value)
        self._write(state)

    def _of_links(self, qvel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The angular and linear velocities that `qvel` gives to each body but the world."""
        model = self._source.model
        assert model is not None
        data = data_at(model, self.state())
        linear, angular = np.zeros((2, model.nbody, 3, model.nv))
        for body in range(model.nbody):
            mujoco.mj_jacBodyCom(model, data, linear[body], angular[body], body)
        return angular[1:] @ qvel, linear[1:] @ qvel

    def _row(self, path: str) -> np.ndarray:
        return np.asarray(self._state[path])[self._slot]
