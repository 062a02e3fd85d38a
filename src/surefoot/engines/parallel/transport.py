"""How the `parallel` engine and a worker talk: short messages, and arrays in shared memory.

The memory is a file with no name, so it goes when the last process that holds it does. It holds
the worker's position, then its actions, then its step.
"""

import mmap
import os
import select
import socket
import tempfile
import time
from typing import NamedTuple

import numpy as np

from surefoot.core import tree
from surefoot.core.errors import SurefootError
from surefoot.core.tree import Tree

BUILD, STEP, FIRST_STEP, DONE, CLOSE = b"b", b"s", b"f", b"d", b"c"
"""Messages of one byte. All others are pickles."""
_LONG = b"+"
_PAGE = mmap.ALLOCATIONGRANULARITY


Failure = tuple[type[SurefootError] | None, str, str]
"""An error in a worker: its class if it is one of ours, its message and its traceback."""


class Share(NamedTuple):
    """The first message to a worker: what it is to run."""

    path: list[str]
    factories: bytes
    """A pickle, to be loaded once `path` is `sys.path`."""
    first_slot: int
    limit: int | None
    repeat: int
    spin: float
    """The seconds for which it looks for the next message before it sleeps."""


class Channel:
    """One end of a socket. A message of one byte costs one system call at each end."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self.close = self._socket.close
        self.poller = select.poll()
        self.poller.register(descriptor, select.POLLIN)

    def send(self, message: bytes) -> None:
        if len(message) > 1:
            self._socket.sendall(_LONG + len(message).to_bytes(8))
        self._socket.sendall(message)

    def spin(self, seconds: float) -> None:
        """Look for a message for a while without sleeping: waking takes as long as a quick step."""
        until = time.perf_counter() + seconds
        while time.perf_counter() < until and not self.poller.poll(0):
            os.sched_yield()

    def receive(self) -> bytes:
        first = self._read(1)
        return self._read(int.from_bytes(self._read(8))) if first == _LONG else first

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionError("The other process has gone.")
            data += more
        return data


class Records:
    """A tree of arrays `[n, ...]` in shared memory, as one record a slot.

    So the bytes of workers with the same `layout`, joined, are the records of all their slots.
    """

    def __init__(self, descriptor: int, like: Tree, offset: int = _PAGE) -> None:
        leaves = tree.leaves(like)
        kind = np.dtype([("", x.dtype, x.shape[1:]) for x in leaves], align=True)
        self.layout = kind, tree.unflatten(like, kind.names or ())
        size = len(leaves[0]) * kind.itemsize
        self.end = offset + (size // _PAGE + 1) * _PAGE
        if os.fstat(descriptor).st_size < self.end:
            os.ftruncate(descriptor, self.end)
        self.bytes = memoryview(mmap.mmap(descriptor, self.end - offset, offset=offset))[:size]
        self.arrays = self.read(self.bytes)

    def read(self, data: bytes | memoryview) -> Tree:
        """Views of `data`, which holds any number of records."""
        kind, names = self.layout
        return tree.map(np.frombuffer(data, kind).__getitem__, names)


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("surefoot")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def position(descriptor: int) -> np.ndarray:
    """One shared integer: the slot whose env is running."""
    if os.fstat(descriptor).st_size < _PAGE:
        os.ftruncate(descriptor, _PAGE)
    return np.ndarray(1, np.int64, mmap.mmap(descriptor, _PAGE))
