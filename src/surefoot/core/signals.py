"""Ctrl-C and SIGTERM during training: noted until a good moment, but not through a long wait."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_received: list[int] = []
_waiting = threading.Event()


class Abandoned(KeyboardInterrupt):
    """A signal cut a wait short. The work in hand is half done, and must not be saved.

    For a `KeyboardInterrupt`, `subprocess` gives its child a moment to remove half-written files.
    """


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields a list that SIGINT and SIGTERM are noted in. A second Ctrl-C acts at once."""
    global _received
    if threading.current_thread() is not threading.main_thread():
        yield []
        return
    outer, _received = _received, []
    usual = {number: signal.signal(number, _note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield _received
    finally:
        _received = outer
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def long_wait() -> Iterator[None]:
    """A signal that is being deferred raises `Abandoned` here, in place of any error that it
    caused, as by ending a child process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _waiting.set()
        if _received:
            raise Abandoned
        yield
    except Exception:
        if _received:
            raise Abandoned from None
        raise
    finally:
        _waiting.clear()


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.append(number)
    if _waiting.is_set():
        _waiting.clear()  # so that cleaning up is not cut short in turn
        raise Abandoned
