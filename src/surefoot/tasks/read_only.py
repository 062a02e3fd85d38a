"""The `MjModel` that a task sees. The simulations have copies, so a write to it would be lost."""

from typing import Any, NoReturn

import mujoco
import numpy as np

from surefoot.core.errors import ConfigError

MODEL_CURE = "To vary a field of the model, use randomize. To move a body, make it a mocap body."


def read_only(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy that refuses writes, and that MuJoCo's functions still take."""
    guarded = _Model.__new__(_Model)
    guarded.__setstate__(model.__getstate__())
    return guarded


def _refuse(*_: object) -> NoReturn:
    raise ConfigError(f"A task cannot write to sim.model. {MODEL_CURE}")


def _guarded(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if callable(value):  # such as `model.body`
        return lambda *args, **kwargs: _guarded(value(*args, **kwargs))
    is_part = type(value).__module__.startswith("mujoco._structs")
    return _Part(value) if is_part else value


class _Part:
    """`model.opt`, `model.body(name)` and their like."""

    def __init__(self, part: object) -> None:
        vars(self)["_part"] = part

    def __getattr__(self, name: str) -> Any:
        return _guarded(getattr(self._part, name))

    __setattr__ = _refuse


class _Model(mujoco.MjModel):
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return value if name.startswith("_") else _guarded(value)

    __setattr__ = _refuse
