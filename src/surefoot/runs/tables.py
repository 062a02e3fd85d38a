"""Settings as TOML: users' files, a run's `config.toml`, and the shipped recipes."""

import codecs
import contextlib
import functools
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from surefoot.core.errors import ConfigError
from surefoot.core.files import as_path, replacing
from surefoot.core.settings import DOTTED_THOUSANDS

_RECIPES = Path(__file__).parent / "recipes"
_LINE = r"^([ \t]*[\w-]+[ \t]*=[ \t]*)({})([ \t]*(#.*)?)$"
_BARE_COUNT = re.compile(_LINE.format(r"\d[\d_.]*[kKmMbB]"), re.M)
_DOTTED_COUNT = re.compile(_LINE.format(DOTTED_THOUSANDS.pattern), re.M)


def read(path: Path) -> dict[str, Any]:
    """Settings, whose names may be spelt with hyphens as their flags are."""
    table = read_as_written(path)
    for key in table:
        if "-" in key and key.replace("-", "_") in table:
            raise ConfigError(f"{path} sets both {key} and {key.replace('-', '_')}. Keep one.")
    return {key.replace("-", "_"): value for key, value in table.items()}


def read_as_written(path: Path) -> dict[str, Any]:
    """Read a file as editors save it: with a byte-order mark, any line ends, or a bare `1M`."""
    try:
        raw = as_path(path).read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = re.sub(r"\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig"))
        text = _BARE_COUNT.sub(r'\1"\2"\3', text)
        table = tomllib.loads(text)
        # A setting of `100.000` stays as typed, as its type says whether it is clear.
        typed = tomllib.loads(_DOTTED_COUNT.sub(r'\1"\2"\3', text))
        table |= {key: typed[key] for key in table if isinstance(table[key], float)}
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f'{path} is not valid TOML: {error}. Write lines like gamma = 0.99 or task = "Ant-v5".'
        ) from error
    return table


def dumps(table: Mapping[str, Any]) -> str:
    """TOML has no null, so a setting that is None is written as "none"."""
    return tomli_w.dumps({key: "none" if value is None else value for key, value in table.items()})


def write(path: Path, table: Mapping[str, Any]) -> None:
    """A file that already says the same is left as it is, with any comments."""
    with contextlib.suppress(ConfigError):
        if read(path) == tomllib.loads(dumps(table)):
            return
    with replacing(path) as temporary:
        temporary.write_text(dumps(table), encoding="utf-8")


def writable(table: Mapping[str, Any] | None) -> bool:
    try:
        return table is not None and bool(dumps(table))
    except TypeError:
        return False


@functools.cache
def recipes() -> dict[str, dict[str, Any]]:
    """Tuned settings by algorithm and task. An algorithm's `default` applies to every task."""
    return _recipes_in(_RECIPES)


def replaced_recipes(algorithm: str, task: str) -> list[dict[str, Any]]:
    """What releases shipped for a task whose recipe has changed since. Each has a folder."""
    releases = [_recipes_in(path).get(algorithm, {}) for path in sorted(_RECIPES.glob("*/"))]
    return [tasks[task] for tasks in releases if task in tasks]


def _recipes_in(path: Path) -> dict[str, dict[str, Any]]:
    files = sorted(path.glob("*.toml"))
    return {file.stem: _inherited(tomllib.loads(file.read_text("utf-8"))) for file in files}


def _inherited(tasks: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A recipe that is `like` an earlier one has that one's settings beneath its own."""
    for name, recipe in tasks.items():
        if like := recipe.pop("like", None):
            tasks[name] = tasks[like] | recipe
    return tasks
