"""Refuse sizes that cannot fit, before the operating system kills the process for them."""

import contextlib
import contextvars
from collections.abc import Iterator

from surefoot.core.errors import TooLargeError
from surefoot.core.machine import host_memory

_checking = contextvars.ContextVar("checking", default=True)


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
