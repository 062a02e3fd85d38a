"""A worker of the `parallel` engine: `python -m surefoot.engines.parallel.worker FD FD FD FD`.

It runs its share of the slots by the same rules as `serial`, and imports no PyTorch of its own.
"""

import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence

import cloudpickle
import numpy as np

from surefoot.core import spaces, tree
from surefoot.core.errors import SurefootError
from surefoot.core.records import Step
from surefoot.engines.parallel.transport import (
    BUILD,
    CLOSE,
    DONE,
    FIRST_STEP,
    STEP,
    Channel,
    Records,
    Share,
    position,
)
from surefoot.engines.runner import LocalRunner
from surefoot.engines.serial import Factory, GymSlots

DUMP_STACK = getattr(signal, "SIGUSR1", 0)


class _Server:
    def __init__(self, descriptor: int, share: Share, factories: list[Factory]) -> None:
        self._descriptor = descriptor
        slots = GymSlots(factories, share.first_slot, position(descriptor))
        self.runner = LocalRunner(slots, share.limit, share.repeat)
        self._actions = Records(descriptor, spaces.zeros(slots.action_space, slots.size))
        self._signature: Sequence[tuple[str, object, object]] = ()

    def step(self, first: bool) -> Step | None:
        """Step, into shared memory. Returns the step too when its layout is new to the parent."""
        step = self.runner.step(tree.map(np.ndarray.copy, self._actions.arrays))
        signature = [(key, value.dtype, value.shape) for key, value in step.info.items()]
        changed = first or signature != self._signature
        if changed:
            self._signature = signature
            self._results = tree.leaves(
                Records(self._descriptor, vars(step), self._actions.end).arrays
            )
        for shared, value in zip(self._results, tree.leaves(vars(step)), strict=True):
            shared[...] = value
        return step if changed else None


def _serve(channel: Channel, descriptor: int) -> None:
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
            server = _Server(descriptor, share, factories)
            runner = server.runner
            return runner.observation_space, runner.action_space, runner.dt, runner.name
        share = pickle.loads(message)
        sys.path[:] = share.path
        factories = pickle.loads(share.factories)  # which imports what they need
        return None

    try:
        while True:
            channel.spin(share.spin if share else 0)
            if (message := channel.receive()) == CLOSE:
                break
            try:
                result = answer(message)
                reply = DONE if result is None else cloudpickle.dumps((None, result))
            except Exception as error:
                ours = type(error) if isinstance(error, SurefootError) else None
                failure = (ours, f"{error}" if ours else repr(error), traceback.format_exc())
                reply = pickle.dumps((failure, None))
            channel.send(reply)
    except ConnectionError:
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
    _serve(Channel(channel), memory_file)
