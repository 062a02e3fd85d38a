"""A worker of the `parallel` engine: `python -m surefoot.envs.engines.worker FD FD FD FD`.

It runs its share of the slots by the same rules as `serial`, and imports no PyTorch of its own.
"""

import faulthandler
import mmap
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space

from surefoot.core import spaces, tree, waiting
from surefoot.core.errors import SurefootError
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.envs.engines.runner import Runner
from surefoot.envs.engines.serial import GymSimulator

BUILD, STEP, FIRST_STEP, DONE = b"b", b"s", b"f", b"d"
"""Whole messages, as is an empty one to close. A step's data is in shared memory. All other
messages are pickles."""
HEADER = mmap.ALLOCATIONGRANULARITY
"""The first bytes of shared memory, which say what slot the worker is at."""
DUMP_STACK = getattr(signal, "SIGUSR1", 0)
_ALIGNMENT = 64


class Buffers:
    """Arrays in one worker's shared memory, laid out alike in both processes.

    The memory is a file with no name, so it goes when the last process that holds it does.
    """

    def __init__(self, descriptor: int, layout: Tree, offset: int = HEADER) -> None:
        sizes = [-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in tree.leaves(layout)]
        self.end = offset + (sum(sizes) // HEADER + 1) * HEADER
        if os.fstat(descriptor).st_size < self.end:
            os.ftruncate(descriptor, self.end)
        memory = mmap.mmap(descriptor, self.end - offset, offset=offset)
        starts = iter(np.cumsum([0, *sizes]))
        self.arrays = tree.map(lambda x: np.ndarray(x.shape, x.dtype, memory, next(starts)), layout)


def position(descriptor: int) -> np.ndarray:
    """One shared integer: the slot whose env is running."""
    return np.ndarray(1, np.int64, mmap.mmap(descriptor, HEADER))


def action_buffers(descriptor: int, space: Space, size: int) -> Buffers:
    return Buffers(descriptor, spaces.zeros(space, size))


class _Server:
    def __init__(self, descriptor: int, request: dict[str, Any]) -> None:
        self._descriptor, first = descriptor, request["first_slot"]
        simulator = GymSimulator(request["factories"], first, position(descriptor))
        self.runner = Runner(simulator, request["limit"], request["repeat"])
        self._actions = action_buffers(descriptor, simulator.action_space, simulator.size)
        self._signature: Any = None

    def step(self, first: bool) -> Step | None:
        """Step, into shared memory. Returns the step too when its layout is new to the parent."""
        step = self.runner.step(tree.map(np.ndarray.copy, self._actions.arrays))
        signature = [(key, value.dtype, value.shape) for key, value in step.info.items()]
        changed = first or signature != self._signature
        if changed:
            self._signature = signature
            self._results = tree.leaves(Buffers(self._descriptor, step, self._actions.end).arrays)
        for shared, value in zip(self._results, tree.leaves(vars(step)), strict=True):
            shared[...] = value
        return step if changed else None


def _serve(connection: Connection, descriptor: int) -> None:
    server: Any = None
    request: dict[str, Any] = {}
    poller = select.poll()
    poller.register(connection, select.POLLIN)

    def answer(message: bytes) -> Any:
        nonlocal server
        if message in (STEP, FIRST_STEP):
            return server.step(message == FIRST_STEP)
        if message == BUILD:
            server = _Server(descriptor, request)
            runner = server.runner
            return runner.observation_space, runner.action_space, runner.dt, runner.name
        if request:
            method, args = pickle.loads(message)
            return getattr(server.runner, method)(*args)
        request.update(pickle.loads(message))
        sys.path[:] = request["path"]
        request["factories"] = pickle.loads(request["factories"])  # which imports what they need
        return None

    try:
        while True:
            waiting.spin(poller, request.get("spin", 0))
            if not (message := connection.recv_bytes()):
                break
            try:
                result = answer(message)
                reply = DONE if result is None else cloudpickle.dumps((None, result))
            except Exception as error:
                ours = type(error) if isinstance(error, SurefootError) else None
                failure = (ours, f"{error}" if ours else repr(error), traceback.format_exc())
                reply = pickle.dumps((failure, None))
            connection.send_bytes(reply)
    except (EOFError, ConnectionError):
        pass  # the parent has closed the env, or is gone
    finally:
        if server is not None:
            server.runner.close()


def _follow_parent(lifeline: int) -> None:
    """End with the parent, even from within an env that has stalled."""
    os.read(lifeline, 1)
    time.sleep(1)  # for the envs to close, if they can
    os.killpg(0, signal.SIGKILL)  # this worker, and what its envs have started


if __name__ == "__main__":
    # The parent may want our state for a last save. Unlike SIG_IGN, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    channel, memory_file, parent, stacks = map(int, sys.argv[1:])
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(DUMP_STACK, stacks, all_threads=True)
    for inherited in (channel, memory_file, parent, stacks):
        os.set_inheritable(inherited, False)
    threading.Thread(target=_follow_parent, args=(parent,), daemon=True).start()
    _serve(Connection(channel), memory_file)
