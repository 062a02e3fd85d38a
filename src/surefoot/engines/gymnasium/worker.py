"""The program of a worker of the `parallel` engine, and how its parent talks to it.

A worker runs its share of the slots as `serial` would, and imports no PyTorch of its own. Messages
go through `multiprocessing.connection`. Actions and steps lie in mapped files in its folder.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Listener
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import cloudpickle
import numpy as np
import psutil

from surefoot.core import spaces, tree
from surefoot.core.errors import SurefootError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines.gymnasium.serial import GymSlots
from surefoot.engines.runner import LocalRunner

BUILD, STEP, FIRST_STEP, DONE, CLOSE = b"b", b"s", b"f", b"d", b"c"
"""Messages of one byte. Any other, but for the `Share`, is a pickled function of the runner."""
POSITION, ACTIONS, RESULTS = "position", "actions", "results"
STACKS, STACKS_WANTED = "stacks", "stacks-wanted"
"""The files in a worker's folder."""

Failure = tuple[type[SurefootError] | None, str, str]
"""An error in a worker: its class if it is one of ours, its message and its traceback."""

_give_way = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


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

    def __init__(self, path: Path, like: Tree) -> None:
        leaves = tree.leaves(like)
        kind = np.dtype([("", x.dtype, x.shape[1:]) for x in leaves], align=True)
        self.layout = kind, tree.unflatten(like, kind.names or ())
        self.bytes = _shared(path, len(leaves[0]) * kind.itemsize).data
        self.arrays = self.read(self.bytes)

    def read(self, data: bytes | memoryview) -> Tree:
        """Views of `data`, which holds any number of records."""
        kind, names = self.layout
        return tree.map(np.frombuffer(data, kind).__getitem__, names)


def position(folder: Path) -> np.ndarray:
    """One shared integer: the slot whose env is running."""
    return _shared(folder / POSITION, 8).view(np.int64)


def _shared(path: Path, size: int) -> np.ndarray:
    with path.open("ab") as file:  # written out, so that a full disk is an error and no crash
        file.write(bytes(max(0, size - file.tell())))
    return np.memmap(path, np.uint8, "r+", shape=size)


class _Server:
    """Answers the parent's messages, of which the first is a `Share` and the second `BUILD`.

    They are two so that slow imports do not count against the timeout of building the envs.
    """

    def __init__(self, folder: Path) -> None:
        self.share: Share | None = None
        self.runner: LocalRunner | None = None
        self._folder = folder
        self._info_layout: Sequence[tuple[str, object, object]] = ()

    def answer(self, message: bytes) -> object:
        if self.share is None:
            self.share = share = pickle.loads(message)
            sys.path[:] = share.path
            self._factories = pickle.loads(share.factories)
            return None
        if self.runner is None:
            slots = GymSlots(self._factories, self.share.first_slot, position(self._folder))
            self.runner = LocalRunner(slots, self.share.limit, self.share.repeat)
            blank = spaces.zeros(slots.action_space, slots.size)
            self._actions = Records(self._folder / ACTIONS, blank).arrays
            return slots.observation_space, slots.action_space, self.runner.dt, slots.name
        if message in (STEP, FIRST_STEP):
            step = self.runner.step(tree.map(np.ndarray.copy, self._actions))
            return self._publish(step, message == FIRST_STEP)
        return pickle.loads(message)(self.runner)

    def _publish(self, step: Step, first: bool) -> Step | None:
        """Write a step to shared memory. Returns it too, if its layout is new to the parent."""
        layout = [(key, value.dtype, value.shape) for key, value in step.info.items()]
        is_new = first or layout != self._info_layout
        if is_new:
            self._info_layout = layout
            self._results = tree.leaves(Records(self._folder / RESULTS, vars(step)).arrays)
        for shared, value in zip(self._results, tree.leaves(vars(step)), strict=True):
            shared[...] = value
        return step if is_new else None


def _serve(channel: Channel, folder: Path) -> None:
    server = _Server(folder)
    try:
        while True:
            _spin(channel, server.share.spin if server.share else 0)
            if (message := channel.recv_bytes()) == CLOSE:
                break
            try:
                result = server.answer(message)
                reply = DONE if result is None else cloudpickle.dumps((None, result))
            except Exception as error:
                ours = type(error) if isinstance(error, SurefootError) else None
                failure = (ours, f"{error}" if ours else repr(error), traceback.format_exc())
                reply = pickle.dumps((failure, None))
            channel.send_bytes(reply)
    except (EOFError, OSError):  # the parent is gone, and cannot clear up
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        if server.runner is not None:
            server.runner.close()


def _spin(channel: Channel, seconds: float) -> None:
    """Look for a message for a while without sleeping: waking takes as long as a quick step."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until and not channel.poll():
        _give_way()


def _watch_parent(invitation: Invitation, stacks: IO[str]) -> None:
    """Write our stack when asked, and end with the parent, even if an env has stalled."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent, wanted = psutil.Process(invitation.parent), invitation.folder / STACKS_WANTED
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            if wanted.exists():
                faulthandler.dump_traceback(stacks)
                wanted.unlink(missing_ok=True)
            time.sleep(0.25)
    time.sleep(1)  # for the envs to close, if they can
    shutil.rmtree(invitation.folder, ignore_errors=True)
    kill_with_children(psutil.Process())


def kill_with_children(process: psutil.Process) -> None:
    """An env may have started processes of its own."""
    for member in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.Error):
            member.kill()


def main() -> None:
    # The parent may want our state for a last save. Unlike SIG_IGN, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    invitation: Invitation = pickle.load(sys.stdin.buffer)
    stacks = (invitation.folder / STACKS).open("w")
    faulthandler.enable(stacks, all_threads=False)
    threading.Thread(target=_watch_parent, args=(invitation, stacks), daemon=True).start()
    with Listener(invitation.address, authkey=invitation.key) as listener:
        channel = listener.accept()
    _serve(channel, invitation.folder)


if __name__ == "__main__":
    main()
