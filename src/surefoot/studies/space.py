"""The space that `surefoot tune` searches: a TOML file of ranges and choices."""

from __future__ import annotations

import json
import math
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.core import settings
from surefoot.core.errors import ConfigError, SurefootError, brief
from surefoot.core.tree import Tree
from surefoot.runs import experiment, tables

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

_OPTION = "env_kwargs."
_OF_THE_ENV: dict[str, Tree] = {
    "num_envs": int,
    "action_repeat": int,
    "max_episode_steps": int | None,
    "randomize": bool | None,
}
_FORMS = "Write a list of choices, or a range such as { low = 1e-4, high = 1e-2, log = true }."


@dataclass(frozen=True)
class _Entry:
    distribution: BaseDistribution
    samples: list[Tree]
    """Its choices, or its two ends."""
    labelled: bool = False
    """Optuna stores only plain choices, so lists and tables are stored as JSON."""


class Space:
    """Reading one checks it: each choice, and both ends of each range, must make a valid run."""

    def __init__(self, path: Path, base: Mapping[str, Tree]) -> None:
        self._path, self._base = path, base
        table = tables.read(path)
        options = table.pop("env_kwargs", {})
        if not isinstance(options, dict):
            raise ConfigError(f"{path}: env_kwargs must be a table, with an entry for each option.")
        within = dict(_entries_within(options))
        self._keys = {_OPTION + ".".join(keys): keys for keys in within}
        self.table = table | {name: within[keys] for name, keys in self._keys.items()}
        if not self.table:
            raise ConfigError(f"{path} has nothing to search. Add a line like gamma = [0.9, 0.99].")
        kinds = settings.field_types(experiment.algorithm_of(base).Config) | _OF_THE_ENV
        if fixed := [name for name in table if name in experiment.RUN_KEYS and name not in kinds]:
            raise ConfigError(f"{path}: {fixed[0]} cannot be searched. Give it as a flag.")
        settings.check_names(table, kinds, f"{path}: {base['algorithm']}")
        self._entries = {
            name: self._naming(name, _read_entry, name, entry, kinds.get(name))
            for name, entry in self.table.items()
        }
        self.distributions = {name: entry.distribution for name, entry in self._entries.items()}
        self.changes_the_env = [x for x in self.table if x not in table or x in _OF_THE_ENV]

    def layer(self, params: Mapping[str, Tree]) -> dict[str, Tree]:
        """The settings that a trial's parameters stand for."""
        drawn = {k: json.loads(v) if self._entries[k].labelled else v for k, v in params.items()}
        return self._layer(drawn)

    def check(self) -> None:
        """Build the base run, then each entry's settings, and its envs if it changes those."""
        for name, entry in self._entries.items():
            for value in entry.samples:
                self._naming(f"{name} = {value!r}", self._try, name, value)
        needed = {name: entry.samples[0] for name, entry in self._entries.items()}
        options = {name: value for name, value in needed.items() if name.startswith(_OPTION)}
        try:
            self._build(self._run({}))
        except SurefootError:
            if not options:
                raise
            # A task may need its options. Then one that is wrong is named by the task's own error.
            self._naming(", ".join(options), self._build, self._run(options))
        else:
            options = {}
        for name in self.changes_the_env:
            for value in self._entries[name].samples:
                run = self._run(options | {name: value})
                self._naming(f"{name} = {value!r}", self._build, run)

    def is_given(self, name: str, given: Mapping[str, Tree]) -> bool:
        """Whether these settings hold a value for an entry."""
        for key in ("env_kwargs", *self._keys[name]) if name in self._keys else [name]:
            if not isinstance(given, Mapping) or key not in given:
                return False
            given = given[key]
        return True

    def _layer(self, values: Mapping[str, Tree]) -> dict[str, Tree]:
        """An option that is a table, such as of rewards, keeps what is not searched in it."""
        options = experiment.resolve(self._base)["env_kwargs"]
        for name, keys in self._keys.items():
            if name in values:
                options = _with(options, keys, values[name])
        return {k: v for k, v in values.items() if k not in self._keys} | {"env_kwargs": options}

    def _run(self, values: Mapping[str, Tree]) -> dict[str, Tree]:
        return experiment.resolve(self._base, self._layer(values))

    def _try(self, name: str, value: Tree) -> None:
        experiment.build_config(self._run({name: value}))

    def _build(self, run: Mapping[str, Tree]) -> None:
        experiment.build_agent(run).env.close()

    def _naming(self, entry: str, function: Callable[..., Tree], *arguments: object) -> Tree:
        try:
            return function(*arguments)
        except Exception as error:
            why = error if isinstance(error, SurefootError) else brief(error)
            raise ConfigError(f"{self._path}: the entry {entry} cannot work. {why}") from error


