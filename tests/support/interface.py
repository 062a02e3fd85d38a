"""The public interface as plain data, and what a later one would break of it."""

import argparse
import dataclasses
import importlib
import inspect
from unittest import mock

from surefoot.cli.main import main

_PROTOCOLS = ("__enter__", "__exit__", "__len__", "__getattr__")
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_REQUIRED = "required"


def describe():
    return {"names": _names("surefoot"), "commands": _commands()}


def breaks(released, now):
    """A sentence for each way in which a program written against `released` could fail."""
    found = []
    for name, parameters in released["names"].items():
        if name not in now["names"]:
            found.append(f"{name} is gone")
        elif parameters is not None:
            found += [f"{name}: {x}" for x in _changes(parameters, now["names"][name] or {})]
    for command, flags in released["commands"].items():
        current = now["commands"].get(command, {})
        found += [f"surefoot {command}: {x}" for x in _changes(flags, current)]
    return found


def _changes(old, new):
    """Both map an argument to its traits. One that had no place may gain one."""
    for name, traits in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for trait, value in traits.items():
            now = new[name].get(trait)
            if trait == "choices":
                kept = now is None or set(value) <= set(now)
            else:
                kept = now == value or (trait, value) == ("default", _REQUIRED)
            if not kept:
                yield f"the {trait} of {name} was {value}, and is {now}"
    for name in new.keys() - old.keys():
        if new[name].get("default") == _REQUIRED:
            yield f"{name} is new and required"


def _names(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        path, value = f"{module_name}.{name}", getattr(module, name)
        ours = getattr(value, "__module__", "").startswith("surefoot")
        found[path] = _parameters(value) if ours else None
        if inspect.ismodule(value):
            found |= _names(path)
        elif inspect.isclass(value) and ours:
            found |= _members(path, value)
    return found


def _members(path, cls):
    """Methods, attributes, base classes, and what a subclass must define."""
    found = {f"{path} is a {base.__name__}": None for base in cls.__mro__[1:] if _known(base)}
    abstract = sorted(getattr(cls, "__abstractmethods__", ()))
    found[f"a subclass of {path}"] = {name: {"default": _REQUIRED} for name in abstract}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("surefoot"):
            for name in [*inspect.get_annotations(base), *vars(base)]:
                if not name.startswith("_") or name in _PROTOCOLS:
                    member = inspect.getattr_static(cls, name, None)
                    function = inspect.isfunction(member)
                    found[f"{path}.{name}"] = _parameters(member) if function else None
    return found


def _known(base):
    """Whether a user can name this base class."""
    package = importlib.import_module("surefoot")
    public = [*package.__all__, *package.nn.__all__, *package.transforms.__all__]
    return base.__name__ in public or base.__module__.startswith(("builtins", "torch"))


def _parameters(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return {}
    if not callable(value):
        return None
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    found = {}
    for place, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.kind.name.startswith("VAR_"):
            found[parameter.kind.name] = {}
            continue
        default = made.get(name, parameter.default)
        found[name] = {"default": _REQUIRED if default is parameter.empty else repr(default)}
        if parameter.kind.name in _BY_POSITION:
            found[name]["place"] = place
    return found


def _commands():
    top = _parser([])
    (commands,) = [action.choices for action in top._actions if action.dest == "command"]
    lines = [*commands, *(f"train {name}" for name in ("ppo", "sac", "sunrise", "shac"))]
    return {"": _flags(top)} | {line: _flags(_parser(line.split())) for line in lines}


def _parser(words):
    """The parser whose help these words ask for."""
    seen = []
    with mock.patch.object(argparse.ArgumentParser, "print_help", lambda self: seen.append(self)):
        try:
            main([*words, "--help"])
        except SystemExit:
            return seen[0]


def _flags(parser):
    found, places = {}, 0
    for action in parser._actions:
        default = _REQUIRED if action.required else repr(action.default)
        traits = {"default": default, "count of values": action.nargs}
        if action.choices:
            traits["choices"] = list(action.choices)
        places += not action.option_strings
        found |= dict.fromkeys(action.option_strings or [f"argument {places}"], traits)
    return found
