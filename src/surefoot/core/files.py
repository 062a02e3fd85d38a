"""Paths as people write them, and writing so that a crash or a full disk leaves the old file."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]

_SCRATCH = ".partial"
_IN_USE = "in-use.lock"


def as_path(path: PathLike) -> Path:
    """A path from a user, in which `~` is the home folder."""
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is safely on disk.

    It lies in a hidden folder, where a writer's own temporary files go too. If the process is
    killed, the next write beside `path` clears that folder.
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
        os.replace(temporary, path)


def clear_leftovers(folder: Path) -> None:
    """Remove what processes that were killed within `replacing` left in this folder."""
    for scratch in folder.glob(f".*.{'?' * 8}{_SCRATCH}"):
        with contextlib.suppress(OSError):  # another user's, or just now gone
            if (scratch / _IN_USE).exists():
                with open(scratch / _IN_USE, "r+b") as file:
                    if not lock(file):
                        continue
                    shutil.rmtree(scratch, ignore_errors=True)
                (scratch / _IN_USE).unlink()  # Windows keeps a file while it is open
            scratch.rmdir()


def lock(file: IO[bytes]) -> bool:
    """Take the sole lock on a file, unless it is held. Closing it, or dying, gives it back."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    while True:  # until it is locked, another writer may take it for a leftover
        scratch = Path(tempfile.mkdtemp(_SCRATCH, f".{path.name[:40]}.", path.parent))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            try:
                held = lock(stack.enter_context(open(scratch / _IN_USE, "wb")))
            except FileNotFoundError:
                continue
            except OSError:  # not every file system has locks, and then nobody can clear it
                held = None
            if held is None or (held and (scratch / _IN_USE).exists()):
                yield scratch
                return
