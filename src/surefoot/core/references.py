"""A user's own code, which settings name as `module:name` or `path/to/file.py:name`."""

import contextlib
import contextvars
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.files import as_path

CODE_KEYS = ("algorithm", "task", "task_code", "networks", "transform")
"""The settings that may name code."""
_SAFE_PATH, _OURS = "PYTHONSAFEPATH", "surefoot"
_file_modules: set[str] = set()
"""The modules that were named by their files."""
_added_folders: set[str] = set()
"""The folders that were put on `sys.path` for them and for other modules."""
_wanted = contextvars.ContextVar[str | None]("wanted", default=None)


class Trusted(str):
    """A name of code that `trust` has passed. `load` takes no other."""

    folder: Path | None
    """Where it was found then, so that no other code can answer to it later."""


def own_path() -> list[str]:
    """`sys.path` for a new process, in which a user's `json.py` must not hide Python's."""
    return [os.path.abspath(entry) for entry in sys.path if entry not in _added_folders]


@contextlib.contextmanager
def without_current_folder() -> Iterator[None]:
    """Libraries start `python -c`, which imports from the current folder. It may be anyone's."""
    os.environ.setdefault(_SAFE_PATH, _OURS)
    try:
        yield
    finally:
        if os.environ.get(_SAFE_PATH) == _OURS:
            del os.environ[_SAFE_PATH]


def names_robot(name: object) -> TypeGuard[str]:
    """Whether a task's name is the path of a robot's file."""
    return isinstance(name, str) and name.lower().endswith((".urdf", ".xml", ".mjcf", ".xacro"))


def named(task: Any) -> Any:
    """A robot's file goes by its last name, wherever it lies."""
    return os.path.basename(task) if names_robot(task) else task


def names_code(name: str) -> bool:
    return ":" in name and not names_robot(name)


def has_place(settings: Mapping[str, object]) -> bool:
    """Whether any code or file is looked for from the folder in which the run started."""
    names = [str(settings.get(key)) for key in CODE_KEYS]
    return any(":" in name or names_robot(name) for name in names)


def names_object(name: str) -> bool:
    """Whether it names a Python object, as Gymnasium's `module:Task-v0` does not."""
    return ":" in name and name.rpartition(":")[2].isidentifier()


def folder_of(where: str, started_in: object = None) -> Path | None:
    """The folder that holds it, if that in which a run started or the current one leads there."""
    for start in (Path(str(x)).absolute() for x in (started_in, ".") if x):
        if where.endswith(".py") and (start / as_path(where)).is_file():
            return (start / as_path(where)).parent.resolve()
        if not where.endswith(".py") and PathFinder.find_spec(where.split(".")[0], [str(start)]):
            return start.resolve()
    return None


def where(value: object) -> str | None:
    """The name that `load` would find a class or a function by, if there is one."""
    module, name = (getattr(value, key, "") for key in ("__module__", "__qualname__"))
    is_there = isinstance(name, str) and getattr(sys.modules.get(module), name, None) is value
    return f"{home}:{name}" if is_there and (home := home_of(module)) else None


def home_of(name: str) -> str | None:
    """A script or a user's lone module goes by its file. Code in a notebook has no home."""
    module = sys.modules.get(name)
    file, spec = getattr(module, "__file__", None) or "", getattr(module, "__spec__", None)
    if spec and (spec.parent or "-packages" in file):
        return spec.name
    return Path(file).resolve().as_posix() if file.endswith(".py") and Path(file).exists() else None


@contextlib.contextmanager
def definitions_only(name: str) -> Iterator[None]:
    """Within this a script is imported for what it defines, and `require_main` stops its work."""
    outer = _wanted.set(name)
    try:
        yield
    finally:
        _wanted.reset(outer)


def require_main() -> None:
    if name := _wanted.get():
        raise ConfigError(
            f"Importing {name} would start its training again. In that file, put the lines that "
            "train under `if __name__ == '__main__':`."
        )


def load(name: str) -> object:
    """The object that it names. Gymnasium's `module:id` stays text, with its module imported."""
    if not isinstance(name, Trusted):
        raise ConfigError(f"A stored file names the code {name}. Open its run, with --trust.")
    where, _, attribute = name.rpartition(":")
    module = import_module(where, name.folder)
    if not names_object(name):
        return f"{module.__name__}:{attribute}"
    if not hasattr(module, attribute):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise ConfigError(f"{where} defines no {attribute!r}. {suggest(attribute, public)}")
    return getattr(module, attribute)


def import_module(where: str, folder: Path | None) -> ModuleType:
    if os.environ.get(_SAFE_PATH) == _OURS:  # a user's own scripts may need their folders
        del os.environ[_SAFE_PATH]
    if not where.endswith(".py"):
        return _import(where, folder)
    if folder is None:
        raise ConfigError(
            f"{where} cannot be imported: there is no file at {os.path.abspath(where)}. Check its "
            "name, and run from the folder that the path starts in."
        )
    path, name = folder / Path(where).name, Path(where).stem
    if name in _file_modules and name in sys.modules and not _is_at(sys.modules[name], path):
        del sys.modules[name]  # another run's file of the same name
    module = _import(name, folder)
    if not _is_at(module, path):
        raise ConfigError(f"{where} has the name of another module, {module!r}. Rename the file.")
    _file_modules.add(name)
    return module


def _import(name: str, folder: Path | None) -> ModuleType:
    if not name or name.startswith(".") or "/" in name:
        raise ConfigError(f"{name!r} is no module. Write module:name, or path/to/file.py:name.")
    if folder and name not in sys.modules:
        _added_folders.update({str(folder)}.difference(sys.path))
        sys.path[:] = [str(folder), *(other for other in sys.path if other != str(folder))]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{name} cannot be imported: {error}. Check its name, and run from its folder."
        ) from error


def _is_at(module: ModuleType, path: Path) -> bool:
    return os.path.realpath(getattr(module, "__file__", None) or "") == os.path.realpath(path)
