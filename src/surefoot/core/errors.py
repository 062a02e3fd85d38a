"""Errors that name a cause and a cure. The command line prints them as one line."""

import contextlib
import difflib
import importlib
import logging
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

_warnings_given = weakref.WeakKeyDictionary[object, set[str]]()


class SurefootError(Exception):
    """The base of every error that Surefoot raises on purpose."""


class ConfigError(SurefootError, ValueError):
    """A name, setting or argument cannot work."""


class ActionError(SurefootError, ValueError):
    """An action has the wrong shape, type or value."""


class DeviceError(SurefootError, RuntimeError):
    """A device is missing, or data cannot go where it was sent."""


class SimulatorError(SurefootError, RuntimeError):
    """A simulator failed, or broke its own contract."""


class CheckpointError(SurefootError, ValueError):
    """A checkpoint or run folder cannot be read or written."""


class TooLargeError(SurefootError, MemoryError):
    """The sizes asked for cannot fit in memory."""


class DependencyError(SurefootError, ImportError):
    """A package or system library is missing, or its version cannot work."""


class SurefootWarning(UserWarning):
    """Something went wrong and was contained."""


def warn(message: str) -> None:
    """Warn at the first caller outside Surefoot."""
    package = str(Path(__file__).parents[1])
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SurefootWarning, stacklevel=level)


def warn_once(owner: object, message: str) -> None:
    """Warn, unless this env, agent or other `owner` has given the same warning before."""
    given = _warnings_given.setdefault(owner, set())
    if message not in given:
        given.add(message)
        warn(message)


def notify(message: str) -> None:
    """Tell the user, in one line, of a wait or a fallback."""
    print(f"surefoot: {message}", file=sys.stderr, flush=True)


def brief(error: BaseException) -> str:
    """Another library's error on one line, to quote within ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def suggest(name: object, known: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence with the known names closest to `name`, else `otherwise`, else all of them."""
    by_lower = {option.lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower, n=3)
    if close:
        return f"Did you mean {' or '.join(repr(by_lower[match]) for match in close)}?"
    return otherwise or f"Choose from: {', '.join(by_lower.values()) or 'nothing'}."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DependencyError(
            f"This needs {module}, which cannot be imported ({error}). Run: {how_to_install(extra)}"
        ) from error


def how_to_install(extra: str) -> str:
    """Given its name, pip keeps the Surefoot that is installed, wherever that came from."""
    return f'pip install "surefoot[{extra}]"'


@contextlib.contextmanager
def hushed(logger_name: str) -> Iterator[None]:
    """PyTorch's compilers and exporters warn and log about packages and plans of their own."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
