"""A simulator's options, `env_kwargs`, each read as the type of the simulator's own default."""

import contextlib
import dis
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from surefoot.core.errors import ConfigError, suggest
from surefoot.core.settings import DOTTED_THOUSANDS, describe, parse
from surefoot.envs import catalog
from surefoot.envs.arguments import name_of
from surefoot.tasks.task import Task

_NONE = type(None)
_SCALARS = {bool, int, float}
_PLAIN = {*_SCALARS, list, dict, _NONE}


def read(source: object, options: Mapping[str, Any], *, typed: bool = False) -> dict[str, Any]:
    """The options for a source of `make`. If they were `typed` as flags, each is still text."""
    if not options:
        return {}
    maker, defaults = catalog.maker_of(source)
    annotations: dict[str, Any] = {}
    constructors = _constructors(maker)
    for function in reversed(constructors):
        parameters = _named_parameters(function)
        defaults = defaults | {x.name: x.default for x in parameters if x.name not in defaults}
        with contextlib.suppress(NameError, TypeError):  # a name that only type checkers import
            annotations |= typing.get_type_hints(function)
    for name in options:
        if not isinstance(source, Task) and _swallows(constructors, name):
            raise ConfigError(
                f"{name_of(source)} has no option {name!r}, and would ignore it. "
                f"{suggest(name, defaults.keys() - {name})}"
            )
    return {
        name: _read(name, value, defaults.get(name), annotations.get(name), typed)
        for name, value in options.items()
    }


def read_words(source: object, words: Iterable[str]) -> dict[str, Any]:
    """The options that `--env-kwargs` gives, as `key=value` words and JSON objects."""
    options: dict[str, Any] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if key.startswith("{") and isinstance(table := parse(word), dict):
            options |= read(source, table)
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


# One value.


def _read(name: str, value: Any, default: Any, annotation: Any, typed: bool) -> Any:
    kinds = _kinds(annotation) | _kinds(
        None if default is inspect.Parameter.empty else type(default)
    )
    kinds |= {int, float} if kinds & {int, float} else set()  # `g=10` takes 9.81 too
    is_declared, read = bool(kinds - {_NONE}), value
    if isinstance(value, str):
        read = _from_text(value, kinds, typed) if is_declared else _undeclared(value, typed)
        if type(default) is int and read != value and DOTTED_THOUSANDS.fullmatch(value):
            raise ConfigError(f"{name}={value} is ambiguous. Write it without the point.")
    if type(read) is int and read in (0, 1) and kinds - {_NONE} == {bool}:
        read = bool(read)
    if type(read) is float and type(default) is int and annotation is not float and read % 1 == 0:
        read = int(read)
    if is_declared and kinds <= _PLAIN and _misfits(read, kinds, default):
        words = {list: "a list", dict: "a table", int: "a number", float: "a number"}
        wanted = " or ".join(sorted({words.get(kind) or describe(kind) for kind in kinds}))
        raise ConfigError(f"In env_kwargs, {name} must be {wanted}, not {value!r}.")
    if _is_nan(read) and not _is_nan(default):
        raise ConfigError(f"In env_kwargs, {name} must be a number, not NaN.")
    if type(read) in (list, tuple):
        items = default if isinstance(default, list | tuple) else ()
        like = items[0] if len({type(item) for item in items}) == 1 else None
        return type(read)(_read(name, item, like, None, False) for item in read)
    if type(read) is dict:
        own = default if isinstance(default, Mapping) else {}
        return {k: _read(f"{name}.{k}", x, own.get(k), None, False) for k, x in read.items()}
    return read


def _undeclared(text: str, typed: bool) -> object:
    """Nothing says its type, but nobody means `"false"` as text, which Python takes for true."""
    return parse(text) if typed or text.lower() in ("true", "false") else text


def _from_text(text: str, kinds: set[type], typed: bool) -> object:
    parsed = parse(text)
    if isinstance(parsed, str):
        return parsed if typed else text
    if str not in kinds or (isinstance(parsed, bool) and bool in kinds):
        return parsed
    takes_objects = isinstance(parsed, list | dict) and not kinds <= {str, _NONE}
    return parsed if typed and (type(parsed) in kinds or takes_objects) else text


def _misfits(value: object, kinds: set[type], default: object) -> bool:
    """Text and truth values pass unnoticed where they do not belong. The rest is for the task."""
    if isinstance(value, bool):
        is_switch = type(default) is int and default in (0, 1)
        return float in kinds and bool not in kinds and not is_switch
    return isinstance(value, str)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _kinds(annotation: Any) -> set[type]:
    """The types that it allows, with `list` for any sequence and `dict` for any mapping."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return {kind for argument in arguments for kind in _kinds(argument)}
    if origin is Literal:
        return set(map(type, arguments))
    kind = origin or annotation
    if kind is Any or not isinstance(kind, type):
        return set()
    plain = {str: str, bool: bool, float: float, Sequence: list, Mapping: dict}
    return {next((plain[base] for base in plain if issubclass(kind, base)), kind)}


# What a function or a class declares.


def _constructors(maker: object) -> list[Callable[..., object]]:
    """A function, or a class's `__init__` and those to which it may pass its `**kwargs` on."""
    if not isinstance(maker, type):
        return [maker] if callable(maker) else []
    found = []
    for cls in maker.__mro__:
        if inspect.isfunction(function := vars(cls).get("__init__")):
            found.append(function)
            if not inspect.getfullargspec(inspect.unwrap(function)).varkw:
                break
    return found


def _named_parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    with contextlib.suppress(ValueError):  # it has no signature
        parameters = inspect.signature(function).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        return [x for x in named if x.name != "self"]
    return []


def _swallows(constructors: list[Callable[..., object]], option: str) -> bool:
    """Whether `**kwargs` takes the option, and is only passed on until it is left unread."""
    for function in constructors:
        rest = inspect.isfunction(function) and inspect.getfullargspec(function).varkw
        if not rest or {"locals", "vars"} & set(function.__code__.co_names):
            return False
        if option in (parameter.name for parameter in _named_parameters(function)):
            return False
        code = list(dis.get_instructions(function))
        names = [x.argval if isinstance(x.argval, tuple) else (x.argval,) for x in code]
        uses = [code[at + 1].opname for at, used in enumerate(names[:-1]) if rest in used]
        if not uses:
            return True
        if set(uses) != {"DICT_MERGE"}:  # which is `f(**kwargs)`
            return False
    return False
