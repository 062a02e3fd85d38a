"""What the engines on MuJoCo share: one slot's simulation, its timers, and pictures of it.

MuJoCo is imported, and OpenGL started, only when they are needed.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import ctypes
import functools
import importlib
import os
import subprocess
import sys
import weakref
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

import numpy as np

from surefoot.core.errors import ConfigError, DependencyError

if TYPE_CHECKING:
    from mujoco import GLContext, MjData, MjModel, MjrContext


MUJOCO_ALARMS = slice(1, 7)
"""MuJoCo's counters of contacts and constraints that it had no room for, and of bad positions,
velocities, accelerations and controls. It goes on after each, with physics that is wrong."""

WIDTH, HEIGHT = 480, 360

_CURES = {
    "darwin": "Run from a logged-in desktop, or watch with `surefoot play`, which needs no OpenGL.",
    "win32": "Install your graphics driver, or watch with `surefoot play`, which needs no OpenGL.",
}
_PROBE = """
import mujoco
context = mujoco.GLContext(16, 16)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
context.free()
"""


class MujocoSlot(Protocol):
    """The simulation of one slot, on whichever engine it runs."""

    def model(self) -> MjModel:
        """A copy, as randomized for this episode."""

    def state(self) -> np.ndarray:
        """A copy of MuJoCo's integration state."""

    def kick(self, change: np.ndarray) -> None:
        """Add to `qvel`. The next step feels it."""

    def remembered(self, name: str) -> np.ndarray | None:
        """A copy of that entry of a task's memory, if it has one."""


class DataSlot:
    """The `MujocoSlot` of an env that steps an `MjData` of its own."""

    def __init__(self, data: MjData) -> None:
        self._data = data

    def model(self) -> MjModel:
        return copy.copy(self._data.model)

    def state(self) -> np.ndarray:
        return state_of(self._data)

    def kick(self, change: np.ndarray) -> None:
        self._data.qvel += change

    def remembered(self, name: str) -> None:
        return None


def state_of(data: MjData) -> np.ndarray:
    import mujoco

    everything = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(data.model, everything))
    mujoco.mj_getState(data.model, data, state, everything)
    return state


def data_at(model: MjModel, state: np.ndarray) -> MjData:
    """A new `MjData` in that state, with its derived fields up to date."""
    import mujoco

    data = mujoco.MjData(model)
    mujoco.mj_setState(model, data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
    mujoco.mj_forward(model, data)
    return data


def not_on_mujoco(name: str) -> ConfigError:
    return ConfigError(
        f"{name} has no MuJoCo model and data. Only a Task has them, a Gymnasium env with an "
        "MjData as its `data`, and a Brax or Playground env. For a picture of it, use env.render() "
        "or `surefoot video`."
    )


class Untimed:
    """Switches off MuJoCo's profiling timers, which take a sixth of the time on small models.

    Its Python bindings install a clock that every stage of every step reads, and offer no way to
    remove it. So this writes to the library's exported pointer. Results do not change.
    """

    def __init__(self) -> None:
        self._pointer = clock_pointer()

    def __enter__(self) -> None:
        self._clock, self._pointer.value = self._pointer.value, None

    def __exit__(self, *exception: object) -> None:
        if self._clock:  # else another thread has it, and will put it back
            self._pointer.value = self._clock


@functools.cache
def clock_pointer() -> ctypes.c_void_p:
    import mujoco

    folder = Path(mujoco.__file__).parent
    for path in (*folder.glob("libmujoco.*"), *folder.glob("mujoco.dll")):
        with contextlib.suppress(OSError, ValueError):
            return ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "mjcb_time")
    return ctypes.c_void_p()  # an unusual build: its timers stay on


@functools.cache
def gl_backend() -> str:
    """The first of MuJoCo's OpenGL back ends that works here. `MUJOCO_GL` chooses, if set.

    Each is tried in a process of its own, since a broken driver can crash its caller and
    PyOpenGL binds to one platform for good.
    """
    chosen = os.environ.get("MUJOCO_GL")
    defaults = {"linux": ["egl", "osmesa", "glfw"], "darwin": ["cgl", "glfw"]}
    candidates = [chosen] if chosen else defaults.get(sys.platform, ["glfw"])
    for backend in candidates:
        environment = {**os.environ, "MUJOCO_GL": backend}
        command = [sys.executable, "-P", "-c", _PROBE]
        if subprocess.run(command, env=environment, capture_output=True).returncode == 0:
            return backend
    raise DependencyError(
        f"Rendering needs OpenGL, and no back end works here (tried {', '.join(candidates)}). "
        + ("Unset MUJOCO_GL to try the others. " if chosen else "")
        + _CURES.get(sys.platform, "On Debian or Ubuntu, run: apt-get install libosmesa6")
    )


class Camera:
    """Draws MuJoCo scenes, following the first body that moves."""

    _gl: GLContext

    def __init__(self) -> None:
        self._model: MjModel | None = None
        self._radius: float | None = None

    def shoot(self, model: MjModel, data: MjData) -> np.ndarray:
        import mujoco

        if model is not self._model:
            self._open(mujoco, model)
        self._gl.make_current()
        camera = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(model, camera)
        camera.azimuth, camera.elevation = 110, -20
        if model.njnt:
            root = model.body_rootid[model.jnt_bodyid[0]]
            parts = model.body_rootid[model.geom_bodyid] == root
            if self._radius is None:
                spread = np.linalg.norm(data.geom_xpos[parts] - data.subtree_com[root], axis=1)
                self._radius = np.max(spread + model.geom_rbound[parts], initial=0.05)
            camera.lookat[:], camera.distance = data.subtree_com[root], 3.5 * self._radius
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            model, data, mujoco.MjvOption(), None, camera, everything, self._scene
        )
        frame = np.empty((HEIGHT, WIDTH, 3), np.uint8)
        viewport = mujoco.MjrRect(0, 0, WIDTH, HEIGHT)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(frame, None, viewport, self._context)
        return frame[::-1].copy()

    def close(self) -> None:
        if self._model is not None:
            self._free()
            self._model = None

    def _open(self, mujoco: ModuleType, model: MjModel) -> None:
        self.close()
        backend = gl_backend()
        # PyTorch imports Triton to export or compile, and its LLVM crashes if Mesa's came first.
        with contextlib.suppress(ImportError):
            importlib.import_module("triton")
        if backend in ("egl", "osmesa"):
            os.environ.setdefault("PYOPENGL_PLATFORM", backend)
        self._gl = importlib.import_module(f"mujoco.{backend}").GLContext(WIDTH, HEIGHT)
        self._gl.make_current()
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom + 1000)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_resizeOffscreen(WIDTH, HEIGHT, self._context)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._free = weakref.finalize(self, _free, self._gl, self._context)
        atexit.register(self._free)  # before the back end's own clean-up, which it follows
        self._model = model
        self._radius = None


def _free(gl: GLContext, context: MjrContext) -> None:
    gl.make_current()
    context.free()
    gl.free()
