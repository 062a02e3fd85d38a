"""The `parallel` engine: Gymnasium envs in workers, several each, with one round trip a step.

Workers are new interpreters, not forks, which hang once JAX or PyTorch's threads have run. They
import neither PyTorch nor the user's script, so that needs no `__main__` guard. Factories travel by
cloudpickle, messages by `multiprocessing.connection`, and actions and steps in mapped files.
"""

import contextlib
import faulthandler
import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import cloudpickle
import numpy as np
import psutil
from gymnasium import Space

from surefoot.core import machine, spaces, tree
from surefoot.core.errors import ConfigError, SimulatorError, SurefootError, brief
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import infos, registered
from surefoot.engines.runner import LocalRunner, OnRunner, Result
from surefoot.engines.serial import Factory, GymSlots, check_alike

if TYPE_CHECKING:
    from multiprocessing.connection import _ConnectionBase as Channel

STEP, FIRST_STEP, DONE, CLOSE = b"s", b"f", b"d", b"c"
"""Messages of one byte. Any other to a worker is a pickled function of its `Server`."""
POSITION, ACTIONS, RESULTS = "position", "actions", "results"
STACKS, STACKS_WANTED = "stacks", "stacks-wanted"
"""The files in a worker's folder."""

_START_SECONDS = 60.0
"""What starting an interpreter and its imports may take, on top of the timeout."""
_SPIN_SECONDS = 2e-3
_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

_give_way = getattr(os, "sched_yield", partial(time.sleep, 0))


class Invitation(NamedTuple):
    """What a worker reads from its standard input as it starts."""

    parent: int
    folder: Path
    key: bytes
    path: list[str]
    spin: float
    """The seconds for which it looks for the next message before it sleeps."""

    @property
    def address(self) -> str:
        """Not within the folder, whose path may be longer than a socket's may be."""
        places = {"linux": "\0", "win32": "\\\\.\\pipe\\"}
        return places.get(sys.platform, "/tmp/") + f"{self.folder.name}-channel"


class Failure(NamedTuple):
    """A worker's answer after an error."""

    text: str
    ours: type[SurefootError] | None = None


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


def _position(folder: Path) -> np.ndarray:
    """One shared integer: the slot whose env is running."""
    return _shared(folder / POSITION, 8).view(np.int64)


def _shared(path: Path, size: int) -> np.ndarray:
    with path.open("ab") as file:  # written out, so that a full disk is an error and no crash
        file.write(bytes(max(0, size - file.tell())))
    return np.memmap(path, np.uint8, "r+", shape=size)


