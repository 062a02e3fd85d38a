"""Flags for an algorithm's settings, made from its config class, and the simulator's options."""

import argparse
import contextlib
import dataclasses
import inspect
import re
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path

import gymnasium

from surefoot.algorithms import SHIPPED
from surefoot.cli.parser import Parser
from surefoot.core import settings, values
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.runs import experiment, imports

SETTING = "setting "
"""Starts the key of an algorithm's flag, which may have the name of one of ours."""


def add_algorithm_flags(parser: Parser, words: list[str]) -> None:
    """Add the flags of the algorithm that `words` name."""
    given = _algorithm_in(parser, words)
    if "algorithm" not in given:
        return
    config = experiment.algorithm_of(given).Config
    group = parser.add_argument_group(f"{config.__name__}, with the defaults that recipes override")
    for field in dataclasses.fields(config):
        flag, kind = field.name.replace("_", "-"), settings.field_types(config)[field.name]
        options, dest = (kind, *typing.get_args(kind)), SETTING + field.name
        doc = f"{field.metadata.get('doc', '')} ({field.default})".replace("%", "%%")
        if bool in options:
            action = group.add_argument(
                f"--{flag}", dest=dest, nargs="?", const=True, metavar="BOOL", help=doc
            )
            group.add_argument(
                f"--no-{flag}", dest=dest, action="store_false", help=argparse.SUPPRESS
            )
        elif any(typing.get_origin(option) in (tuple, list) for option in options):
            action = group.add_argument(
                f"--{flag}", dest=dest, nargs="*", action=_Joined, metavar="X", help=doc
            )
        else:
            action = group.add_argument(f"--{flag}", dest=dest, metavar="X", help=doc)
        parser.ends_at[action] = _names_a_part


def read_env_kwargs(words: Sequence[str], run: Mapping[str, Tree]) -> dict[str, Tree]:
    """Options for the simulator of a run, from `key=value` words or JSON objects."""
    options: dict[str, Tree] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if key.startswith("{") and isinstance(table := values.parse(word), dict):
            options |= table
        elif equals and not key.startswith("{"):
            options[key] = _read_option(run, key, text)
        else:
            raise ConfigError(f"--env-kwargs takes key=value words or a JSON object, not {word!r}.")
    return options


def _algorithm_in(parser: Parser, words: list[str]) -> dict[str, Tree]:
    """The settings that name the algorithm. Its own flags are not known yet."""
    config, named = None, []
    for before, word in zip(["", *words], words, strict=False):
        action = parser.flag(before) if "=" not in before else None
        if word.startswith("--config=") or before == "--config":
            config = word.removeprefix("--config=")
        elif word.startswith("-") or (action and action.nargs is None):
            continue
        elif not before or _names_a_part(word) or (action and action.nargs == 0):
            named.append(word)
    if named and not _is_task(named[0]):
        return {"algorithm": named[0]}
    if config is not None:
        return experiment.read_config(Path(config))
    bare = [word for word in parser.without_known_flags(words) if word.isalpha()]
    return {"algorithm": (bare + named)[0]} if bare + named else {}


def _names_a_part(word: str) -> bool:
    """Whether a word is surely an algorithm or a task, and no value of a setting."""
    return "=" not in word and (
        word.lower() in SHIPPED or imports.is_reference(word) or _is_task(word)
    )


def _is_task(word: str) -> bool:
    return bool(re.fullmatch(r".+-v\d+|(brax|playground|surefoot)/[^:]+", word))


def _read_option(run: Mapping[str, Tree], name: str, text: str) -> object:
    """Where the text alone leaves a doubt, what the simulator declares decides."""
    value = values.parse(text)
    if text.lower() in ("yes", "no", "on", "off") and (declared := _parameter(run, name)):
        kind = inspect.formatannotation(declared.annotation)
        is_text = isinstance(declared.default, str) or "str" in kind or "Literal" in kind
        return text if is_text and "bool" not in kind else value
    if re.fullmatch(r"[-+]?[\d.]+,[\d.,]+", text) and (declared := _parameter(run, name)):
        kind = inspect.formatannotation(declared.annotation)
        if type(declared.default) in (int, float) and "str" not in kind:
            return settings.coerce(name, text, float)  # which refuses the comma
    return value


def _parameter(run: Mapping[str, Tree], name: str) -> inspect.Parameter | None:
    task = run["task"]
    maker: Tree = task if imports.is_reference(task) else None
    if task in gymnasium.registry:
        maker = gymnasium.registry[task].entry_point
    with contextlib.suppress(ConfigError, KeyError, TypeError, ValueError):
        if isinstance(maker, str):
            maker = imports.import_object(maker, run.get("started_in"))
        return inspect.signature(maker).parameters[name]
    return None


class _Joined(argparse.Action):
    """`--net-arch 64 64` reads as `--net-arch 64,64` does."""

    def __call__(
        self,
        parser: object,
        namespace: argparse.Namespace,
        values: Tree,
        option_string: Tree = None,
    ) -> None:
        setattr(namespace, self.dest, " ".join(values))
