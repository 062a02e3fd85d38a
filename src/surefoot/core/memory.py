"""Refuse sizes that cannot fit, before the operating system kills the process for them."""

import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from surefoot.core.errors import TooLargeError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_checking = contextvars.ContextVar("checking", default=True)


@functools.cache
def host_memory() -> float:
    """The bytes of RAM that this process may use, or infinity where that cannot be known."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(nbytes: float, what: str, cure: str, capacity: float | None = None) -> None:
    """Raise unless `nbytes` fit in `capacity`, which defaults to the host's memory."""
    if nbytes < 2**26 or not checking():
        return
    capacity = host_memory() if capacity is None else capacity
    if nbytes > capacity:
        raise TooLargeError(
            f"{what} would need about {nbytes / 2**30:,.1f} GiB of memory, and there is "
            f"{capacity / 2**30:,.1f} GiB. {cure}"
        )


def checking() -> bool:
    return _checking.get()


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """For building what will never be filled: `require_memory` refuses nothing."""
    token = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(token)
