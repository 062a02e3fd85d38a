"""Which code a run's settings may import: what this user gives, and what they have trained with.

Nothing in a run can vouch for it, so training leaves two marks in the user's own data folder. One
is for the code's place, which outlasts an edit, and one for its content, which outlasts a move.
"""

import ast
import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from surefoot.core import references
from surefoot.core.errors import ConfigError
from surefoot.core.references import Trusted

_MODULES = (".py", ".pyw", ".pyc", ".pyd", ".so")


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings whose code may be imported. They are the user's own words, and never a run's."""
    marked = dict(settings)
    for key in references.CODE_KEYS:
        if type(name := settings.get(key)) is str and references.names_code(name):
            marked[key] = Trusted(name)
            marked[key].folder = references.folder_of(
                name.rpartition(":")[0], settings.get("started_in")
            )
    return marked


def check(settings: Mapping[str, Any], file: Path) -> None:
    """Refuse the settings of a stored file, unless this user has trained with their code."""
    for name, place, content in _marks(settings):
        if place.exists():
            with contextlib.suppress(OSError):
                content.touch()  # as it is today, in case it is moved tomorrow
        elif content.exists() and name.folder:
            for folder in {(name.folder / source).parent for source in _sources(name)}:
                for cached in folder.glob("__pycache__/*.pyc"):  # it may hold other code
                    cached.unlink(missing_ok=True)
        elif name.folder or ".py:" not in name:  # a file that is not there cannot run
            raise ConfigError(
                f"{file} names the code {name}, and you have not trained with it as it is. It can "
                "do anything that you can. If you trust it, add --trust (in Python, trust=True)."
            )


def remember(settings: Mapping[str, Any]) -> None:
    """Note that this user trains with the code that the settings name."""
    with contextlib.suppress(OSError):  # then reading the run takes --trust
        for _, place, content in _marks(settings):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.touch()
            content.touch()


def import_algorithm(settings: Mapping[str, Any], folder: Path) -> None:
    """Import the algorithm that the run in `folder` names, for a user who trusts it."""
    name = given({**settings, "started_in": folder / settings.get("started_in", ".")})["algorithm"]
    if isinstance(name, Trusted):
        references.load(name)


def _marks(settings: Mapping[str, Any]) -> Iterator[tuple[Trusted, Path, Path]]:
    """Each name of code with its two marks. Text in the task's options may name more code."""
    store = platformdirs.user_data_path("surefoot") / "trusted"
    texts = sorted(x for x in dict(settings.get("env_kwargs", {})).values() if isinstance(x, str))
    for name in (x for x in given(settings).values() if isinstance(x, Trusted)):
        keys = [repr((Path(name).name, texts, x)).encode() for x in (name.folder, _sources(name))]
        place, content = (store / hashlib.sha256(key).hexdigest() for key in keys)
        yield name, place, content


def _sources(name: Trusted) -> dict[str, str | bytes]:
    """Less comments, the modules in the code's folder, its packages and the folders it names."""
    found: dict[str, str | bytes] = {}
    for parent, folders, files in os.walk(name.folder or "", followlinks=True):
        for file in (Path(parent, x) for x in sorted(files) if x.lower().endswith(_MODULES)):
            found[key := os.path.relpath(file, name.folder)] = file.read_bytes()
            with contextlib.suppress(SyntaxError, ValueError):
                found[key] = ast.dump(ast.parse(found[key]))
        text, inner = (
            f"{name}{found}",
            sorted(set(filter(str.isidentifier, folders)) - {"__pycache__"}),
        )
        folders[:] = [x for x in inner if x in text or any(Path(parent, x).glob("__init__.*"))]
    return found
