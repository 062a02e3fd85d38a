"""Sums over the processes of a `torchrun` job. In one process they change nothing."""

import contextlib
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

_alone = threading.Event()


def processes() -> int:
    """How many processes train together."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def sum_over_ranks(x: Tensor) -> Tensor:
    """The sum of `x` over all processes. It can stand inside a compiled update."""
    return x if processes() == 1 else _all_reduce(x)


def mean_over_ranks(x: Tensor) -> Tensor:
    """The mean of `x` over all processes. It can stand inside a compiled update."""
    return x if processes() == 1 else _all_reduce(x) / processes()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within, every other process is taken to hold the same values, and none is waited for."""
    _alone.set()
    try:
        yield
    finally:
        _alone.clear()


@torch.library.custom_op("surefoot::all_reduce", mutates_args=())
def _all_reduce(x: Tensor) -> Tensor:
    if _alone.is_set():
        return x.contiguous() * processes()
    place = x.device if x.is_cuda else "cpu"  # gloo reaches no other device
    summed = x.to(place, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(summed)
    return summed.to(x.device)


@_all_reduce.register_fake
def _(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)
