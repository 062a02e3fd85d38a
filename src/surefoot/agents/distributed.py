"""Data parallelism: under `torchrun`, every process runs the same script and they learn as one.

Gradients and statistics are summed where they are computed (see `nn.across_ranks`). This module
starts the group and carries the rest.
"""

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
import torch.distributed as dist

from surefoot.compiling import cuda_graphs
from surefoot.core import machine
from surefoot.core.errors import DependencyError

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(minutes=10)
"""How long a process waits for one that has stalled. One that dies is noticed at once."""


def join(device: torch.device) -> None:
    """Start the process group, if this is a `torchrun` job and its script has not."""
    if machine.world_size() == 1 or _joined():
        return
    if not dist.is_available():
        raise DependencyError(
            "This build of PyTorch has no torch.distributed, so its processes cannot learn as one. "
            "Leave out torchrun, or install a build that has it."
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    if machine.on_one_machine(size):
        # torchrun's store outlives a restart, with the dead processes' addresses in it.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    has_nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has none
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    atexit.register(_leave)


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()  # builds for Jetson have nothing else


def _leave() -> None:
    if _joined():
        cuda_graphs.release()
        dist.destroy_process_group()


@contextlib.contextmanager
def learning() -> Iterator[None]:
    """Afterwards the group can be destroyed, by us or by the user's script, without hanging."""
    try:
        yield
    finally:
        if _joined():
            cuda_graphs.release()


def from_first(value: T) -> T:
    """Rank 0's value, on every rank."""
    if not _joined():
        return value
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def to_first(value: T) -> list[T]:
    """Every rank's value, in order, on rank 0. The others get an empty list."""
    if not _joined():
        return [value]
    values = [value] * machine.world_size() * (machine.rank() == 0)  # to be overwritten
    dist.gather_object(value, values or None)
    return values


def anywhere(*flags: bool) -> list[bool]:
    """For each flag, whether any rank has set it. Ranks must stop and save together."""
    if not _joined():
        return list(flags)
    votes = torch.tensor(
        flags, dtype=torch.int32, device="cuda" if dist.get_backend() == "nccl" else "cpu"
    )
    dist.all_reduce(votes)
    return [vote > 0 for vote in votes.tolist()]


@torch.no_grad()
def share(parameters: Iterable[torch.Tensor]) -> None:
    """Give every rank the values that rank 0 has."""
    for parameter in parameters if _joined() else ():
        value = parameter if parameter.is_cuda else parameter.cpu()
        dist.broadcast(value, 0)
        parameter.copy_(value)
