"""Gymnasium envs in worker processes, several a worker, with one round trip a step.

Workers are new interpreters, not forks, which hang once JAX or PyTorch's threads have run. They
never import the user's script, so it needs no `__main__` guard: factories travel by cloudpickle.
"""

import contextlib
import os
import pickle
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import psutil
from gymnasium import Space

from surefoot.core import machine, spaces, tree
from surefoot.core.errors import ConfigError, SimulatorError, brief
from surefoot.core.machine import require_memory
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import infos
from surefoot.engines.gymnasium import worker as program
from surefoot.engines.gymnasium.serial import Factory, GymSlots, check_alike
from surefoot.engines.runner import LocalRunner, Result

_START_SECONDS = 60.0
"""What starting an interpreter and its imports may take, on top of the timeout."""
_SPIN_SECONDS = 2e-3
_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class Worker:
    """A worker's process as the parent sees it: starting it, looking into it and ending it."""

    channel: program.Channel
    """Set by `connect`."""
    actions: program.Records
    results: program.Records
    """These two are set once the worker has told of their layout."""

    def __init__(self, slots: range) -> None:
        self.slots = slots
        self.rows = slice(slots.start, slots.stop)
        self.folder = Path(tempfile.mkdtemp(prefix="surefoot-worker-"))
        self.position = program.position(self.folder)
        self.position[0] = -1
        self._invitation = program.Invitation(os.getpid(), self.folder, secrets.token_bytes())
        search_path = os.pathsep.join(path for path in sys.path if path)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", program.__name__],
            stdin=subprocess.PIPE,
            env={**os.environ, **dict.fromkeys(_ONE_THREAD, "1"), "PYTHONPATH": search_path},
            start_new_session=True,  # a signal to the whole group is the parent's to act on
        )
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin as pipe:  # `connect` sees a death
            pickle.dump(self._invitation, pipe)

    def connect(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            with contextlib.suppress(OSError, EOFError):  # it is not listening yet
                self.channel = Client(self._invitation.address, authkey=self._invitation.key)
                return
            if time.monotonic() > deadline:
                raise self.stalled(seconds)
            time.sleep(0.01)
        raise self.died()

    def where(self) -> str:
        slot = int(self.position[0])
        return (
            f"slot {slot}" if slot in self.slots else f"slots {self.slots[0]} to {self.slots[-1]}"
        )

    def stalled(self, seconds: float) -> SimulatorError:
        return SimulatorError(
            f"The env in {self.where()} did not answer in {seconds:g} seconds, so the workers were "
            f"stopped. If it is only slow, pass make a longer timeout.{self._stack()}"
        )

    def died(self) -> SimulatorError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        code = self.process.returncode
        how = f"was killed by signal {-code}" if code and code < 0 else f"exited with code {code}"
        return SimulatorError(
            f"The worker {how} in {self.where()}. Look above for its output, check that memory has "
            f"not run out, or use engine='serial' to debug the env.{self._stack()}"
        )

    def ask_to_end(self) -> None:
        if not hasattr(self, "channel"):
            self._kill()
            return
        with contextlib.suppress(OSError):  # a fork of the parent may hold the channel open
            self.channel.send_bytes(program.CLOSE)
        self.channel.close()

    def release(self) -> None:
        self._kill()
        self.process.wait()
        for shared in ("position", "actions", "results"):  # Windows keeps a file while it is mapped
            vars(self).pop(shared, None)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _kill(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                program.kill_with_children(psutil.Process(self.process.pid))

    def _stack(self) -> str:
        """Where it stands, or stood when it crashed, as its fault handler reports."""
        wanted, stacks = self.folder / program.STACKS_WANTED, self.folder / program.STACKS
        wanted.touch()
        deadline = time.monotonic() + 2
        while wanted.exists() and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        text = stacks.read_text(errors="replace")[:8192].strip() if stacks.exists() else ""
        return f"\nIn its worker:\n{text}" if text else ""


class WorkerPool:
    """The `LocalRunner`s of several workers, as one. If one dies or stalls, all are stopped."""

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
        size, count = len(factories), min(workers or machine.cores_for_rank(), len(factories))
        require_memory(
            count * 2**26 + size * 4096, f"{size:,} envs in {count:,} workers", "Use fewer."
        )
        self.size, self._timeout, self._workers = size, timeout, list[Worker]()
        self._next_step, self._same_layout = program.FIRST_STEP, False
        self._finalizer = weakref.finalize(self, _stop, self._workers, os.getpid(), timeout)
        shares = [range(i * size // count, (i + 1) * size // count) for i in range(count)]
        spin = _SPIN_SECONDS if count <= machine.cores_for_rank() else 0.0
        requests = [
            pickle.dumps(
                program.Share(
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
            built = self._exchange([program.BUILD] * count)
            self.observation_space, self.action_space, self.dt, self.name = built[0]
            for worker, (observations, actions, *_) in zip(self._workers, built, strict=True):
                theirs = types.SimpleNamespace(observation_space=observations, action_space=actions)
                check_alike(self, theirs, 0, worker.slots.start)
                blank = spaces.zeros(actions, len(worker.slots))
                worker.actions = program.Records(worker.folder / program.ACTIONS, blank)
        except BaseException:
            self._abort()
            raise

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        self._run(
            partial(LocalRunner.reset, seeds=None if seeds is None else seeds[x], mask=mask[x])
            for x in self._rows()
        )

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
        message, self._next_step = self._next_step, program.FIRST_STEP
        layouts = self._exchange([message] * len(workers))
        self._next_step = program.STEP
        if any(layouts):
            for worker, like in zip(workers, layouts, strict=True):
                if like is not None:
                    worker.results = program.Records(worker.folder / program.RESULTS, vars(like))
            self._same_layout = all(
                worker.results.layout == workers[0].results.layout for worker in workers
            )
        if self._same_layout:
            return Step(**workers[0].results.read(b"".join([w.results.bytes for w in workers])))
        steps = [dict(worker.results.arrays) for worker in workers]  # whose infos differ
        info: Tree = infos.concatenate(
            [x.pop("info") for x in steps], [len(w.slots) for w in workers]
        )
        return Step(**tree.map(_joined, *steps), info=info)

    def observe(self) -> Tree:
        return tree.map(_joined, *self._run(LocalRunner.observe for _ in self._workers))

    def save(self) -> Tree:
        """The state that `serial` would save, so it loads with any number of workers."""
        parts = self._run(LocalRunner.save for _ in self._workers)
        counters = tree.map(_joined, *[part["ledger"] for part in parts])
        return {"ledger": counters, "slots": [slot for part in parts for slot in part["slots"]]}

    def load(self, state: Tree) -> np.ndarray:
        def part(rows: slice) -> Tree:
            counters = tree.map(lambda x: x[rows], state["ledger"])
            return {"ledger": counters, "slots": state["slots"][rows]}

        steps_to_replay = sum(slot["steps"] or 0 for slot in state["slots"])
        loads = (partial(LocalRunner.load, state=part(rows)) for rows in self._rows())
        return _joined(*self._run(loads, grace=steps_to_replay * self._timeout))

    def apply(
        self, fn: Callable[[LocalRunner, np.ndarray], Result], mask: np.ndarray, grace: float = 0
    ) -> list[Result]:
        calls = (partial(LocalRunner.apply, fn=fn, mask=mask[rows]) for rows in self._rows())
        return [result for (result,) in self._run(calls, grace)]

    def close(self) -> None:
        self._finalizer()

    def _rows(self) -> list[slice]:
        return [worker.rows for worker in self._workers]

    def _run(self, calls: Iterable[Callable[[LocalRunner], Any]], grace: float = 0) -> list[Any]:
        """Have each worker run its function on its runner."""
        return self._exchange([_pickled(call) for call in calls], grace)

    def _exchange(self, messages: Sequence[bytes], grace: float = 0) -> list[Any]:
        """Send each worker its message, and return their answers."""
        self._require_open()
        try:
            for worker, message in zip(self._workers, messages, strict=True):
                with contextlib.suppress(OSError):  # its death shows when we listen
                    worker.channel.send_bytes(message)
            deadline = time.monotonic() + self._timeout + grace
            answers = [self._receive(worker, deadline) for worker in self._workers]
        except BaseException:  # Ctrl-C too: answers that are under way could never be matched up
            self._abort()
            raise
        for worker, (failure, _) in zip(self._workers, answers, strict=True):
            if failure is not None:
                kind, text, trace = failure
                if kind is not None:  # one of our own errors, which says all there is to say
                    raise kind(text)
                raise SimulatorError(
                    f"The env in {worker.where()} raised {text}.\nIn its worker:\n{trace}"
                )
        return [result for _, result in answers]

    def _receive(self, worker: Worker, deadline: float) -> tuple[program.Failure | None, Any]:
        try:
            while not worker.channel.poll(0.2):
                for other in self._workers:  # do not let one that is slow hide one that has died
                    if other.process.poll() is not None:
                        raise other.died()
                if time.monotonic() > deadline:
                    raise worker.stalled(self._timeout)
            reply = worker.channel.recv_bytes()
        except (EOFError, OSError):
            raise worker.died() from None
        return (None, None) if reply == program.DONE else pickle.loads(reply)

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
