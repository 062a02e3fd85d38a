"""`surefoot doctor`: what works on this machine, and the cure for what does not."""

import platform
from collections.abc import Callable, Iterator

import torch

from surefoot import __version__, bridge
from surefoot.bridge import host, jax_setup
from surefoot.compiling import toolchain
from surefoot.core import ranks
from surefoot.core.errors import DependencyError, SurefootError, brief
from surefoot.engines import rendering

_CORE = ("torch", "numpy", "gymnasium", "mujoco", "safetensors")
_EXTRAS = {
    "jax": ("jax", "brax", "mujoco-mjx"),
    "playground": ("playground",),
    "robotics": ("gymnasium-robotics",),
    "play": ("viser",),
    "video": ("imageio-ffmpeg",),
    "tensorboard": ("tensorboard",),
    "onnx": ("onnx", "onnxscript"),
    "sb3": ("stable-baselines3",),
    "torchrl": ("torchrl",),
}

Finding = tuple[str, str, str]
"""`ok`, `note` or `FAIL`; the subject; and what was found."""


def doctor() -> int:
    failed = False
    for status, subject, text in _findings():
        failed |= status == "FAIL"
        print(f"{status:<5} {subject:<20} {text}", flush=True)
    return int(failed)


def _findings() -> Iterator[Finding]:
    machine = f"Python {platform.python_version()}, {platform.platform()}, {ranks.cores()} cores"
    yield "ok", f"surefoot {__version__}", machine
    yield "ok", "core", _versions(_CORE)
    for extra, packages in _EXTRAS.items():
        if all(map(jax_setup.installed, packages)):
            yield "ok", f"extra {extra}", _versions(packages)
        else:
            yield "note", f"extra {extra}", f'Not installed. For it, run: pip install ".[{extra}]"'
    if conflict := jax_setup.version_conflict("generalized"):
        yield "FAIL", "versions", conflict
    for device in host.present_devices():
        yield _attempt(f"device {device}", lambda d=device: _copy_to(d))  # type: ignore[misc]
        reason = toolchain.try_out(device)
        text = f"Updates run eagerly, because {reason}." if reason else "Updates can be compiled."
        yield "note" if reason else "ok", f"compiler {device}", text
        if jax_setup.installed("jax"):
            yield _attempt(f"bridge {device}", lambda d=device: _round_trip(d))  # type: ignore[misc]
    if torch.version.cuda and not torch.cuda.is_available():
        yield "note", "device cuda", "PyTorch is built for CUDA but finds no GPU. Check nvidia-smi."
    try:
        yield "ok", "rendering", f"OpenGL through {rendering.gl_backend()}."
    except DependencyError as error:
        yield "note", "rendering", str(error)


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return "ok", subject, check()
    except SurefootError as error:
        return "FAIL", subject, str(error)
    except Exception as error:
        return "FAIL", subject, f"{brief(error)}. Reinstall PyTorch and JAX for this driver."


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


def _versions(packages: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {jax_setup.installed(name)}" for name in packages)
