"""Importing JAX and its simulators: quietly, cached on disk, and only in versions that work."""

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Iterator
from importlib import metadata
from types import ModuleType

from packaging.version import Version

from surefoot.core import machine
from surefoot.core.errors import DependencyError, brief, notify, require
from surefoot.core.files import cache_folder

_KNOWN_GOOD = 'pip install "jax>=0.10" "brax>=0.14.2" mujoco==3.17.0 mujoco-mjx==3.17.0'


def import_jax() -> ModuleType:
    jax = require("jax", "jax")
    _keep_to_our_share(jax)
    return jax


@functools.cache
def _keep_to_our_share(jax: ModuleType) -> None:
    """At its first operation JAX opens every GPU, and starts a thread for each core of the host."""
    import torch

    if machine.cores() < machine.visible_cores():
        os.environ.setdefault("PJRT_NPROC", str(machine.cores()))
    own = os.environ.get("LOCAL_RANK")
    has_own_gpu = own and machine.world_size() > 1 and int(own) < torch.cuda.device_count()
    if has_own_gpu and jax.config.values["jax_cuda_visible_devices"] == "all":
        jax.config.update("jax_cuda_visible_devices", own)


def jax_has_gpu() -> bool:
    """Whether MJX would run on a GPU. JAX is imported only if it has a plugin that could."""
    plugins = metadata.entry_points(group="jax_plugins")
    if not (plugins and installed("mujoco-mjx")):
        return False
    try:
        return import_jax().default_backend() == "gpu"
    except Exception as error:  # a plugin fails in its own way
        notify(f"JAX is not used, because its GPU does not start ({brief(error)[:150]})")
        return False


def import_simulator(module: str, extra: str = "jax") -> ModuleType:
    """Import Brax, MJX or Playground, having checked the versions that it would run on."""
    import_jax()
    if problem := version_conflict():
        raise DependencyError(problem)
    cache_compilations()
    with quietly():
        return require(module, extra)


def import_warp() -> None:
    """MJX holds a copy of MuJoCo Warp, which needs Warp itself."""
    import_simulator("mujoco.mjx", "warp")
    require("warp", "warp")


def version_conflict(brax_backend: str | None = None) -> str | None:
    """What is wrong with the installed set of JAX packages, and the cure."""
    jax, brax, mujoco, mjx = map(installed, ("jax", "brax", "mujoco", "mujoco-mjx"))
    if jax and jax < Version("0.10"):
        problem = f"jax {jax} is too old"
    elif mujoco and mjx and mujoco.release[:2] != mjx.release[:2]:
        problem = f"mujoco {mujoco} and mujoco-mjx {mjx} must have the same version"
    elif (
        brax
        and mujoco
        and brax_backend not in (None, "mjx")
        and brax <= Version("0.14.2")
        and mujoco >= Version("4.1")
    ):
        problem = f"Brax {brax}'s {brax_backend} backend fails on mujoco {mujoco}"
    else:
        return None
    return f"{problem}. Run: {_KNOWN_GOOD}"


def installed(package: str) -> Version | None:
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def cache_compilations() -> None:
    """Turn on JAX's cache of compiled programs, unless the user has set it up or turned it off."""
    config = import_jax().config
    if config.jax_compilation_cache_dir is not None or not config.jax_enable_compilation_cache:
        return
    from jax.experimental.compilation_cache import compilation_cache

    try:
        (cache_folder() / "jax").mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # a read-only home only costs time
    config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    compilation_cache.reset_cache()  # or JAX keeps to what it decided at its first compilation


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Brax and MJX print notices about their own plans and optional parts."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        warnings.filterwarnings("ignore", module=r"(brax|mujoco|mujoco_playground|jax)(\.|$)")
        yield
