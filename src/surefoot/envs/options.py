"""A simulator's options, `env_kwargs`, each read as the type of the simulator's own default."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from surefoot.core.errors import ConfigError
from surefoot.core.settings import parse
from surefoot.envs import catalog


def read(source: object, options: Mapping[str, Any], typed: bool = False) -> dict[str, Any]:
    """The options for a source of `make`. If they were `typed` as flags, each is still text."""
    defaults = catalog.defaults_of(source) if options else {}
    return {name: _read(name, x, defaults.get(name), typed) for name, x in options.items()}


def read_words(source: object, words: Iterable[str]) -> dict[str, Any]:
    """The options that `--env-kwargs` gives, as `key=value` words and JSON objects."""
    options: dict[str, Any] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if key.startswith("{") and isinstance(table := parse(word), dict):
            options |= table
        elif key.startswith("{") or not equals:
            raise ConfigError(f"--env-kwargs takes key=value words or a JSON object, not {word!r}.")
        elif re.fullmatch(r"[-+]?[\d.]+,[\d.,]+", text):
            raise ConfigError(
                f"{word} is ambiguous. Write a number without commas, like 9.81, a list like "
                "[9, 81], or text in quotes."
            )
        else:
            options |= read(source, {key: text}, typed=True)
    return options


def _read(name: str, value: Any, default: object, typed: bool = False) -> Any:
    if isinstance(value, str) and isinstance(default, str):
        value = parse(value) if typed and isinstance(parse(value), str | list | dict) else value
    elif isinstance(value, str) and (typed or default is not None or value.lower() == "false"):
        value = parse(value)  # even with no default, nobody means the text "false", which is true
    is_unreadable = isinstance(value, str) and isinstance(default, int | float)
    if is_unreadable or (isinstance(value, float) and math.isnan(value)):
        kind = "true or false" if isinstance(default, bool) else "a number"
        raise ConfigError(f"In env_kwargs, {name} must be {kind}, not {value!r}.")
    if type(value) in (list, tuple):
        is_numbers = isinstance(default, list | tuple) and {*map(type, default)} <= {int, float}
        like = 0.0 if is_numbers and default else None
        return type(value)(_read(name, item, like) for item in value)
    return value
