"""A process that calls functions for its parent, talks to it meanwhile, and dies with it.

It is one of loky's, which do not run the parent's main script again. loky's executor would not
serve, since one worker's crash fails the calls of all, and a call cannot report until it returns.

This file imports no PyTorch, so that a new worker ignores Ctrl-C before that slow import.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
from loky.backend import get_context
from loky.backend.utils import kill_process_tree

from surefoot.core.references import without_current_folder

_TERMINATE = "terminate"


class Worker:
    """The parent's end. Each function that it sends is called with the `Parent` as its argument."""

    def __init__(self, environment: dict[str, str], import_path: list[str]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self._process = get_context("loky").Process(
            target=_serve, args=(theirs, import_path), env=environment
        )
        with theirs, without_current_folder():  # for loky's own helper processes too
            self._process.start()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a death
            self.connection.send_bytes(cloudpickle.dumps(message))

    def receive(self) -> tuple[str, Any]:
        """What the function told its `Parent`, or `"printed"` and a line, or `"died"` and why."""
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join()
        code = self._process.exitcode
        how = f"ended with code {code}" if code >= 0 else f"was ended by signal {-code}"
        return "died", f"its process {how}{', as when memory runs out' if code == -9 else ''}."

    def terminate(self) -> None:
        """Have it raise SIGTERM itself, since on Windows a sent one would end it unsaved."""
        self.send(_TERMINATE)

    def dismiss(self) -> None:
        """Have it exit once its call has returned."""
        self.send(None)

    def close(self, seconds: float) -> None:
        """Give it so long to exit, and then kill it."""
        self._process.join(seconds)
        if self._process.is_alive():
            kill_process_tree(self._process)
        self.connection.close()


class Parent:
    """The worker's end."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.RLock()
        self._inbox = queue.SimpleQueue[Any]()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, value: object = None) -> None:
        with self._sending:
            self._connection.send((kind, value))

    def receive(self) -> Any:
        return pickle.loads(self._inbox.get())

    def _listen(self) -> None:
        """Exit as soon as the parent is gone, so that after a kill no folder is still in use."""
        try:
            while True:
                if (message := self._connection.recv_bytes()) == cloudpickle.dumps(_TERMINATE):
                    signal.raise_signal(signal.SIGTERM)
                else:
                    self._inbox.put(message)
        finally:
            os._exit(1)


class _Printed(io.RawIOBase):
    """Hands whole lines to the parent, which can print them without tearing its progress bars."""

    def __init__(self, parent: Parent) -> None:
        self._parent, self._unfinished = parent, b""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            self._parent.send("printed", line.decode(errors="replace").rstrip())
        return len(data)


def _serve(connection: Connection, import_path: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and passes it on
    sys.path[:] = import_path
    # Any processes that a simulator starts must start as they would from the parent.
    del os.environ["PYTHONSAFEPATH"]
    multiprocessing.set_start_method(None, force=True)
    parent = Parent(connection)
    os.dup2(2, 1)  # standard output is kept for the parent's results
    sys.stdout = sys.stderr = io.TextIOWrapper(
        _Printed(parent), "utf-8", "backslashreplace", write_through=True
    )
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
    while function := parent.receive():
        function(parent)