class Worker:
    """A worker's process as the parent sees it: starting it, looking into it and ending it."""

    channel: "Channel"
    """Set by `connect`."""
    actions: Records
    results: Records
    """These two are set once the worker has told of their layout."""

    def __init__(self, slots: range, spin: float) -> None:
        self.slots = slots
        self.rows = slice(slots.start, slots.stop)
        self.folder = Path(tempfile.mkdtemp(prefix="surefoot-worker-"))
        self.position = _position(self.folder)
        self.position[0] = -1
        key = secrets.token_bytes()
        self._invitation = Invitation(os.getpid(), self.folder, key, sys.path, spin)
        search_path = os.pathsep.join(path for path in sys.path if path)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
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
        slot, slots = int(self.position[0]), self.slots
        return f"slot {slot}" if slot in slots else f"slots {slots[0]} to {slots[-1]}"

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
            self.channel.send_bytes(CLOSE)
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
                _kill_with_children(psutil.Process(self.process.pid))

    def _stack(self) -> str:
        """Where it stands, or stood when it crashed, as its fault handler reports."""
        wanted, stacks = self.folder / STACKS_WANTED, self.folder / STACKS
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

    def __init__(
        self,
        factories: Sequence[Factory],
        workers: int | None,
        limit: int | None,
        repeat: int,
        timeout: float,
    ) -> None:
        size, count = len(factories), min(workers or machine.cores_for_rank(), len(factories))
        nbytes = count * 2**26 + size * 4096
        machine.require_memory(nbytes, f"{size:,} envs in {count:,} workers", "Use fewer.")
        self.size, self._timeout, self._workers = size, timeout, list[Worker]()
        self._next_step, self._same_layout = FIRST_STEP, False
        self._finalizer = weakref.finalize(self, _stop, self._workers, os.getpid(), timeout)
        shares = [range(i * size // count, (i + 1) * size // count) for i in range(count)]
        spin = _SPIN_SECONDS if count <= machine.cores_for_rank() else 0.0
        receive = partial(Server.receive, specs=registered.to_send())
        deliveries = [_pickled(partial(receive, given=factories[x.start : x.stop])) for x in shares]
        try:
            self._workers.extend(Worker(share, spin) for share in shares)
            for worker in self._workers:
                worker.connect(timeout + _START_SECONDS)
            self._exchange(deliveries, grace=_START_SECONDS)
            build = partial(Server.build, limit=limit, repeat=repeat)
            built = self._exchange([_pickled(partial(build, first=x.start)) for x in shares])
            self.observation_space, self.action_space, self.dt, self.name = built[0]
            for worker, (observations, actions, *_) in zip(self._workers, built, strict=True):
                theirs = types.SimpleNamespace(observation_space=observations, action_space=actions)
                check_alike(self, theirs, 0, worker.slots.start)
                blank = spaces.zeros(actions, len(worker.slots))
                worker.actions = Records(worker.folder / ACTIONS, blank)
        except BaseException:
            self._abort()
            raise

    def reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        parts = ((None if seeds is None else seeds[x.rows], mask[x.rows]) for x in self._workers)
        self._run(LocalRunner.reset, parts)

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
        message, self._next_step = self._next_step, FIRST_STEP
        layouts = self._exchange([message] * len(workers))
        self._next_step = STEP
        if any(layouts):
            for worker, like in zip(workers, layouts, strict=True):
                if like is not None:
                    worker.results = Records(worker.folder / RESULTS, vars(like))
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
        return tree.map(_joined, *self._run(LocalRunner.observe))

    def save(self) -> Tree:
        """The state that `serial` would save, so it loads with any number of workers."""
        parts = self._run(LocalRunner.save)
        counters = tree.map(_joined, *[part["ledger"] for part in parts])
        return {"ledger": counters, "slots": [slot for part in parts for slot in part["slots"]]}

    def load(self, state: Tree) -> np.ndarray:
        def part(rows: slice) -> Tree:
            counters = tree.map(lambda x: x[rows], state["ledger"])
            return {"ledger": counters, "slots": state["slots"][rows]}

        steps_to_replay = sum(slot["steps"] or 0 for slot in state["slots"])
        parts = ([part(worker.rows)] for worker in self._workers)
        return _joined(*self._run(LocalRunner.load, parts, steps_to_replay * self._timeout))

    def apply(self, fn: OnRunner[Result], mask: np.ndarray, grace: float = 0) -> list[Result]:
        parts = self._run(fn, ([mask[worker.rows]] for worker in self._workers), grace)
        return [result for part in parts for result in part or ()]

    def close(self) -> None:
        self._finalizer()

    def _run(
        self, fn: Callable[..., Any], args: Iterable[Sequence[object]] = (), grace: float = 0
    ) -> list[Any]:
        """Have each worker call `fn` with its runner, and with its own arguments if any."""
        calls = [partial(Server.run, fn=fn, args=own) for own in args or [()] * len(self._workers)]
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
        for worker, answer in zip(self._workers, answers, strict=True):
            if isinstance(answer, Failure):
                if answer.ours:  # which says all there is to say
                    raise answer.ours(answer.text)
                raise SimulatorError(f"The env in {worker.where()} raised {answer.text}")
        return answers

    def _receive(self, worker: Worker, deadline: float) -> Any:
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
        return None if reply == DONE else pickle.loads(reply)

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


class Server:
    """What runs in a worker: its share of the slots, as `serial` would run them."""

    runner: LocalRunner

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._info_layout: Sequence[tuple[str, object, object]] = ()

    def receive(self, given: Sequence[Factory], specs: list[bytes]) -> None:
        """Apart from `build`, so that slow imports do not count against the timeout."""
        registered.take_in(specs)
        self._factories = given

    def build(self, first: int, limit: int | None, repeat: int) -> tuple[Space, Space, object, str]:
        slots = GymSlots(self._factories, first, _position(self._folder))
        self.runner = LocalRunner(slots, limit, repeat)
        blank = spaces.zeros(slots.action_space, slots.size)
        self._actions = Records(self._folder / ACTIONS, blank).arrays
        return slots.observation_space, slots.action_space, self.runner.dt, slots.name

    def run(self, fn: Callable[..., Result], args: Sequence[object]) -> Result:
        return fn(self.runner, *args)

    def step(self, first: bool) -> Step | None:
        """Write a step to shared memory. Returns it too, if its layout is new to the parent."""
        step = self.runner.step(tree.map(np.ndarray.copy, self._actions))
        layout = [(key, value.dtype, value.shape) for key, value in step.info.items()]
        is_new = first or layout != self._info_layout
        if is_new:
            self._info_layout = layout
            self._results = tree.leaves(Records(self._folder / RESULTS, vars(step)).arrays)
        for shared, value in zip(self._results, tree.leaves(vars(step)), strict=True):
            shared[...] = value
        return step if is_new else None

    def answer(self, message: bytes) -> bytes:
        try:
            stepping = message in (STEP, FIRST_STEP)
            result = self.step(message == FIRST_STEP) if stepping else pickle.loads(message)(self)
            return DONE if result is None else cloudpickle.dumps(result)
        except SurefootError as error:
            return pickle.dumps(Failure(str(error), type(error)))
        except Exception as error:
            return pickle.dumps(Failure(f"{error!r}.\nIn its worker:\n{traceback.format_exc()}"))


def _next_message(channel: "Channel", spin: float) -> bytes:
    """Look for a while without sleeping, since waking takes as long as a quick step."""
    until = time.perf_counter() + spin
    while time.perf_counter() < until and not channel.poll():
        _give_way()
    return channel.recv_bytes()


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
    _kill_with_children(psutil.Process())


def _kill_with_children(process: psutil.Process) -> None:
    """An env may have started processes of its own."""
    for member in (*process.children(recursive=True), process):
        with contextlib.suppress(psutil.Error):
            member.kill()


def serve() -> None:
    """The program of a worker."""
    # The parent may want our state for a last save. Unlike SIG_IGN, a handler is not inherited.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    invitation: Invitation = pickle.load(sys.stdin.buffer)
    stacks = (invitation.folder / STACKS).open("w")
    faulthandler.enable(stacks, all_threads=False)
    threading.Thread(target=_watch_parent, args=(invitation, stacks), daemon=True).start()
    with Listener(invitation.address, authkey=invitation.key) as listener:
        channel = listener.accept()
    sys.path[:], server = invitation.path, Server(invitation.folder)
    try:
        while (message := _next_message(channel, invitation.spin)) != CLOSE:
            channel.send_bytes(server.answer(message))
    except (EOFError, OSError):  # the parent is gone, and cannot clear up
        shutil.rmtree(invitation.folder, ignore_errors=True)
    finally:
        if hasattr(server, "runner"):
            server.runner.close()
