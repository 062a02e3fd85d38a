"""The data files that an env names."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self
from xml.etree import ElementTree

from surefoot.core import tree
from surefoot.core.tree import Tree

MODELS = (".xml", ".urdf", ".mjcf")
ARRAYS = (".npy", ".npz")
_COMMENTED = (".toml", ".yaml", ".yml", ".ini", ".cfg")
_DATA = (*MODELS, *ARRAYS, *_COMMENTED, ".json", ".csv", ".tsv", ".txt", ".dat", ".bin", ".map")
_DATA += (
    ".pkl",
    ".pt",
    ".pth",
    ".onnx",
    ".safetensors",
    ".h5",
    ".hdf5",
    ".mat",
    ".parquet",
    ".png",
)
_MOST_IN_A_FOLDER, _PIECE, _MOST_PIECES = 256, 2**20, 64


class File(NamedTuple):
    """A file as it was when an env was made."""

    named: str
    path: str
    modified: int
    digest: str

    @classmethod
    def read(cls, named: str) -> Self:
        return cls(named, os.path.abspath(named), os.stat(named).st_mtime_ns, digest(named))

    def is_untouched(self) -> bool:
        """A file that changes while the env runs is an output, such as a log."""
        return not os.path.exists(self.path) or os.stat(self.path).st_mtime_ns == self.modified


def read_all(paths: Iterable[str]) -> list[File]:
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            found.append(File.read(path))
    return found


def named_by(text: str, folder: str = "") -> list[str]:
    """The data file at this path, or those in the folder there, unless that holds code or a run."""
    if not 2 < len(text) < 1000 or "\n" in text:
        return []
    path = os.path.join(folder, os.path.expanduser(text))
    if text.lower().endswith(_DATA):
        return [path] if os.path.isfile(path) else []
    if not os.path.isdir(path):  # it may be the first piece of f"levels/level-{number}.npy"
        path = os.path.dirname(path) if os.path.dirname(text) and not os.path.isabs(text) else ""
    with contextlib.suppress(OSError, ValueError):
        names = sorted(os.listdir(path))
        if not any(name.endswith((".py", ".ipynb", ".lock")) for name in names):
            paths = [os.path.join(path, name) for name in names if name.lower().endswith(_DATA)]
            return list(filter(os.path.isfile, paths[:_MOST_IN_A_FOLDER]))
    return []


def portable(text: str) -> str:
    """What a move leaves of a text: of a path, only the name of its file."""
    is_absolute = os.path.isabs(text) and len(Path(text).parts) > 2
    if text.lower().endswith(_DATA) or (is_absolute and os.path.isfile(text)):
        return os.path.basename(text)
    return "a path" if is_absolute else text


def without_folders(values: Tree) -> Tree:
    """Settings in which each path is cut to its last name. What it holds is part of the world."""

    def cut(value: object) -> object:
        is_path = isinstance(value, str) and (os.path.isabs(value) or value.endswith(_DATA))
        return os.path.basename(str(value)) if is_path else value

    return tree.map(cut, values)


def digest(path: str) -> str:
    """Without its comments. Of a huge file only evenly spaced pieces are read."""
    suffix, size = Path(path).suffix.lower(), os.path.getsize(path)
    found = hashlib.sha256()
    with open(path, "rb") as file:
        if suffix in MODELS:
            with contextlib.suppress(ElementTree.ParseError):
                found.update(ElementTree.canonicalize(from_file=file, strip_text=True).encode())
        elif suffix in _COMMENTED:
            found.update(b" ".join(re.sub(rb"(?m)(^|\s)#.*", b"", file.read()).split()))
        else:
            for start in range(0, size, max(_PIECE, size // _MOST_PIECES)):
                file.seek(start)
                found.update(file.read(_PIECE))
    return found.hexdigest()[:16]
