"""Which code a run's settings may import: what this user gives, and what they have trained with.

Nothing in a run can vouch for it, so training leaves marks in the user's own data folder. One is
for the code's place, which outlasts an edit. The others are for its content, which outlasts a move.
"""

import ast
import contextlib
import hashlib
import importlib.machinery
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from surefoot.core import references
from surefoot.core.errors import ConfigError
from surefoot.core.references import Trusted

Settings = Mapping[str, Any]

_IMPORTABLE = (".py", ".pyw", ".pyc", *importlib.machinery.EXTENSION_SUFFIXES)
_IMPORTED = re.compile(rb"(?:^|[:;])\s*(?:from|import)\s([\w., ]+)", re.M)


class _Guest(Trusted):
    """Code that a user trusts as it is. The next download may put other code in its place."""


def given(settings: Settings) -> dict[str, Any]:
    """Settings whose code may be imported. They are the user's own words, and never a run's."""
    return _marked(settings, Trusted)


def stored(settings: Settings, file: Path, trust: bool) -> dict[str, Any]:
    """The same for settings that a run has stored in `file`, or else a refusal."""
    settings = _marked(settings, _Guest if trust else Trusted)
    for code in () if trust else _code_in(settings):
        if doubt := code.doubt():
            raise ConfigError(
                f"{file} names the code {code.name}, and {doubt}. Such code can do anything that "
                "you can. If you trust it, add --trust (in Python, trust=True)."
            )
    return settings


def remember(settings: Settings) -> None:
    """Note that this user trains with the code that the settings name."""
    for code in _code_in(given(settings)):
        code.remember(place=not isinstance(code.name, _Guest))


def import_algorithm(settings: Settings, folder: Path) -> None:
    """Import the algorithm that the run in `folder` names, for a user who trusts it."""
    name = given({**settings, "started_in": folder / settings.get("started_in", ".")})["algorithm"]
    if isinstance(name, Trusted):
        references.load(name)


def _marked(settings: Settings, mark: type[Trusted]) -> dict[str, Any]:
    """Code is sought in the folder that a run was started in, and then in the current one."""
    marked = dict(settings)
    for key in ("algorithm", "task"):
        if type(name := settings.get(key)) is str and ":" in name:
            marked[key] = mark(name)
            marked[key].folders = [
                Path(x).absolute() for x in (settings.get("started_in"), ".") if x
            ]
    return marked


def _code_in(settings: Settings) -> list["_Code"]:
    found = []
    for key, arguments in (("algorithm", None), ("task", settings.get("env_kwargs"))):
        if isinstance(name := settings.get(key), Trusted):
            with contextlib.suppress(ConfigError):  # there is no such file, so none can run
                found.append(_Code(name, arguments))
    return found


class _Code:
    """What importing and calling a run's algorithm or task would execute."""

    def __init__(self, name: Trusted, arguments: object) -> None:
        self.name, where = name, name.rpartition(":")[0]
        self._folder = references.folder_of(where, name.folders)
        self._module = Path(where).stem if where.endswith(".py") else where.partition(".")[0]
        # Text among a function's arguments may name more code, as for `gymnasium:make`.
        self._call = (Path(name).name, sorted(_texts(arguments)))

    def doubt(self) -> str | None:
        """Why it may not be this user's own, or None if it is."""
        if _mark(self._call, self._folder).exists():
            self.remember(place=True)  # as it is today, in case it is moved tomorrow
            return None
        if not (self._folder and _mark(self._call).exists()):
            return "you have not trained with it here"
        sources = self._sources()
        # In a copy, any file may stand in for a module that some library tries to import.
        is_moved = _mark(self._call, _identity(self._folder)).exists()
        imported = {self._module, *_imported(sources.values()), *sys.stdlib_module_names}
        for file, source in sources.items():
            is_apart = is_moved and file.parts[0].partition(".")[0] not in imported
            if not (is_apart or _mark(self._module, file, _without_comments(source)).exists()):
                return f"you have not trained with {self._folder / file} as it is"
        for folder in {self._folder / file.parent for file in sources}:
            for cached in folder.glob("__pycache__/*.pyc"):  # which would run in its source's place
                try:
                    cached.unlink(missing_ok=True)
                except OSError:
                    return f"{cached} may hold other code"
        return None

    def remember(self, place: bool) -> None:
        with contextlib.suppress(OSError):  # then reading the run takes --trust
            sources = self._sources().items()
            marks = [_mark(self._module, file, _without_comments(x)) for file, x in sources]
            marks.append(_mark(self._call))
            if place or not self._folder:
                marks.append(_mark(self._call, self._folder))
            if place and self._folder:
                marks.append(_mark(self._call, _identity(self._folder)))
            marks[0].parent.mkdir(parents=True, exist_ok=True)
            for mark in marks:
                mark.touch()

    def _sources(self) -> dict[Path, bytes]:
        """The files that an import can reach once the folder is on `sys.path`, by their paths."""
        if (folder := self._folder) is None:
            return {}
        sources: dict[Path, bytes] = {}
        entries = set(folder.iterdir())
        reached = {x for x in entries if _is_module(x) or _is_package(x) or x.name == self._module}
        while reached:
            entries -= reached
            files = sorted(file for entry in reached for file in _modules_in(entry))
            sources |= {file.relative_to(folder): file.read_bytes() for file in files}
            names = _imported(sources.values())
            reached = {x for x in entries if x.name in names}  # packages with no `__init__.py`
        return sources


def _identity(folder: Path) -> tuple[int, int]:
    """What a folder keeps when it is renamed, and a copy lacks."""
    status = folder.stat()
    return status.st_dev, status.st_ino


def _imported(sources: Iterable[bytes]) -> set[str]:
    """Every word of their import statements."""
    lines = b" ".join(line for source in sources for line in _IMPORTED.findall(source))
    return set(re.findall(r"\w+", lines.decode()))


def _mark(*parts: object) -> Path:
    """An empty file, which is there if this user has trained with what the parts describe."""
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()
    return platformdirs.user_data_path("surefoot") / "trusted" / digest


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _is_module(path: Path) -> bool:
    return path.name.lower().endswith(_IMPORTABLE) and path.is_file()


def _is_package(path: Path) -> bool:
    return any(path.glob("__init__.*"))


def _modules_in(entry: Path) -> list[Path]:
    within = os.walk(entry, followlinks=True)
    files = [entry, *(Path(folder, name) for folder, _, names in within for name in names)]
    return [file for file in files if _is_module(file) and file.parent.name != "__pycache__"]


def _without_comments(source: bytes) -> str | bytes:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.dump(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return source
