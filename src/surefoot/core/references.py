"""A user's own code, which settings name as `module:name` or `path/to/file.py:name`.

All such code is imported through `load`, which takes only a name that `trust` has passed.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import as_path

_SAFE_PATH, _OURS = "PYTHONSAFEPATH", "surefoot"
_file_modules: set[str] = set()
"""The modules that were named by their files."""
_added_folders: set[str] = set()
"""The folders that were put on `sys.path` for them and for other modules."""


class Trusted(str):
    """A name of code that this user has given, or has trained with."""

    folders: list[Path]
    """Where it is sought. They are fixed when it is trusted, so no other code can answer to it."""


def own_path() -> list[str]:
    """`sys.path` for a new process, in which a user's `json.py` must not hide Python's."""
    return [os.path.abspath(entry) for entry in sys.path if entry not in _added_folders]


@contextlib.contextmanager
def without_current_folder() -> Iterator[None]:
    """Libraries start `python -c`, which imports from the current folder. It may be anyone's.

    This ends early if the user's own code is imported, whose scripts may need their folders.
    """
    os.environ.setdefault(_SAFE_PATH, _OURS)
    try:
        yield
    finally:
        _allow_current_folder()


def _allow_current_folder() -> None:
    if os.environ.get(_SAFE_PATH) == _OURS:
        del os.environ[_SAFE_PATH]


def names_object(name: str) -> bool:
    """Whether it names a Python object, as Gymnasium's `module:Task-v0` does not."""
    return ":" in name and name.rpartition(":")[2].isidentifier()


def load(name: str) -> object:
    """The object that it names. Gymnasium's `module:id` stays text, with its module imported."""
    if not isinstance(name, Trusted):
        raise ConfigError(
            f"A stored file names the code {name!r}, which is not run unasked. Name the run's "
            "folder, and add --trust (trust=True) if you trust that code."
        )
    where, _, attribute = name.rpartition(":")
    module = import_module(where, name.folders)
    if not names_object(name):
        return f"{module.__name__}:{attribute}"
    if not hasattr(module, attribute):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise ConfigError(f"{where} defines no {attribute!r}. {suggest(attribute, public)}")
    return getattr(module, attribute)


def folder_of(where: str, folders: list[Path]) -> Path | None:
    """The folder from which a file or a module is imported, or None if it must be installed."""
    if where.endswith(".py"):
        files = [folder / as_path(where) for folder in folders]
        if file := next(filter(Path.is_file, files), None):
            return file.parent.resolve()
        places = " or at ".join(dict.fromkeys(map(os.path.realpath, files)))
        raise ConfigError(
            f"{where} cannot be imported: there is no file at {places}. Check its name, and run "
            "from the folder that the path starts in."
        )
    if not where or where.startswith(".") or "/" in where:
        raise ConfigError(f"{where!r} is no module. Write module:name, or path/to/file.py:name.")
    importlib.invalidate_caches()  # or a file that was written within this second may be missed
    package = where.partition(".")[0]
    return next((x.resolve() for x in folders if PathFinder.find_spec(package, [str(x)])), None)


def import_module(where: str, folders: list[Path]) -> ModuleType:
    folder = folder_of(where, folders)
    if folder is None or not where.endswith(".py"):
        return _import(where, folder, where)
    path = folder / Path(where).name
    name = path.stem
    if name in _file_modules and name in sys.modules and not _is_at(sys.modules[name], path):
        del sys.modules[name]  # another run's file of the same name
    module = _import(name, folder, where)
    if not _is_at(module, path):
        raise ConfigError(f"{where} has the name of another module, {module!r}. Rename the file.")
    _file_modules.add(name)
    return module


def _import(name: str, folder: Path | None, where: str) -> ModuleType:
    _allow_current_folder()
    if folder and name not in sys.modules:
        entry = str(folder)
        _added_folders.update({entry}.difference(sys.path))
        sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{where} cannot be imported: {error}. Check its name, and run from its folder."
        ) from error


def _is_at(module: ModuleType, path: Path) -> bool:
    return os.path.realpath(getattr(module, "__file__", None) or "") == os.path.realpath(path)
