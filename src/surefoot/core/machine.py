"""This process's share of the machine: its cores, its memory, and its rank under `torchrun`.

A container may hold the cores and the memory below the host's.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

import loky
import psutil

from surefoot.core.errors import TooLargeError

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_postponed: ContextVar[list[str] | None] = ContextVar("postponed", default=None)


def rank() -> int:
    """Outside a `torchrun` job, a process is rank 0 of 1."""
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def on_one_machine(processes: int) -> bool:
    """Whether `torchrun` started so many processes on this machine alone."""
    return os.environ.get("LOCAL_WORLD_SIZE") == str(processes)


def cores() -> int:
    """How many cores this process can keep busy."""
    return _cores_among(visible_cores())


def cores_for_rank() -> int:
    """This process's share of them, where a machine has several ranks."""
    return max(1, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def visible_cores() -> int:
    """The cores that it may be scheduled on, by which libraries size their thread pools."""
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has none
        return len(_process(os.getpid()).cpu_affinity() or ())
    return psutil.cpu_count() or 1


# Both of these read files, and each iteration of training asks for the cores.
_process = functools.cache(psutil.Process)
_cores_among = functools.cache(lambda visible: loky.cpu_count())


def require_memory(
    nbytes: float, what: str, cure: str, capacity: float | None = None, *, to_train: bool = False
) -> None:
    """Refuse a size that cannot fit, before the operating system kills the process for it.

    `capacity` defaults to the host's memory. With `to_train`, only training will allocate it.
    """
    capacity = host_memory() if capacity is None else capacity
    if nbytes <= capacity:
        return
    refusal = (
        f"{what} would need about {nbytes / 2**30:,.1f} GiB of memory, and there is "
        f"{capacity / 2**30:,.1f} GiB. {cure}"
    )
    if not to_train or (refusals := _postponed.get()) is None:
        raise TooLargeError(refusal)
    refusals.append(refusal)


@contextlib.contextmanager
def postponed_refusals(refusals: list[str] | None) -> Iterator[None]:
    """Within, memory `to_train` is refused by adding to this list, if there is one.

    So a policy loads on a robot's computer, which has no room for what training needs.
    """
    outer = _postponed.set(refusals)
    try:
        yield
    finally:
        _postponed.reset(outer)


@functools.cache
def host_memory() -> float:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    for group in _memory_control_groups():
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such limit, or "max"
                limits.append(int((group / name).read_text()))
    return min(limits)


def _memory_control_groups() -> Iterator[Path]:
    """Where Linux keeps this process's limits: its groups and all above, in cgroup 1 or 2."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                root = _CGROUPS / "memory" if controllers else _CGROUPS
                group = PurePosixPath(path.lstrip("/"))
                yield from (root / x for x in (group, *group.parents))
