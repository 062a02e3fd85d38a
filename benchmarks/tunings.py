"""The settings at which a peer is tried. Which is best depends on the workload and the machine."""

import os
from collections.abc import Callable
from functools import partial

from benchmarks.harness import Contestant, Work

Tunings = dict[str, Contestant]


def as_it_is(set_up: Callable[..., Work], *args: object) -> Tunings:
    return {"": partial(set_up, *args)}


def pinned_or_not(set_up: Callable[..., Work], *args: object) -> Tunings:
    return {"pinned": partial(set_up, *args, True), "unpinned": partial(set_up, *args, False)}


def on_threads(set_up: Callable[..., Work], *args: object) -> Tunings:
    """With one thread and with one for each core, in PyTorch and in XLA."""
    return {
        "one thread" if threads == 1 else f"{threads} threads": partial(
            _with_threads, threads, partial(set_up, *args)
        )
        for threads in sorted({1, _cores()})
    }


def _with_threads(threads: int, contestant: Contestant) -> Work:
    import torch

    if threads == 1:
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)  # checks that cost peers time
    return contestant()


def _cores() -> int:
    from surefoot.core.machine import cores  # late, so that `against` can choose the version

    return cores()
