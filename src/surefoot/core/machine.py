"""The cores and memory that this process may use, which a container may hold below the host's."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    return int(min(visible_cores(), _cpu_quota()))


def visible_cores() -> int:
    """Those that it may be scheduled on, by which libraries size their thread pools."""
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has none
        return len(_process(os.getpid()).cpu_affinity() or ())
    return psutil.cpu_count() or 1


_process = functools.cache(psutil.Process)  # to make one reads files, and each iteration asks


@functools.cache
def host_memory() -> float:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    for folder in _control_groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


@functools.cache
def _cpu_quota() -> float:
    quotas = [math.inf]
    for folder in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match [number for name in names for number in _numbers(folder / name)]:
                case [quota, period] if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas)


def _control_groups(controller: str) -> Iterator[Path]:
    """Where Linux keeps this process's limits: its groups and all above, in cgroup 1 or 2."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = _CGROUPS / controller if controllers else _CGROUPS
                group = PurePosixPath(path.lstrip("/"))
                yield from (root / x for x in (group, *group.parents))


def _numbers(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # no such limit, or "max"
        return []
