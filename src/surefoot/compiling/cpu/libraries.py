"""Compiled libraries, kept on disk so that a later process need not even import a compiler.

A library is `DIGEST_OF_ITS_SOURCE/DIGEST_OF_ITS_BYTES.so`. So changed code finds nothing, a damaged
file is passed over, and processes that write at once never write different bytes to one name.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from surefoot.core.files import cache_folder, replacing

T = TypeVar("T")


def load(source: str, open_library: Callable[[Path], T]) -> T | None:
    """What `open_library` makes of the library that was kept for `source`, if there is one."""
    for path in sorted(_folder(source).glob("*.so")):
        with contextlib.suppress(OSError, ImportError):  # such as from a disk that runs nothing
            if path.stem == _digest(path.read_bytes()):
                return open_library(path)
    return None


def keep(source: str, library: str) -> None:
    """A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        content = Path(library).read_bytes()
        with replacing(_folder(source) / f"{_digest(content)}.so") as temporary:
            temporary.write_bytes(content)


def _folder(source: str) -> Path:
    """A library is built for one processor, Python, PyTorch and compiler."""
    settings = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("TORCHINDUCTOR_", "CXX")) and name != "TORCHINDUCTOR_CACHE_DIR"
    }
    processor = sorted(__cpu_features__.items()), torch.backends.cpu.get_cpu_capability()
    key = source, settings, processor, sys.version, torch.__version__, torch.version.git_version
    return cache_folder() / "libraries" / _digest(repr(key).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