def _entries_within(table: Mapping[str, Tree]) -> Iterator[tuple[tuple[str, ...], Tree]]:
    """Each entry at any depth, with the keys that lead to it."""
    for key, entry in table.items():
        nested = isinstance(entry, dict) and entry and entry.keys() != {"choices"}
        if nested and any(isinstance(inner, (dict, list)) for inner in entry.values()):
            yield from (((key, *keys), inner) for keys, inner in _entries_within(entry))
        else:
            yield (key,), entry


def _with(table: Tree, keys: Sequence[str], value: Tree) -> Tree:
    if not keys:
        return value
    table = table if isinstance(table, dict) else {}
    return table | {keys[0]: _with(table.get(keys[0]), keys[1:], value)}


def _read_entry(name: str, entry: Tree, kind: Tree) -> _Entry:
    """`kind` is the setting's type, or None for an option of the simulator."""
    if isinstance(entry, dict) and entry.keys() == {"choices"}:
        entry = entry["choices"]
    if isinstance(entry, list):
        return _choices([x if kind is None else settings.coerce(name, x, kind) for x in entry])
    if not isinstance(entry, dict):
        raise ConfigError(f"It is one value, which a flag or --config gives. {_FORMS}")
    settings.check_names(entry, ("low", "high", "log", "step"), "A range")
    if not {"low", "high"} <= entry.keys():
        raise ConfigError(f"A range needs low and high. {_FORMS}")
    numbers = {key: value for key, value in entry.items() if key != "log"}
    if kind is None:
        kind = int if all(isinstance(value, int) for value in numbers.values()) else float
    number = next((x for x in (float, int) if x in (kind, *typing.get_args(kind))), None)
    if number is None:
        raise ConfigError(f"It is {settings.describe(kind)}, so give it a list of choices.")
    numbers = {key: settings.coerce(key, value, number) for key, value in numbers.items()}
    return _range(number, settings.coerce("log", entry.get("log", False), bool), **numbers)


def _choices(choices: list[Tree]) -> _Entry:
    from optuna.distributions import CategoricalDistribution

    labels = list(map(json.dumps, choices))
    if not choices or len(set(labels)) < len(labels):
        raise ConfigError("It needs at least one choice, and none twice.")
    labelled = any(isinstance(choice, (list, tuple, dict)) for choice in choices)
    return _Entry(CategoricalDistribution(labels if labelled else choices), choices, labelled)


def _range(number: type, log: bool, low: Tree, high: Tree, step: Tree = None) -> _Entry:
    from optuna.distributions import FloatDistribution, IntDistribution

    if not low < high:
        raise ConfigError(f"low must be below high, not {low} and {high}.")
    if log and (low <= 0 or step is not None):
        raise ConfigError("With log = true, low must be above 0, and there is no step.")
    if step is not None and not (step > 0 and math.isclose(n := (high - low) / step, round(n))):
        raise ConfigError(f"Steps of {step} do not lead from {low} to {high}.")
    if number is int:
        return _Entry(IntDistribution(low, high, log=log, step=step or 1), [low, high])
    return _Entry(FloatDistribution(low, high, log=log, step=step), [low, high])
