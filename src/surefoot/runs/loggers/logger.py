"""`Logger`, and the group of them that a run calls, in which none can end the run."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from surefoot.core import tree
from surefoot.core.errors import ConfigError, brief, warn
from surefoot.core.tree import Tree


class Logger:
    """Is told how a run goes. Override what you need: any object with a `log` method will do.

    Under `torchrun`, only rank 0's loggers are called. An exception in one becomes a warning.
    """

    wants_video = False
    """Have the final policy filmed, once the run has reached its steps."""

    def start(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> None:
        """Training starts, or resumes from `steps`. Rows after that step will come again."""

    def log(self, row: Mapping[str, float]) -> None:
        """A row of `metrics.csv`, less the metrics that have no value in it."""

    def video(self, path: Path, steps: int) -> None:
        """The newest video in the run folder, once the run has reached its steps."""

    def flush(self) -> None:
        """A checkpoint is about to be saved, so the rows so far will not come again."""

    def close(self) -> None:
        """Training has stopped, for whatever reason."""


def checked(loggers: Iterable[Logger]) -> list[Logger]:
    if isinstance(loggers, str) or not isinstance(loggers, Iterable):
        raise ConfigError(f"loggers takes a list, as in loggers=[MyLogger()], not {loggers!r}.")
    loggers = list(loggers)
    for logger in loggers:
        if isinstance(logger, type) or not callable(getattr(logger, "log", None)):
            raise ConfigError(
                f"{logger!r} is no logger. Pass an object with a method log(row), such as an "
                "instance of a subclass of surefoot.Logger."
            )
    return loggers


class Loggers(Logger):
    """Several as one. Each gets its own copy of what it is told."""

    def __init__(self, loggers: Iterable[Logger]) -> None:
        self._loggers = list(loggers)
        self._failed: set[tuple[int, str]] = set()

    def start(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> None:
        self._loggers = [
            logger
            for logger in self._loggers
            if self._call(logger, "start", folder, tree.map(lambda x: x, dict(settings)), steps)
        ]
        self.wants_video = any(getattr(logger, "wants_video", False) for logger in self._loggers)

    def log(self, row: Mapping[str, float]) -> None:
        for logger in self._loggers:
            self._call(logger, "log", {k: v for k, v in row.items() if not math.isnan(v)})

    def video(self, path: Path, steps: int) -> None:
        for logger in self._loggers:
            self._call(logger, "video", path, steps)

    def flush(self) -> None:
        for logger in self._loggers:
            self._call(logger, "flush")

    def close(self) -> None:
        for logger in self._loggers:
            self._call(logger, "close")

    def _call(self, logger: Logger, method: str, *arguments: object) -> bool:
        try:
            if hasattr(logger, method):
                getattr(logger, method)(*arguments)
        except Exception as error:
            if (id(logger), method) not in self._failed:
                self._failed.add((id(logger), method))
                outcome = " without it" if method == "start" else ""
                warn(
                    f"{type(logger).__name__}.{method} failed ({brief(error)}). The run goes "
                    f"on{outcome}, and its folder has all the metrics."
                )
            return False
        return True
