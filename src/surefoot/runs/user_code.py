"""A user's own code, which settings name as `module:name` or `path/to/file.py:name`."""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import as_path

_file_modules: set[str] = set()
"""The modules that were named by their files."""
_added_folders: set[str] = set()
"""The folders that were put on `sys.path` for them and for other modules."""


def own_path() -> list[str]:
    """`sys.path` for a new process, in which a user's `json.py` must not hide Python's."""
    return [os.path.abspath(entry) for entry in sys.path if entry not in _added_folders]


def is_reference(name: str) -> bool:
    """Whether it names a Python object, as Gymnasium's `module:Task-v0` does not."""
    return ":" in name and name.rpartition(":")[2].isidentifier()


def import_object(reference: str, started_in: str | None = None) -> object:
    where, _, name = reference.rpartition(":")
    module = import_module(where, started_in)
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise ConfigError(f"{where} defines no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def import_module(where: str, started_in: str | None = None) -> ModuleType:
    """Look in the folder that a run was started in, then in the current one."""
    folders = [Path(folder).absolute() for folder in (started_in, ".") if folder]
    if where.endswith(".py"):
        return _import_file(where, [folder / as_path(where) for folder in folders])
    if not where or where.startswith(".") or "/" in where:
        raise ConfigError(f"{where!r} is no module. Write module:name, or path/to/file.py:name.")
    holding = (x for x in folders if PathFinder.find_spec(where.partition(".")[0], [str(x)]))
    return _import(where, next(holding, folders[-1]), where)


def _import_file(where: str, candidates: list[Path]) -> ModuleType:
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        places = " or at ".join(dict.fromkeys(map(os.path.realpath, candidates)))
        raise ConfigError(
            f"{where} cannot be imported: there is no file at {places}. Check its name, and run "
            "from the folder that the path starts in."
        )
    name = path.stem
    if name in _file_modules and name in sys.modules and not _is_at(sys.modules[name], path):
        del sys.modules[name]  # another run's file of the same name
    module = _import(name, path.parent, where)
    if not _is_at(module, path):
        raise ConfigError(f"{where} has the name of another module, {module!r}. Rename the file.")
    _file_modules.add(name)
    return module


def _import(name: str, folder: Path, where: str) -> ModuleType:
    entry = os.path.realpath(folder)
    if name not in sys.modules:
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
