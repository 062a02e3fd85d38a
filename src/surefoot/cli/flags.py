"""The flags that depend on a command's algorithm and task: their settings and their options."""

import argparse
import contextlib
import dataclasses
import inspect
import re
import typing
from pathlib import Path
from typing import Any

import gymnasium

from surefoot.algorithms import SHIPPED
from surefoot.cli.arguments import YesOrNo
from surefoot.cli.parser import SETTING, Parser
from surefoot.core import values
from surefoot.core.errors import ConfigError
from surefoot.core.settings import field_types
from surefoot.runs import build, config, user_code
from surefoot.runs.config import Settings


def add_algorithm_flags(parser: Parser, words: list[str]) -> None:
    """Add the flags of the algorithm that `words` name."""
    given = _algorithm_in(parser, words)
    if "algorithm" not in given:
        return
    cls = build.algorithm_of(given).Config
    group = parser.add_argument_group(f"{cls.__name__}, with the defaults that recipes override")
    for field in dataclasses.fields(cls):
        flag, kind = field.name.replace("_", "-"), field_types(cls)[field.name]
        if parser.flag(f"--{flag}") or parser.flag(f"--no-{flag}"):
            raise ConfigError(
                f"{cls.__name__} has a setting named {field.name}, and `{parser.prog}` has such a "
                "flag of its own. Rename the setting."
            )
        kinds, dest = (kind, *typing.get_args(kind)), SETTING + field.name
        options: dict[str, Any] = {"metavar": "X"}
        if bool in kinds:
            options = {"metavar": "BOOL", "nargs": "?", "const": True}
            group.add_argument(
                f"--no-{flag}", dest=dest, action="store_false", help=argparse.SUPPRESS
            )
        elif any(typing.get_origin(each) in (tuple, list) for each in kinds):
            options |= {"nargs": "*", "action": _Joined}
        doc = f"{field.metadata.get('doc', '')} ({field.default})".replace("%", "%%")
        action = group.add_argument(f"--{flag}", dest=dest, help=doc, **options)
        parser.ends_at[action] = _is_algorithm_or_task


def read_yes_or_no(settings: Settings) -> Settings:
    """The settings, with each `YesOrNo` among their `env_kwargs` as the task declares it."""
    if not isinstance(options := settings.get("env_kwargs"), dict):
        return settings
    read = {
        name: str(word) if _takes_text(settings, name) else values.parse(word)
        for name, word in options.items()
        if isinstance(word, YesOrNo)
    }
    return settings | {"env_kwargs": options | read}


def _takes_text(settings: Settings, option: str) -> bool:
    task = str(settings.get("task"))
    maker: Any = gymnasium.registry[task].entry_point if task in gymnasium.registry else task
    with contextlib.suppress(ConfigError, KeyError, TypeError, ValueError):  # it declares nothing
        if isinstance(maker, str):
            maker = user_code.import_object(maker, settings.get("started_in"))
        declared = inspect.signature(maker).parameters[option]
        kind = inspect.formatannotation(declared.annotation)
        is_text = isinstance(declared.default, str) or "str" in kind or "Literal" in kind
        return is_text and "bool" not in kind
    return False


def _algorithm_in(parser: Parser, words: list[str]) -> Settings:
    """The settings that name the algorithm. Its own flags are not known yet."""
    file, named = None, []
    for before, word in zip(["", *words], words, strict=False):
        action = parser.flag(before) if "=" not in before else None
        if word.startswith("--config=") or before == "--config":
            file = word.removeprefix("--config=")
        elif word.startswith("-") or (action and action.nargs is None):
            continue
        elif not before or _is_algorithm_or_task(word) or (action and action.nargs == 0):
            named.append(word)
    if named and not _is_task(named[0]):
        return {"algorithm": named[0]}
    if file is not None:
        return config.read_layer(Path(file))
    bare = [word for word in parser.positional_words(words) if word.isalpha()]
    return {"algorithm": (bare + named)[0]} if bare + named else {}


def _is_algorithm_or_task(word: str) -> bool:
    """Whether a word is surely an algorithm or a task, and no value of a setting."""
    return "=" not in word and (
        word.lower() in SHIPPED or user_code.is_reference(word) or _is_task(word)
    )


def _is_task(word: str) -> bool:
    return bool(re.fullmatch(r".+-v\d+|(brax|playground|surefoot)/[^:]+", word))


class _Joined(argparse.Action):
    """`--net-arch 64 64` reads as `--net-arch 64,64` does."""

    def __call__(
        self,
        parser: object,
        namespace: argparse.Namespace,
        values: Any,
        option_string: Any = None,
    ) -> None:
        setattr(namespace, self.dest, " ".join(values))
