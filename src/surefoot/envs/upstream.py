"""Mends for other libraries' tasks that fail on today's MuJoCo or JAX.

Each shows one module of theirs a library as it expects it. No other code sees the difference.
"""

import functools
import importlib
import sys
import types
from collections.abc import Callable

import gymnasium as gym
from packaging.version import Version


def build_mended(factory: Callable[[], gym.Env]) -> gym.Env:
    """A user's factory may itself be the first to import Gymnasium-Robotics."""
    mended = mend_robotics.cache_info().currsize
    try:
        return factory()
    except AssertionError:
        if mended or "gymnasium_robotics" not in sys.modules:
            raise
        mend_robotics()
        return factory()
    finally:
        if "gymnasium_robotics" in sys.modules:
            mend_robotics()


@functools.cache
def mend_robotics() -> None:
    """Gymnasium-Robotics asks whether a NumPy integer is among MuJoCo's joint types, which recent
    MuJoCo denies. Plain integers compare as it expects."""
    import mujoco

    kinds = {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()}
    joints = types.SimpleNamespace(**kinds)
    _show("gymnasium_robotics.utils.mujoco_utils", "mujoco", mjtJoint=joints)


@functools.cache
def mend_brax() -> None:
    """Brax's fluid forces, which its swimmer needs, give `clip` an argument that JAX renamed."""
    import jax.numpy as jnp

    rename = {"a_min": "min", "a_max": "max"}
    clip: Callable[..., object] = jnp.clip

    def either_clip(*args: object, **kwargs: object) -> object:
        return clip(*args, **{rename.get(name, name): value for name, value in kwargs.items()})

    _show("brax.fluid", "jp", clip=either_clip)


@functools.cache
def mend_playground() -> None:
    """Playground's reachers compare versions as text, by which 3.17 comes before 3.3."""
    import mujoco

    if Version(mujoco.__version__) >= Version("3.10") and mujoco.__version__ < "3.3":
        _show("mujoco_playground._src.dm_control_suite.reacher", "mujoco", __version__="3.9.0")


def _show(module: str, library: str, **changes: object) -> None:
    """Give `module`, under its name `library`, a copy of that library with `changes`."""
    names = vars(importlib.import_module(module))
    if library in names:
        names[library] = types.SimpleNamespace(**vars(names[library]) | changes)
