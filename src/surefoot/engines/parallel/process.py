"""A worker's process, as the parent sees it: starting it, looking into it, and ending it."""

import contextlib
import os
import pickle
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Client
from pathlib import Path

import psutil

from surefoot.core.errors import SimulatorError
from surefoot.engines.parallel import transport
from surefoot.engines.parallel import worker as program

_ONE_THREAD = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class Worker:
    channel: transport.Channel
    """Set by `connect`."""
    actions: transport.Records
    step: transport.Records
    """These two are set once the worker has told of their layout."""

    def __init__(self, slots: range) -> None:
        self.slots = slots
        self.rows = slice(slots.start, slots.stop)
        self.folder = Path(tempfile.mkdtemp(prefix="surefoot-worker-"))
        self.position = transport.position(self.folder)
        self.position[0] = -1
        self._invitation = transport.Invitation(os.getpid(), self.folder, secrets.token_bytes())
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
            self.channel.send_bytes(transport.CLOSE)
        self.channel.close()

    def release(self) -> None:
        self._kill()
        self.process.wait()
        for shared in ("position", "actions", "step"):  # Windows keeps a file while it is mapped
            vars(self).pop(shared, None)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _kill(self) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                program.kill_with_children(psutil.Process(self.process.pid))

    def _stack(self) -> str:
        """Where it stands, or stood when it crashed, as its fault handler reports."""
        wanted, stacks = self.folder / transport.STACKS_WANTED, self.folder / transport.STACKS
        wanted.touch()
        deadline = time.monotonic() + 2
        while wanted.exists() and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        text = stacks.read_text(errors="replace")[:8192].strip() if stacks.exists() else ""
        return f"\nIn its worker:\n{text}" if text else ""
