"""Gymnasium envs in worker processes, several a worker, with one round trip a step.

Workers are new interpreters, not forks, which hang once JAX or PyTorch's threads have run. They
never import the user's script, so it needs no `__main__` guard: factories travel by cloudpickle.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import time
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space

from surefoot.core import ranks, spaces, tree
from surefoot.core.errors import ConfigError, SimulatorError, brief
from surefoot.core.memory import require_memory
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import attributes, infos
from surefoot.engines.mujoco_slot import MujocoSlot, Result
from surefoot.engines.parallel import transport
from surefoot.engines.parallel.process import Worker
from surefoot.engines.runner import RunnerState
from surefoot.engines.serial import Factory, GymSlots, SavedEpisode, check_alike

_START_SECONDS = 60.0
"""What starting an interpreter and its imports may take, on top of the timeout."""
_SPIN_SECONDS = 2e-3


class WorkerPool:
    """A `Runner` of Gymnasium envs in workers. If one dies or stalls, all are stopped."""

    name: str
    observation_space: Space
    action_space: Space
    dt: float | None
    why_lost = GymSlots.why_lost

    def __init__(
        self,
        factories: Sequence[Factory],
        workers: int | None,
        limit: int | None,
        repeat: int,
        timeout: float,
    ) -> None:
        size, count = len(factories), min(workers or ranks.cores(), len(factories))
        require_memory(
            count * 2**26 + size * 4096, f"{size:,} envs in {count:,} workers", "Use fewer."
        )
        self._timeout, self._workers = timeout, list[Worker]()
        self._next_step, self._alike = transport.FIRST_STEP, False
        self._finalizer = weakref.finalize(self, _stop, self._workers, os.getpid(), timeout)
        shares = [range(i * size // count, (i + 1) * size // count) for i in range(count)]
        spin = _SPIN_SECONDS if count <= ranks.cores() else 0.0
        requests = [
            pickle.dumps(
                transport.Share(
                    sys.path, _pickled(factories[x.start : x.stop]), x.start, limit, repeat, spin
                )
            )
            for x in shares
        ]
        try:
            self._workers.extend(Worker(share) for share in shares)
            for worker in self._workers:
                worker.connect(timeout + _START_SECONDS)
            self._exchange(requests, grace=_START_SECONDS)
            built = self._exchange([transport.BUILD] * count)
            self.observation_space, self.action_space, self.dt, self.name = built[0]
            for worker, (observations, actions, *_) in zip(self._workers, built, strict=True):
                theirs = types.SimpleNamespace(observation_space=observations, action_space=actions)
                check_alike(self, theirs, 0, worker.slots.start)
                blank = spaces.zeros(actions, len(worker.slots))
                worker.actions = transport.Records(worker.folder, blank)
        except BaseException:
            self._abort()
            raise

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        self._ask("reset", lambda rows: (None if seeds is None else seeds[rows], mask[rows]))

    def step(self, action: Tree) -> Step:
        self._require_open()
        workers = self._workers
        for worker in workers:
            tree.map(
                lambda to, x, rows=worker.rows: np.copyto(to, x[rows]),
                worker.actions.arrays,
                action,
            )
        # A step that fails in one worker loses any new layout that another has announced.
        message, self._next_step = self._next_step, transport.FIRST_STEP
        layouts = self._exchange([message] * len(workers))
        self._next_step = transport.STEP
        if any(layouts):
            for worker, like in zip(workers, layouts, strict=True):
                if like is not None:
                    worker.step = transport.Records(worker.folder, vars(like), worker.actions.end)
            self._alike = all(worker.step.layout == workers[0].step.layout for worker in workers)
        if self._alike:
            return Step(**workers[0].step.read(b"".join([w.step.bytes for w in workers])))
        steps = [dict(worker.step.arrays) for worker in workers]  # whose infos differ
        info: Tree = infos.concatenate(
            [x.pop("info") for x in steps], [len(w.slots) for w in workers]
        )
        return Step(**tree.map(_joined, *steps), info=info)

    def observe(self) -> Tree:
        return tree.map(_joined, *self._ask("observe"))

    def drawn(self) -> dict[str, np.ndarray]:
        return {}

    def render(self, slot: int) -> np.ndarray:
        return self._ask_about(slot, "render")

    def on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result:
        return self._ask_about(slot, "on_mujoco", fn)

    def call(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[object]:
        return [x for results in self._ask("call", lambda _: (name, args, kwargs)) for x in results]

    def set_attr(self, name: str, value: object) -> None:
        self._ask("set_attr", lambda _: (name, value))

    def visit(self, fn: Callable[[Any], object], mask: np.ndarray) -> list[object]:
        return [x for results in self._ask("visit", lambda rows: (fn, mask[rows])) for x in results]

    def rest(self, mask: np.ndarray) -> bool:
        return all(self._ask("rest", lambda rows: (mask[rows],)))

    def changed(self) -> dict[str, bool]:
        return attributes.merged(self._ask("changed"))

    def save(self) -> RunnerState[list[SavedEpisode]]:
        """The state that `serial` would save, so it loads with any number of workers."""
        parts = self._ask("save")
        ledger = tree.map(_joined, *[part["ledger"] for part in parts])
        return {"ledger": ledger, "slots": [slot for part in parts for slot in part["slots"]]}

    def load(self, state: RunnerState[list[SavedEpisode]]) -> np.ndarray:
        def share(rows: slice) -> tuple[Tree]:
            return (
                {
                    "ledger": tree.map(lambda x: x[rows], state["ledger"]),
                    "slots": state["slots"][rows],
                },
            )

        steps = sum(slot["steps"] or 0 for slot in state["slots"])
        return _joined(*self._ask("load", share, grace=steps * self._timeout))

    def close(self) -> None:
        self._finalizer()

    def _ask(
        self,
        method: str,
        args: Callable[[slice], tuple[object, ...]] = lambda _: (),
        grace: float = 0,
    ) -> list[Any]:
        return self._exchange(
            [_pickled((method, args(w.rows))) for w in self._workers], grace=grace
        )

    def _ask_about(self, slot: int, method: str, *args: object) -> Any:
        worker = next(worker for worker in self._workers if slot in worker.slots)
        message = _pickled((method, (slot - worker.slots.start, *args)))
        return self._exchange([message], [worker], grace=_START_SECONDS)[0]

    def _exchange(
        self, messages: Sequence[bytes], workers: Sequence[Worker] | None = None, grace: float = 0
    ) -> list[Any]:
        """Send each worker its message, and return their answers."""
        self._require_open()
        workers = self._workers if workers is None else workers
        try:
            for worker, message in zip(workers, messages, strict=True):
                with contextlib.suppress(OSError):  # its death shows when we listen
                    worker.channel.send_bytes(message)
            deadline = time.monotonic() + self._timeout + grace
            answers = [self._receive(worker, workers, deadline) for worker in workers]
        except BaseException:  # Ctrl-C too: answers that are under way could never be matched up
            self._abort()
            raise
        for worker, (failure, _) in zip(workers, answers, strict=True):
            if failure is not None:
                kind, text, trace = failure
                if kind is not None:  # one of our own errors, which says all there is to say
                    raise kind(text)
                raise SimulatorError(
                    f"The env in {worker.where()} raised {text}.\nIn its worker:\n{trace}"
                )
        return [result for _, result in answers]

    def _receive(
        self, worker: Worker, others: Sequence[Worker], deadline: float
    ) -> tuple[transport.Failure | None, Any]:
        try:
            while not worker.channel.poll(0.2):
                for other in others:  # do not let one that is slow hide one that has died
                    if other.process.poll() is not None:
                        raise other.died()
                if time.monotonic() > deadline:
                    raise worker.stalled(self._timeout)
            reply = worker.channel.recv_bytes()
        except (EOFError, OSError):
            raise worker.died() from None
        return (None, None) if reply == transport.DONE else pickle.loads(reply)

    def _abort(self) -> None:
        if self._finalizer.detach():
            _stop(self._workers, os.getpid(), 1.0)

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise SimulatorError("This env's workers were stopped after a failure. Make a new env.")


def _stop(workers: list[Worker], owner: int, patience: float) -> None:
    """Give the workers so many seconds to close their envs, and then end them."""
    if os.getpid() != owner:  # a fork of the parent
        return
    deadline = time.monotonic() + patience
    with contextlib.ExitStack() as stack, contextlib.suppress(subprocess.TimeoutExpired):
        for worker in workers:
            stack.callback(worker.release)
            worker.ask_to_end()
        for worker in workers:
            worker.process.wait(max(0, deadline - time.monotonic()))


def _pickled(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"This cannot be sent to a worker process ({brief(error)}). Build what cannot be "
            "pickled inside the factory, or use engine='serial'."
        ) from error


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)
