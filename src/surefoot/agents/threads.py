"""PyTorch's CPU threads, held to one where more would be slower.

Waking a thread costs more than a small network's products take, and PyTorch's threads then spin
for milliseconds on the very cores that the simulator's threads need.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from surefoot.core import machine

_SMALL = 2**23
"""Multiplications in a forward pass."""


def weight(modules: Iterable[nn.Module]) -> int:
    """Roughly the multiplications that one row takes through all of `modules`."""
    total = 0
    for module in modules:
        reuse = 400 if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) else 1
        total += reuse * sum(p.numel() for p in module.parameters(recurse=False))
    return total


@contextlib.contextmanager
def suited_to(multiplications: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    # PyTorch counts the host's cores, of which a container may have only a few.
    wanted = min(usual, machine.cores()) if usual > 1 and multiplications >= _SMALL else 1
    if wanted == usual:
        yield
        return
    torch.set_num_threads(wanted)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
