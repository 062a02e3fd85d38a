"""The process that trains one job after another for a `Pool`, and what passes between them."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from surefoot.core.errors import ConfigError, SurefootError, brief
from surefoot.core.tree import Tree
from surefoot.runs.launch import launch
from surefoot.runs.loggers.logger import Logger
from surefoot.runs.scoring import SCORE

Message = tuple[Literal["started", "row", "scored", "done", "refused", "failed"], Tree]
"""From a worker. After `"scored"`, a row with an evaluation, it waits to hear whether to go on."""
STOP = "stop"
"""To a worker, which takes it as SIGTERM. On Windows, sending that would end it unsaved."""


@dataclass(frozen=True)
class Order:
    run: Mapping[str, Tree]
    """Resolved settings."""
    out: Path
    save_every: float = 60


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


class _Reporter(Logger):
    def __init__(self, pipe: IO[bytes], inbox: queue.SimpleQueue[Tree]) -> None:
        self._pipe, self._inbox = pipe, inbox
        self.started, self.going_on = False, True

    def start(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> None:
        self.started = True
        send(self._pipe, ("started", steps))

    def log(self, row: Mapping[str, float]) -> None:
        asking = SCORE in row and self.going_on
        send(self._pipe, ("scored" if asking else "row", dict(row)))
        if asking:
            self.going_on = self._inbox.get()


def _listen(pipe: IO[bytes], inbox: queue.SimpleQueue[Tree]) -> None:
    """A worker dies with its pool, so that after a kill no folder is still in use."""
    try:
        while True:
            if (message := pickle.load(pipe)) == STOP:
                signal.raise_signal(signal.SIGTERM)
            else:
                inbox.put(message)
    finally:
        os._exit(1)


def _train(order: Order, reporter: _Reporter) -> Message:
    try:
        launch(
            order.run,
            order.out,
            save_every=order.save_every,
            progress=False,
            callback=lambda _: reporter.going_on,
            loggers=[reporter],
        )
    except SurefootError as error:
        refused = isinstance(error, ConfigError) and not reporter.started
        return "refused" if refused else "failed", str(error)
    except Exception as error:
        traceback.print_exc()
        return "failed", brief(error)
    return "done", None


def main() -> None:
    """Standard input and output are the pool's. What a task prints joins standard error."""
    orders, pipe = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    inbox = queue.SimpleQueue[Tree]()
    threading.Thread(target=_listen, args=(orders, inbox), daemon=True).start()
    while (order := inbox.get()) is not None:
        outcome = _train(order, _Reporter(pipe, inbox))
        send(pipe, outcome)
        if outcome[0] != "done":
            return  # since a device may be unusable now
