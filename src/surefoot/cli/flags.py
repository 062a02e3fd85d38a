"""Flags for an algorithm's settings, made from its config class."""

import argparse
import dataclasses
import json
import tomllib
import typing
from pathlib import Path
from typing import Any

from surefoot.core import settings
from surefoot.core.errors import ConfigError
from surefoot.runs import experiment, tables


def add_algorithm_flags(train: argparse.ArgumentParser, argv: list[str]) -> list[str]:
    """Add the flags of the algorithm that `argv` names, and return `argv` as they are spelt."""
    argv = [_with_hyphens(word) for word in argv]
    early, _ = train.parse_known_args([w for w in argv[1:] if w not in ("-h", "--help")])
    name = getattr(early, "algorithm", None)
    if hasattr(early, "config") and (name is None or argv[1].startswith("-")):
        name = tables.read(Path(early.config)).get("algorithm", name)
    if name is None:
        return argv
    config = experiment.find_algorithm(str(name)).Config
    group = train.add_argument_group(f"{config.__name__}, with the defaults that recipes override")
    for field in dataclasses.fields(config):
        flag, kind = field.name.replace("_", "-"), settings.field_types(config)[field.name]
        options = (kind, *typing.get_args(kind))
        doc = f"{field.metadata.get('doc', '')} ({field.default})".replace("%", "%%")
        if bool in options:
            group.add_argument(f"--{flag}", nargs="?", const=True, metavar="BOOL", help=doc)
            group.add_argument(
                f"--no-{flag}", dest=field.name, action="store_false", help=argparse.SUPPRESS
            )
        elif any(typing.get_origin(option) in (tuple, list) for option in options):
            group.add_argument(f"--{flag}", nargs="*", action=_Joined, metavar="X", help=doc)
        else:
            group.add_argument(f"--{flag}", metavar="X", help=doc)
    return argv


def read_env_kwargs(words: list[str]) -> dict[str, Any]:
    """Options from `key=value` words or JSON objects. A value is JSON or TOML, or else text."""
    options: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if word.lstrip().startswith("{") and isinstance(table := _value(word), dict):
            options |= table
        elif equals and not word.lstrip().startswith("{"):
            options[key.strip()] = _value(value.strip())
        else:
            raise ConfigError(f"--env-kwargs takes key=value words or a JSON object, not {word!r}.")
    return options


def _value(text: str) -> Any:
    if text.lower() in ("true", "false", "none"):  # as text, "False" would count as true
        return {"true": True, "false": False, "none": None}[text.lower()]
    text_as_list = f"[{text[1:-1]}]" if text[:1] + text[-1:] == "()" else text
    for parse in (json.loads, lambda text: tomllib.loads(f"value = {text}")["value"]):
        try:
            return parse(text_as_list)
        except ValueError:
            continue
    return text


def _with_hyphens(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


class _Joined(argparse.Action):
    """`--net-arch 64 64` reads as `--net-arch 64,64` does."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, " ".join(values))
