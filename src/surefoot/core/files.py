"""Paths as people write them, and writing so that a crash or a full disk leaves the old file."""

import contextlib
import errno
import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from filelock import BaseFileLock, FileLock, Timeout

PathLike = str | os.PathLike[str]

_SCRATCH = ".partial"
_IN_USE = "in-use.lock"


class HeldOpenError(PermissionError):
    """A file was written, but could not take the place of one that another program has open."""


def as_path(path: PathLike) -> Path:
    """A path from a user, in which `~` is the home folder."""
    return Path(os.path.expanduser(path))


def quoted(path: PathLike) -> str:
    """A path as one word of a command that a user is to paste into their shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(os.fspath(path))


def cache_folder() -> Path:
    return platformdirs.user_cache_path("surefoot", appauthor=False)


@contextlib.contextmanager
def replacing(path: Path, rescue: bool = False) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is safely on disk.

    It lies in a hidden folder, where a writer's own temporary files go too. If the process is
    killed, the next write beside `path` clears that folder. With `rescue`, what cannot take the
    place of a file that is held open goes to `rescue_path(path)`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_leftovers(path.parent)
    with _scratch_folder(path) as scratch:
        temporary = scratch / f"new{path.suffix[:20]}"
        temporary.touch()
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # some writers make a file that only its owner can read
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        try:
            _replace(temporary, path)
        except HeldOpenError:
            if rescue:
                os.replace(temporary, rescue_path(path))
            raise


def rescue_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}.rescued")


def clear_leftovers(folder: Path) -> None:
    """Remove what processes that were killed within `replacing` left in this folder."""
    for scratch in folder.glob(f".*.{'?' * 8}{_SCRATCH}"):
        with contextlib.suppress(OSError):  # another user's, or just now gone
            if (scratch / _IN_USE).exists():
                if (held := lock(scratch / _IN_USE)) is None:
                    continue
                shutil.rmtree(scratch, ignore_errors=True)
                held.release()
            scratch.rmdir()


def lock(path: Path) -> BaseFileLock | None:
    """The sole lock on a file, unless it is held. Releasing it, or dying, gives it back."""
    held = FileLock(path, timeout=0, thread_local=False)
    try:
        held.acquire()
    except Timeout:
        return None
    except NotImplementedError as error:
        raise OSError(errno.ENOLCK, "Its file system has no locks") from error
    return held


def _replace(new: Path, path: Path) -> None:
    """Windows refuses while any program has `path` open, as a virus scanner does for a moment."""
    for pause in (0.01, 0.05, 0.2, 0.5):
        with contextlib.suppress(PermissionError):
            return os.replace(new, path)
        time.sleep(pause)
    try:
        os.replace(new, path)
    except PermissionError as error:
        raise HeldOpenError(error.errno, error.strerror, str(path)) from error


@contextlib.contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    while True:  # until it is locked, another writer may take it for a leftover
        scratch = Path(tempfile.mkdtemp(_SCRATCH, f".{path.name[:40]}.", path.parent))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            try:
                if (held := lock(scratch / _IN_USE)) is None:
                    continue
                stack.callback(held.release)
                if not (scratch / _IN_USE).exists():
                    continue
            except (FileNotFoundError, FileExistsError):
                continue
            except OSError:  # not every file system has locks, and then nobody can clear it
                pass
            yield scratch
            return
