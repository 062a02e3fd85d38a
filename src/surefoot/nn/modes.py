"""PyTorch's global modes, from which an agent is shielded: it always learns in plain float32."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch


class Defaults(NamedTuple):
    """What a new tensor is made with."""

    dtype: torch.dtype
    device: torch.device


PLAIN = Defaults(torch.float32, torch.device("cpu"))
users_defaults = ContextVar("users_defaults", default=PLAIN)
"""Within `plain_torch`, those that hold outside it. The user's own env must still get them."""


@contextlib.contextmanager
def using(defaults: Defaults) -> Iterator[Defaults]:
    """Make new tensors with these defaults. It gives those that held before."""
    before = Defaults(torch.get_default_dtype(), torch.get_default_device())
    with contextlib.ExitStack() as stack:
        if before.device != defaults.device:
            stack.enter_context(defaults.device)
        if before.dtype != defaults.dtype:
            stack.callback(torch.set_default_dtype, before.dtype)
            torch.set_default_dtype(defaults.dtype)
        yield before


@contextlib.contextmanager
def plain_torch(defaults: Defaults = PLAIN) -> Iterator[None]:
    """Gradients on, no inference mode, no autocast, and new tensors as float32 on the CPU."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if (before := stack.enter_context(using(defaults))) != defaults:
            stack.callback(users_defaults.reset, users_defaults.set(before))
        yield
