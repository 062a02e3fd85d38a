"""Where this process stands in a `torchrun` job. Outside one it is rank 0 of 1."""

import os


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def on_one_machine(processes: int) -> bool:
    """Whether `torchrun` started so many processes on this machine alone."""
    return os.environ.get("LOCAL_WORLD_SIZE") == str(processes)


def cores() -> int:
    """This process's share of the cores that it may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    usable = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
