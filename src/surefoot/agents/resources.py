"""How many CPU threads training uses, and whether its device has the memory for it."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch
from torch import nn

from surefoot.bridge import host
from surefoot.core import machine
from surefoot.core.errors import TooLargeError

_WORTH_THREADS = 2**23
"""The multiplications in a forward pass, from which several threads are quicker than one."""

_postponed: ContextVar[list[str] | None] = ContextVar("postponed", default=None)


def multiplications(modules: Iterable[nn.Module]) -> int:
    """Roughly the multiplications that one row takes through all of `modules`."""
    total = 0
    for module in modules:
        reuse = 400 if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) else 1
        total += reuse * sum(p.numel() for p in module.parameters(recurse=False))
    return total


@contextlib.contextmanager
def threads_for(multiplications: int) -> Iterator[None]:
    """Hold PyTorch to one thread, unless a forward pass of this size is worth more.

    Waking a thread costs more than a small network's products take, and PyTorch's threads then
    spin for milliseconds on the very cores that the simulator's threads need.
    """
    usual = torch.get_num_threads()
    # PyTorch counts the host's cores, of which a container may have only a few.
    wanted = min(usual, machine.cores()) if usual > 1 and multiplications >= _WORTH_THREADS else 1
    if wanted == usual:
        yield
        return
    torch.set_num_threads(wanted)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def require_training_memory(nbytes: float, what: str, cure: str, device: torch.device) -> None:
    """Raise a `TooLargeError` unless `device` has room for what training will allocate later."""
    try:
        machine.require_memory(nbytes, what, cure, host.capacity(device))
    except TooLargeError as error:
        if (refusals := _postponed.get()) is None:
            raise
        refusals.append(str(error))


@contextlib.contextmanager
def postponed_refusals(enabled: bool) -> Iterator[list[str]]:
    """If `enabled`, `require_training_memory` lists its refusals and raises none.

    So a policy loads on a robot's computer, which has no room for what training needs.
    """
    refusals: list[str] = []
    outer = _postponed.set(refusals if enabled else None)
    try:
        yield refusals
    finally:
        _postponed.reset(outer)
