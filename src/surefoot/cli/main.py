"""Runs a command line. PyTorch is imported only once a command needs it."""

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot.cli.arguments import build_parser
from surefoot.cli.parser import SETTING
from surefoot.core.errors import ConfigError, SurefootError, SurefootWarning, notify
from surefoot.core.garbage import seldom_collected
from surefoot.runs import user_code

__all__ = ["build_parser", "main"]


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        with warnings.catch_warnings():
            _show_our_warnings_briefly()
            return _run(argv)
    except SurefootError as error:
        if os.environ.get("SUREFOOT_TRACEBACK"):
            raise
        notify(f"error: {error}")
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:  # as after `surefoot list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.filename is None:
            raise
        notify(f"error: {error.filename}: {error.strerror}. Check the path.")
        return 1
    except KeyboardInterrupt:
        return 130


def _run(argv: list[str]) -> int:
    top, parsers = build_parser()
    name = next((word for word in argv if word in parsers), None)
    if name is None or not (argv[0] == name or argv[0].startswith("--")) or top.flag(argv[0]):
        top.parse_args(argv)  # which shows the help or the version, or refuses
    assert name is not None
    words = argv.copy()
    words.remove(name)
    if name in ("train", "tune") and words not in ([], ["-h"], ["--help"]):
        with _importing():
            from surefoot.cli import flags

        flags.add_algorithm_flags(parsers[name], words)
    args = parsers[name].parse(words)
    given = {key.removeprefix(SETTING): args.pop(key) for key in [*args] if key.startswith(SETTING)}
    if name in ("train", "resume", "tune"):
        args["given"] = given

    with _importing():
        from surefoot.cli import commands

    for module in args.pop("imports", None) or ():
        user_code.import_module(module)
    return commands.COMMANDS[name](**args) or 0


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Modules are never freed, so the garbage collector need not search them, now or later."""
    with seldom_collected():
        yield
        gc.freeze()


def _show_our_warnings_briefly() -> None:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, SurefootWarning):
            notify(f"warning: {message}")
        else:
            usual(message, category, *where, **more)

    warnings.showwarning = show
