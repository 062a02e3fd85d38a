"""Settings as people write them: one reader for Python arguments, config files and flags."""

import contextlib
import dataclasses
import functools
import json
import math
import numbers
import operator
import os
import re
import tomllib
import types
import typing
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, TypeVar

import yaml

from surefoot.core.errors import ConfigError, suggest

T = TypeVar("T")

DOTTED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.000")
"""`100.000` is a hundred to some people, and a hundred thousand to others."""
_COMMA_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2},0\d\d(?!\d)")
"""`1,024`, which is not meant as a list of 1 and 24."""

_ELSEWHERE = {
    "lr": "learning_rate",
    "discount": "gamma",
    "total_timesteps": "steps",
    "n_timesteps": "steps",
    "timesteps": "steps",
    "n_envs": "num_envs",
    "env": "task",
    "env_id": "task",
    "algo": "algorithm",
}
"""What other libraries call our settings, where the spelling would not lead to them."""

_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null")),
}
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_MISFITS = (ValueError, TypeError, OverflowError, InvalidOperation)
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le}


def setting(
    default: T,
    doc: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
) -> T:
    """A config field with its help text and its bounds, which apply to each item of a tuple."""
    metadata = {"doc": doc, "at_least": at_least, "above": above, "at_most": at_most}
    return dataclasses.field(default=default, metadata=metadata)


def read_setting(
    name: str,
    value: object,
    kind: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
) -> Any:
    """An argument as a config's field would be read: converted to the type `kind`, and checked.

    A wrong value raises a `ConfigError` that says what `name` must be.
    """
    converted = coerce(name, value, kind)
    items = converted if isinstance(converted, tuple) else [converted]
    for (relation, holds), bound in zip(_BOUNDS.items(), (at_least, above, at_most), strict=True):
        for x in items:
            if bound is not None and isinstance(x, (int, float)) and not holds(x, bound):
                raise ConfigError(f"{name} must be {relation.replace('_', ' ')} {bound}, not {x}.")
    return converted


def whole_number(name: str, value: Any, at_least: int) -> int:
    """Read `1000000`, `1e6`, `"1_000_000"` or `"1M"`, and check it."""
    return read_setting(name, value, int, at_least=at_least)


def coerce(name: str, value: Any, kind: Any) -> Any:
    """`value` as a plain value of the annotated type `kind`, or an error that names the setting."""
    try:
        return _convert(value, kind)
    except _MISFITS:
        problem = f"{name} must be {describe(kind)}, not {value!r}."
        if isinstance(value, str) and DOTTED_THOUSANDS.fullmatch(value.strip()):
            whole = value.strip().removesuffix(".000")
            problem += f" That is ambiguous: write {whole} or {whole}_000."
        elif isinstance(value, str) and re.search(r"\d,\d", value):
            problem += " Write a number without commas, like 1024 or 0.99."
        raise ConfigError(problem) from None


def validate(config: Any) -> None:
    """Convert and check every field of a frozen dataclass, in place."""
    kinds = field_types(config.__class__)
    for field in dataclasses.fields(config):
        bounds = {relation: field.metadata.get(relation) for relation in _BOUNDS}
        value = read_setting(field.name, getattr(config, field.name), kinds[field.name], **bounds)
        object.__setattr__(config, field.name, value)


def check_names(given: Iterable[str], known: Iterable[str], where: str) -> None:
    """Refuse a misspelt setting, and suggest the right one."""
    known = list(known)
    for name in given:
        if name not in known:
            raise ConfigError(f"{where} has no setting {name!r}. {suggest(ours(name), known)}")


def ours(name: str) -> str:
    """Our name for what other libraries call `name`, to suggest in its place."""
    return _ELSEWHERE.get(name, name)


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def describe(kind: Any) -> str:
    """An annotated type in words."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, args))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(describe, args))
    if origin in (tuple, list):
        return f"a list, each item {describe(args[0])}"
    words = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
    return {**words, type(None): "none"}.get(kind, f"a JSON value (annotated as {kind})")


def _convert(value: Any, kind: Any) -> Any:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(value, "tolist"):  # NumPy scalars and arrays, and tensors
        value = value.tolist()
    word = value.strip().lower() if isinstance(value, str) else None
    if origin in (typing.Union, types.UnionType):
        for option in sorted(args, key=lambda option: option is not type(None)):
            with contextlib.suppress(*_MISFITS):
                return _convert(value, option)
    elif origin is Literal:
        if word is None or value in args:
            return args[args.index(value)]
        return args[[str(option).lower() for option in args].index(word)]
    elif origin in (tuple, list):
        if isinstance(value, str) and not _COMMA_THOUSANDS.search(value):
            value = [item for item in re.split(r"""[\s,\[\]()'"]+""", value) if item]
        if isinstance(value, (list, tuple)):
            return tuple(_convert(item, args[0]) for item in value)
    elif kind is type(None) and (value is None or word == "none"):
        return None
    elif kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    elif kind is bool and isinstance(truth := parse(word) if word else value, bool):
        return truth
    elif kind in (int, float) and isinstance(value, (str, numbers.Real)):
        if word and kind is int and DOTTED_THOUSANDS.fullmatch(word):
            raise ValueError(value)
        scale = _SUFFIXES.get(word[-1:], 1) if word and kind is int else 1
        given = parse(word[:-1] if scale > 1 else word) if word else value
        number = Decimal(str(given)) * scale
        if math.isfinite(number) and (kind is float or number == int(number)):
            return kind(number)
    raise ValueError(value)


def parse(text: str) -> object:
    """Text whose type nothing says: a number, a truth value, None, a `[list]`, a `{table}` or
    `'quoted text'`, or else the text itself."""
    text = text.strip()
    ends = text[:1] + text[-1:]
    if ends not in ("[]", "()", "{}", "''", '""'):
        return _word(text)
    document = f"[{text[1:-1]}]" if ends == "()" else text
    with contextlib.suppress(ValueError):
        return json.loads(document)
    with contextlib.suppress(ValueError):
        return tomllib.loads(f"value = {document}")["value"]
    with contextlib.suppress(yaml.YAMLError, TypeError, RecursionError):
        return _from_yaml(yaml.compose(document, yaml.BaseLoader))
    return text


def _word(text: str) -> object:
    if not re.match(r"[-+]?0\d", text):  # `010` is a name, or else eight to some and ten to others
        with contextlib.suppress(ValueError):
            return int(text, 0)
        with contextlib.suppress(ValueError):
            return float(text)
    return _WORDS.get(text.lower(), text)


def _from_yaml(node: yaml.Node) -> object:
    """YAML gives only the nesting. Its own rules take `1e-3` for text, and `1:30` for ninety."""
    if isinstance(node, yaml.MappingNode):
        return {_from_yaml(key): _from_yaml(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_from_yaml(item) for item in node.value]
    return node.value if node.style else _word(node.value)
