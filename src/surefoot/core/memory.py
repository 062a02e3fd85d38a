"""Refuse sizes that cannot fit, before the operating system kills the process for them."""

import contextlib
import contextvars
from collections.abc import Iterator

from surefoot.core import machine

_checking = contextvars.ContextVar("checking", default=True)


def require_memory(nbytes: float, what: str, cure: str, capacity: float | None = None) -> None:
    """Raise unless `nbytes` fit in `capacity`, which defaults to the host's memory."""
    if checking():  # MOVED
        machine.require_memory(nbytes, what, cure, capacity)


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
