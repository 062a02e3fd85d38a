"""`surefoot doctor`: what works on this machine, and the cure for what does not."""

import contextlib
import importlib
import io
import platform
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from surefoot import __version__, bridge
from surefoot.bridge import host, jax_setup
from surefoot.compiling import cuda_graphs, toolchain
from surefoot.core import files, machine
from surefoot.core.errors import DependencyError, SurefootError, brief, how_to_install
from surefoot.engines.mujoco import gl_backend
from surefoot.envs.make import make

_CORE = ("torch", "numpy", "gymnasium", "mujoco", "safetensors")
_EXTRAS = {
    "jax": ("jax", "brax", "mujoco-mjx"),
    "playground": ("playground",),
    "warp": ("mujoco-mjx", "warp-lang"),
    "robotics": ("gymnasium-robotics",),
    "play": ("viser",),
    "video": ("imageio-ffmpeg",),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "sb3": ("stable-baselines3",),
    "torchrl": ("torchrl",),
}
_MODULES = {"mujoco-mjx": "mujoco.mjx", "playground": "mujoco_playground", "warp-lang": "warp"}
"""The module of each package whose name it does not share."""
_REINSTALL_FOR_DRIVER = "Reinstall PyTorch and JAX for this driver."

Finding = tuple[str, str, str]
"""`ok`, `note` or `FAIL`; the subject; and what was found."""


def doctor() -> int:
    failed = False
    for status, subject, text in _findings():
        failed |= status == "FAIL"
        print(f"{status:<5} {subject:<20} {text}", flush=True)
    return int(failed)


def _findings() -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.platform()}"
    yield "ok", f"surefoot {__version__}", f"{system}, {machine.cores_for_rank()} cores"
    yield _attempt("core", partial(_imports, _CORE), "Reinstall Surefoot in a fresh environment.")
    yield _attempt("native", partial(_steps, "Hopper-v5", "native"), "Reinstall mujoco.")
    if jax_setup.installed("llvmlite"):
        yield _attempt("simd", partial(_steps, "Hopper-v5", "simd"), "Use engine='native'.")
    yield _attempt("parallel", partial(_steps, "CartPole-v1", "parallel"), "Use engine='serial'.")
    status, subject, text = _attempt(
        "run folders", _locks_and_replaces, "Keep runs in another folder."
    )
    yield "ok" if status == "ok" else "note", subject, text  # another folder may work
    for extra, packages in _EXTRAS.items():
        if all(map(jax_setup.installed, packages)):
            pinned = [f"{name}=={jax_setup.installed(name)}" for name in packages]
            cure = f"Run: pip install --force-reinstall --no-deps {' '.join(pinned)}"
            yield _attempt(f"extra {extra}", partial(_imports, packages), cure)
        else:
            yield "note", f"extra {extra}", f"Not installed. For it, run: {how_to_install(extra)}"
    if conflict := jax_setup.version_conflict("generalized"):
        yield "FAIL", "versions", conflict
    for device in host.present_devices():
        yield _attempt(f"device {device}", partial(_copy_to, device), _REINSTALL_FOR_DRIVER)
        reason = toolchain.try_out(device)
        captures = device.type in cuda_graphs.RECORDERS
        without = "Kernels are not fused" if captures else "Updates run eagerly"
        text = f"{without}, because {reason}." if reason else "Updates can be compiled."
        yield "note" if reason else "ok", f"compiler {device}", text
        if captures:
            yield _attempt(f"graphs {device}", partial(_replays, device), "Pass compile=False.")
        if jax_setup.installed("jax"):
            yield _attempt(f"bridge {device}", partial(_round_trip, device), _REINSTALL_FOR_DRIVER)
    if torch.version.cuda and not torch.cuda.is_available():
        yield "note", "device cuda", "PyTorch is built for CUDA but finds no GPU. Check nvidia-smi."
    try:
        yield "ok", "rendering", f"OpenGL through {gl_backend()}."
    except DependencyError as error:
        yield "note", "rendering", str(error)


def _attempt(subject: str, check: Callable[[], str], cure: str) -> Finding:
    try:
        return "ok", subject, check()
    except SurefootError as error:
        return "FAIL", subject, str(error)
    except Exception as error:
        return "FAIL", subject, f"{brief(error)}. {cure}"


def _imports(packages: tuple[str, ...]) -> str:
    with jax_setup.quietly(), contextlib.redirect_stderr(io.StringIO()):
        for name in packages:
            importlib.import_module(_MODULES.get(name, name.replace("-", "_")))
    return ", ".join(f"{name} {jax_setup.installed(name)}" for name in packages)


def _steps(task: str, engine: str) -> str:
    with make(task, 2, engine=engine, seed=0) as env, make(task, 2, engine="serial", seed=0) as own:
        if not env.rollout(3).final_obs.allclose(own.rollout(3).final_obs, atol=0.1):
            raise RuntimeError("it does not step as Gymnasium's own env does")
    return f"Steps {task}."


def _locks_and_replaces() -> str:
    """In the current folder, where runs go by default."""
    with tempfile.TemporaryDirectory(prefix=".surefoot-", dir=".") as name:
        held, second = files.lock(Path(name, "lock")), files.lock(Path(name, "lock"))
        for lock in filter(None, (held, second)):
            lock.release()
        if second or not held:
            raise RuntimeError("a lock here does not keep a second run out")
        for text in ("old", "new"):
            with files.replacing(Path(name, "file")) as temporary:
                temporary.write_text(text)
    return "This folder has locks, and replaces files whole."


def _replays(device: torch.device) -> str:
    x = torch.zeros(4, device=device)
    torch.add(x, x)  # a kernel must have run before it is captured
    replay = cuda_graphs.Replay(lambda x: [torch.add(x, x)], [x], device)
    if replay(torch.arange(4.0, device=device))[0].tolist() != [0, 2, 4, 6]:
        raise RuntimeError("a replay gave wrong numbers")
    return "A CUDA graph is captured and replayed."


def _copy_to(device: torch.device) -> str:
    values = host.to_host(torch.arange(7))
    if (host.to_host(host.to_tensor(values, device) * 2) != 2 * values).any():
        raise RuntimeError("a copy came back changed")
    return f"{torch.cuda.get_device_name(device)} works." if device.type == "cuda" else "Works."


def _round_trip(device: torch.device) -> str:
    """A misaligned row through JAX and back, with its gradient."""
    matrix = torch.arange(15.0, device=device).view(5, 3).requires_grad_()
    result = bridge.torch_function(lambda x: x * x)(matrix[1])
    (gradient,) = torch.autograd.grad(result.sum(), matrix)
    if result.tolist() != [9, 16, 25] or gradient[1].tolist() != [6, 8, 10]:
        raise RuntimeError("values came back changed")
    return f"Values and gradients cross to JAX on {bridge.to_jax(matrix).device} and back."
