"""Where this process stands in a `torchrun` job. Outside one it is rank 0 of 1."""

import os

from surefoot.core import machine


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if world_size() > 1 else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def on_one_machine(processes: int) -> bool:
    """Whether `torchrun` started so many processes on this machine alone."""
    return os.environ.get("LOCAL_WORLD_SIZE") == str(processes)


def cores() -> int:
    """This process's share of the cores that it may run on."""
    return max(1, machine.cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
