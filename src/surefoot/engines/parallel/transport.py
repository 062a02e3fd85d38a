"""How the `parallel` engine and a worker talk: short messages, and arrays in shared memory.

Messages go through `multiprocessing.connection`. The memory is a mapped file in a temporary folder
of the worker's own, which holds the worker's position, then its actions, then its step.
"""

import mmap
import sys
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from surefoot.core import tree
from surefoot.core.errors import SurefootError
from surefoot.core.tree import Tree

BUILD, STEP, FIRST_STEP, DONE, CLOSE = b"b", b"s", b"f", b"d", b"c"
"""Messages of one byte. All others are pickles."""
MEMORY, STACKS, STACKS_WANTED = "memory", "stacks", "stacks-wanted"
"""The files in a worker's folder."""
_PAGE = mmap.ALLOCATIONGRANULARITY


Failure = tuple[type[SurefootError] | None, str, str]
"""An error in a worker: its class if it is one of ours, its message and its traceback."""


class Channel(Protocol):
    """A connection of `multiprocessing`, whose class is another on Windows."""

    def send_bytes(self, buf: bytes, /) -> None: ...
    def recv_bytes(self) -> bytes: ...
    def poll(self, timeout: float = 0.0, /) -> bool: ...
    def close(self) -> None: ...


class Invitation(NamedTuple):
    """What a worker reads from its standard input, in order to be reached."""

    parent: int
    folder: Path
    key: bytes

    @property
    def address(self) -> str:
        """Not within the folder, whose path may be longer than a socket's may be."""
        places = {"linux": "\0", "win32": "\\\\.\\pipe\\"}
        return places.get(sys.platform, "/tmp/") + f"{self.folder.name}-channel"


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


class Records:
    """A tree of arrays `[n, ...]` in shared memory, as one record a slot.

    So the bytes of workers with the same `layout`, joined, are the records of all their slots.
    """

    def __init__(self, folder: Path, like: Tree, offset: int = _PAGE) -> None:
        leaves = tree.leaves(like)
        kind = np.dtype([("", x.dtype, x.shape[1:]) for x in leaves], align=True)
        self.layout = kind, tree.unflatten(like, kind.names or ())
        size = len(leaves[0]) * kind.itemsize
        self.end = offset + (size // _PAGE + 1) * _PAGE
        self.bytes = _mapped(folder, offset, self.end)[:size]
        self.arrays = self.read(self.bytes)

    def read(self, data: bytes | memoryview) -> Tree:
        """Views of `data`, which holds any number of records."""
        kind, names = self.layout
        return tree.map(np.frombuffer(data, kind).__getitem__, names)


def position(folder: Path) -> np.ndarray:
    """One shared integer: the slot whose env is running."""
    return np.ndarray(1, np.int64, _mapped(folder, 0, _PAGE))


def _mapped(folder: Path, start: int, end: int) -> memoryview:
    with open(folder / MEMORY, "a+b") as file:
        file.write(bytes(max(0, end - file.tell())))  # so a full disk is an error, and no crash
        file.flush()
        return memoryview(mmap.mmap(file.fileno(), end - start, offset=start))
