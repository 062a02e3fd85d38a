"""A worker of the `parallel` engine: `python -m surefoot.engines.parallel.worker`.

It runs its share of the slots by the same rules as `serial`, and imports no PyTorch of its own.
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
from typing import IO

import cloudpickle
import numpy as np
import psutil

from surefoot.core import spaces, tree
from surefoot.core.errors import SurefootError
from surefoot.core.records import Step
from surefoot.engines.parallel.transport import (
    BUILD,
    CLOSE,
    DONE,
    FIRST_STEP,
    STACKS,
    STACKS_WANTED,
    STEP,
    Channel,
    Invitation,
    Records,
    Share,
    position,
)
from surefoot.engines.runner import LocalRunner
from surefoot.engines.serial import Factory, GymSlots

_give_way = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class _Server:
    def __init__(self, folder: Path, share: Share, factories: list[Factory]) -> None:
        self._folder = folder
        slots = GymSlots(factories, share.first_slot, position(folder))
        self.runner = LocalRunner(slots, share.limit, share.repeat)
        self._actions = Records(folder, spaces.zeros(slots.action_space, slots.size))
        self._signature: Sequence[tuple[str, object, object]] = ()

    def step(self, first: bool) -> Step | None:
        """Step, into shared memory. Returns the step too when its layout is new to the parent."""
        step = self.runner.step(tree.map(np.ndarray.copy, self._actions.arrays))
        signature = [(key, value.dtype, value.shape) for key, value in step.info.items()]
        changed = first or signature != self._signature
        if changed:
            self._signature = signature
            self._results = tree.leaves(Records(self._folder, vars(step), self._actions.end).arrays)
        for shared, value in zip(self._results, tree.leaves(vars(step)), strict=True):
            shared[...] = value
        return step if changed else None


def _serve(channel: Channel, folder: Path) -> None:
    share: Share | None = None
    factories: list[Factory] = []
    server: _Server | None = None

    def answer(message: bytes) -> object:
        nonlocal share, factories, server
        if server is not None:
            if message in (STEP, FIRST_STEP):
                return server.step(message == FIRST_STEP)
            method, args = pickle.loads(message)
            return getattr(server.runner, method)(*args)
        if share is not None and message == BUILD:
            server = _Server(folder, share, factories)
            runner = server.runner
            return runner.observation_space, runner.action_space, runner.dt, runner.name
        share = pickle.loads(message)
        sys.path[:] = share.path
        factories = pickle.loads(share.factories)  # which imports what they need
        return None

    try:
        while True:
            _spin(channel, share.spin if share else 0)
            if (message := channel.recv_bytes()) == CLOSE:
                break
            try:
                result = answer(message)
                reply = DONE if result is None else cloudpickle.dumps((None, result))
            except Exception as error:
                ours = type(error) if isinstance(error, SurefootError) else None
                failure = (ours, f"{error}" if ours else repr(error), traceback.format_exc())
                reply = pickle.dumps((failure, None))
            channel.send_bytes(reply)
    except (EOFError, OSError):  # the parent is gone, and cannot clear up
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        if server is not None:
            server.runner.close()


def _spin(channel: Channel, seconds: float) -> None:
    """Look for a message for a while without sleeping: waking takes as long as a quick step."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until and not channel.poll():
        _give_way()


def _watch(invitation: Invitation, stacks: IO[str]) -> None:
    """Even from within an env that has stalled: say where, and end with the parent."""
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
    threading.Thread(target=_watch, args=(invitation, stacks), daemon=True).start()
    with Listener(invitation.address, authkey=invitation.key) as listener:
        channel = listener.accept()
    _serve(channel, invitation.folder)


if __name__ == "__main__":
    main()
