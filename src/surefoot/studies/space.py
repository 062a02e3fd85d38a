"""The space that tuning searches: a range or a list of choices for each of some settings."""

import contextlib
import json
import math
import typing
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from surefoot.agents.staging import misfits
from surefoot.core import settings
from surefoot.core.errors import ConfigError, SurefootError, brief
from surefoot.core.tree import Tree
from surefoot.runs import build
from surefoot.runs.config import RunConfig
from surefoot.studies.seeds import env_to_score

_OF_THE_WORLD = ("action_repeat", "max_episode_steps", "randomize")
_ENV_SETTINGS = {x: settings.field_types(RunConfig)[x] for x in ("num_envs", *_OF_THE_WORLD)}
"""Those of a run that may be searched, with their types."""
_FORMS = "Write a list of choices, or a range such as { low = 1e-4, high = 1e-2, log = true }."


@dataclass(frozen=True)
class _Entry:
    keys: tuple[str, ...]
    """The way to it within a run's settings, such as `("env_kwargs", "rewards", "torque")`."""
    distribution: BaseDistribution
    samples: list[Tree]
    """Its choices, or its two ends."""
    as_json: bool = False
    """Optuna stores only plain choices, so lists and tables are stored as JSON."""


class Space:
    """The entries of `table`, over the `base` settings. Errors call the table by its `source`."""

    def __init__(self, table: Mapping[str, Tree], source: str, base: Mapping[str, Tree]) -> None:
        self.source, self._base = source, base
        named = {name: entry for name, entry in table.items() if name != "env_kwargs"}
        options = table.get("env_kwargs", {})
        if not isinstance(options, dict):
            raise ConfigError(f"{source}: env_kwargs must be a table of the options to search.")
        kinds = settings.field_types(build.algorithm_of(base).Config) | _ENV_SETTINGS
        if fixed := [name for name in named if name in RunConfig.names() and name not in kinds]:
            raise ConfigError(f"{source}: {fixed[0]} cannot be searched. Give it as a flag.")
        settings.check_names(named, kinds, f"{source}: {base['algorithm']}")
        written = {(name,): named[name] for name in named} | _flatten(options, ("env_kwargs",))
        if not written:
            raise ConfigError(f"{source} has nothing to search. Add a line like gamma = [0.9, 1].")

        self.table = {".".join(keys): entry for keys, entry in written.items()}
        """The entries as they were written, by their dotted names."""
        self._entries: dict[str, _Entry] = {}
        for name, keys in zip(self.table, written, strict=True):
            with self._blaming(name):
                self._entries[name] = _read_entry(keys, written[keys], kinds.get(name))
        self.distributions = {name: entry.distribution for name, entry in self._entries.items()}
        self.world_entries = sorted(self.table.keys() - named.keys() | named.keys() & _OF_THE_WORLD)
        self.world = build.resolve(base)
        """The settings of the world in which every trial is scored."""
        if "max_episode_steps" in named and not base.get("max_episode_steps"):
            limits = self._entries["max_episode_steps"].samples
            self.world["max_episode_steps"] = max(filter(None, limits), default=None)

    def settings_of(self, params: Mapping[str, Tree]) -> dict[str, Tree]:
        """The layer of settings that a trial's parameters stand for, less any without effect."""
        values = {k: json.loads(v) if self._entries[k].as_json else v for k, v in params.items()}
        unused = build.build_config(self._resolve(values)).unused()
        return self._layer({name: x for name, x in values.items() if name not in unused})

    def check(self) -> None:
        """Each choice, and both ends of each range, must give an agent that fits `world`."""
        unused = []
        for name, entry in self._entries.items():
            for value in entry.samples:
                with self._blaming(f"{name} = {value!r}"):
                    run = self._resolve({name: value})
                    unused.append(build.build_config(run).unused())
                    if name in self.world_entries or name == "num_envs":
                        agent = build.build_agent(run)
                        with agent.env, env_to_score(run, self.world) as env:
                            if found := misfits(agent, env):
                                raise ConfigError(f"All are scored in one world, but {found[0]}.")
        if idle := [name for name in self.table if all(name in each for each in unused)]:
            raise ConfigError(f"{self.source}: {idle[0]} has no effect. {unused[0][idle[0]]}")

    def _resolve(self, values: Mapping[str, Tree]) -> dict[str, Tree]:
        return build.resolve(self._base, self._layer(values))

    def _layer(self, values: Mapping[str, Tree]) -> dict[str, Tree]:
        """An option that is a table, such as of rewards, keeps what is not searched in it."""
        layer = {"env_kwargs": self.world["env_kwargs"]}
        for name, value in values.items():
            layer = _with(layer, self._entries[name].keys, value)
        return layer

    @contextlib.contextmanager
    def _blaming(self, entry: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            why = error if isinstance(error, SurefootError) else brief(error)
            raise ConfigError(f"{self.source}: the entry {entry} cannot work. {why}") from error


def _flatten(table: Mapping[str, Tree], keys: tuple[str, ...]) -> dict[tuple[str, ...], Tree]:
    """The entries at any depth of a table, by the keys that lead to them."""
    entries: dict[tuple[str, ...], Tree] = {}
    for key, entry in table.items():
        inner = entry.values() if isinstance(entry, dict) and entry.keys() != {"choices"} else ()
        if any(isinstance(value, (dict, list)) for value in inner):
            entries |= _flatten(entry, (*keys, key))
        else:
            entries[*keys, key] = entry
    return entries


def _with(table: Tree, keys: Sequence[str], value: Tree) -> Tree:
    """A copy of the table, with the value at the place that the keys lead to."""
    if not keys:
        return value
    table = table if isinstance(table, dict) else {}
    return table | {keys[0]: _with(table.get(keys[0]), keys[1:], value)}


def _read_entry(keys: tuple[str, ...], entry: Tree, kind: Tree) -> _Entry:
    """`kind` is the setting's type, or None for an option of the simulator."""
    if isinstance(entry, dict) and entry.keys() == {"choices"}:
        entry = entry["choices"]
    if isinstance(entry, dict):
        distribution = _read_range(entry, kind)
        return _Entry(keys, distribution, [distribution.low, distribution.high])
    if not isinstance(entry, list):
        raise ConfigError(f"It is one value, which a flag or --config gives. {_FORMS}")
    choices = [x if kind is None else settings.coerce(keys[0], x, kind) for x in entry]
    labels = list(map(json.dumps, choices))
    if not choices or len(set(labels)) < len(labels):
        raise ConfigError("It needs at least one choice, and none twice.")
    as_json = any(isinstance(choice, (list, tuple, dict)) for choice in choices)
    return _Entry(keys, CategoricalDistribution(labels if as_json else choices), choices, as_json)


def _read_range(entry: dict[str, Tree], kind: Tree) -> FloatDistribution | IntDistribution:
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
    log = settings.coerce("log", entry.get("log", False), bool)
    try:
        with warnings.catch_warnings(action="ignore"):  # of a lowered `high`, which is refused here
            distribution = (IntDistribution if number is int else FloatDistribution)(
                **numbers, log=log
            )
    except ValueError as error:
        raise ConfigError(str(error)) from error
    if not math.isclose(distribution.high, numbers["high"]):
        raise ConfigError("Steps of {step} do not lead from {low} to {high}.".format(**numbers))
    return distribution
