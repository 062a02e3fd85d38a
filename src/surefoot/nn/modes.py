"""PyTorch's global modes, from which an agent is shielded: it always learns in plain float32."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

users_dtype = ContextVar("users_dtype", default=torch.float32)
"""Within `plain_torch`, the default type that holds outside it."""


@contextlib.contextmanager
def plain_torch(device: str = "cpu") -> Iterator[None]:
    """Gradients on, no inference mode, no autocast, and new tensors as float32 on `device`."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != device:
            stack.enter_context(torch.device(device))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(users_dtype.reset, users_dtype.set(dtype))
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        yield
