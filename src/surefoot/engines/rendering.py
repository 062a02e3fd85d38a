"""Pictures of simulations, with or without a display. Nothing here runs until one is asked for."""

import atexit
import functools
import importlib
import os
import subprocess
import sys
import weakref
from types import ModuleType
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from surefoot.core.errors import ConfigError, DependencyError

if TYPE_CHECKING:
    from mujoco import GLContext, MjData, MjModel, MjrContext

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
        probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True)
        if probe.returncode == 0:
            return backend
    raise DependencyError(
        f"Rendering needs OpenGL, and no back end works here (tried {', '.join(candidates)}). "
        + ("Unset MUJOCO_GL to try the others. " if chosen else "")
        + _CURES.get(sys.platform, "On Debian or Ubuntu, run: apt-get install libosmesa6")
    )


class Camera:
    """Draws MuJoCo scenes, following the first body that moves."""

    _gl: "GLContext"

    def __init__(self) -> None:
        self._model: MjModel | None = None
        self._radius: float | None = None

    def shoot(self, model: "MjModel", data: "MjData") -> np.ndarray:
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

    def _open(self, mujoco: ModuleType, model: "MjModel") -> None:
        self.close()
        backend = gl_backend()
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


def _free(gl: "GLContext", context: "MjrContext") -> None:
    gl.make_current()
    context.free()
    gl.free()


def gymnasium_frame(env: gym.Env) -> np.ndarray:
    """A picture from an env's own `render`, whatever mode it was built with."""
    inner = env.unwrapped
    if "rgb_array" not in inner.metadata.get("render_modes", ()):
        raise ConfigError(f"{type(inner).__name__} cannot be drawn: it has no 'rgb_array' mode.")
    mode, inner.render_mode = inner.render_mode, "rgb_array"
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    try:
        return np.array(inner.render(), np.uint8)
    except gym.error.DependencyNotInstalled as error:
        raise DependencyError(f"{type(inner).__name__} cannot be drawn: {error}") from error
    finally:
        inner.render_mode = mode
