"""The one path between host memory and a device.

Whole buffers move, never per-slot slices. Every copy has ended when its function returns, so no
source is reused and no result is read too early. Nothing float64 reaches a device.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from surefoot.core import tree
from surefoot.core.errors import DeviceError, brief, notify
from surefoot.core.machine import host_memory
from surefoot.core.spaces import tensor_dtype
from surefoot.core.tree import Tree

Device = torch.device | str
CPU = torch.device("cpu")

_tensor_dtype = functools.cache(tensor_dtype)
_AS_DELIVERED = {np.dtype(kind) for kind in (np.float32, bool, np.int64)}


def present_devices() -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [CPU, *gpus, *[torch.device("mps", 0)] * torch.backends.mps.is_available()]


def best_device() -> torch.device:
    """`cuda` if there is one, else `mps`, else the CPU. One that does not work is passed over."""
    kind = present_devices()[-1].type
    try:
        return resolve_device(kind)
    except DeviceError as error:
        why = brief(error.__cause__ or error)[:150]
        notify(f"using the CPU, because {kind} does not work here ({why})")
        return CPU


def resolve_device(device: Device) -> torch.device:
    """The device as tensors on it report it (`cuda:0` for `cuda`), once it is known to work."""
    if device == "auto":
        return best_device()
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:  # torchrun: one GPU a process
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        if torch.device(device).type == "meta":
            raise ValueError("it holds no data")
        return torch.zeros(1, device=device).device  # a kernel, which a card may lack
    except Exception as error:
        present = map(str, present_devices())
        raise DeviceError(
            f"The device {str(device)!r} is not available ({brief(error)[:100]}). Use one of "
            f"{', '.join(present)}, or install a PyTorch build and a driver for it."
        ) from error


def capacity(device: torch.device) -> float:
    """The bytes of memory that a device has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else host_memory()


def sender(device: torch.device) -> Callable[[np.ndarray], torch.Tensor]:
    """A function that makes a new tensor on `device` from an array. Floats become float32."""

    def copy(array: np.ndarray) -> torch.Tensor:
        if array.dtype in _AS_DELIVERED:
            return torch.from_numpy(array.copy())
        return torch.from_numpy(array.astype(_tensor_dtype(array.dtype), "C"))

    return copy if device == CPU else lambda array: copy(array).to(device)


def to_host(value: Any) -> np.ndarray:
    """A new array with the values of any tensor, array or nested list."""
    if isinstance(value, torch.Tensor):
        if value.dtype.itemsize < 4 and value.is_floating_point():  # NumPy has no bfloat16
            value = value.float()
        if not value.is_cpu:
            value = value.detach().contiguous().cpu()
        return value.numpy(force=True).copy()
    return np.array(value, order="C")


def to_tensor(value: Any, device: torch.device) -> torch.Tensor:
    """A tensor or array as a tensor on `device`, with its graph. Floats become float32."""
    if not isinstance(value, torch.Tensor):
        return sender(device)(np.asarray(value))
    if value.dtype is not torch.float32 and value.is_floating_point():
        value = value.float()
    if value.device == device:
        return value
    if not value.is_cpu and device.type not in ("cpu", value.device.type):
        value = value.cpu()
    return value.contiguous().to(device)


def move(values: Tree, device: torch.device) -> Tree:
    """`to_tensor` for each leaf."""
    return tree.map(lambda leaf: to_tensor(leaf, device), values)
