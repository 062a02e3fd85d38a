"""What `mujoco.batch` cannot simulate rightly."""

import ctypes

import mujoco

from surefoot.core.errors import ConfigError

_UNSAVED_FLAGS = {"sleep": mujoco.mjtEnableBit.mjENBL_SLEEP, "ipc": mujoco.mjtEnableBit.mjENBL_IPC}
"""With these, later steps depend on data that is outside MuJoCo's state."""


def require(name: str, model: mujoco.MjModel | None = None) -> None:
    if reason := python_callback() if model is None else obstacle(model):
        raise ConfigError(f"{name} cannot run on the 'native' engine: {reason}.")


def obstacle(model: mujoco.MjModel) -> str | None:
    """Why `native` cannot run a model now, with the cure, or None if it can."""
    for name, bit in _UNSAVED_FLAGS.items():
        if model.opt.enableflags & int(bit):
            return (
                f"its model enables {name}, whose state MuJoCo can neither share among threads "
                f'nor restore. Take {name}="enable" out of its <flag>'
            )
    return python_callback()


def python_callback() -> str | None:
    for getter in dir(mujoco):
        if getter.startswith("get_mjcb_") and getter != "get_mjcb_time":
            callback = getattr(mujoco, getter)()
            if callback is not None and not isinstance(callback, ctypes._CFuncPtr):  # type: ignore[attr-defined]
                name = getter.removeprefix("get_")
                return (
                    f"the Python callback {name} is installed, which MuJoCo's threads cannot call. "
                    f"Remove it with mujoco.set_{name}(None), and do its work in a Task's control "
                    "method or in a C function"
                )
    return None
