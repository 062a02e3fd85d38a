"""Settings as TOML: users' files, a run's `config.toml`, and the shipped recipes."""

import codecs
import functools
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from surefoot.core.errors import ConfigError
from surefoot.core.files import replacing

_BARE_COUNT = re.compile(r"^([ \t]*[\w-]+[ \t]*=[ \t]*)(\d[\d_.]*[kKmMbB])([ \t]*(#.*)?)$", re.M)


def read(path: Path) -> dict[str, Any]:
    """Read a file as editors save it: with a byte-order mark, any line ends, or a bare `1M`."""
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = re.sub(r"\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig"))
        table = tomllib.loads(_BARE_COUNT.sub(r'\1"\2"\3', text))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f'{path} is not valid TOML: {error}. Write lines like gamma = 0.99 or task = "Ant-v5".'
        ) from error
    return {key.replace("-", "_"): value for key, value in table.items()}


def dumps(table: Mapping[str, Any]) -> str:
    """TOML has no null, so a setting that is None is written as "none"."""
    return tomli_w.dumps({key: "none" if value is None else value for key, value in table.items()})


def write(path: Path, table: Mapping[str, Any]) -> None:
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
    files = sorted((Path(__file__).parent / "recipes").glob("*.toml"))
    return {file.stem: tomllib.loads(file.read_text(encoding="utf-8")) for file in files}
