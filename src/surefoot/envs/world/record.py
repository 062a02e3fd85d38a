"""What an env held when it was made."""

import collections
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.envs.world import files, parts
from surefoot.envs.world.files import File
from surefoot.envs.world.parts import World
from surefoot.envs.world.reader import Reader, by_class

SELF_CONTAINED = {"numpy", "scipy", "pandas", "torch", "mujoco", "gymnasium", "surefoot", "yaml"}
SELF_CONTAINED |= {"abc", "argparse", "bisect", "builtins", "collections", "contextlib", "copy"}
SELF_CONTAINED |= {"csv", "dataclasses", "enum", "functools", "heapq", "itertools", "json", "math"}
SELF_CONTAINED |= {"operator", "os", "pathlib", "random", "re", "sys", "tomllib", "types", "typing"}
SELF_CONTAINED |= {"warnings", "logging", "_random", "_operator", "posixpath", "ntpath"}
"""The packages that bring no clock, connection or simulator that two envs would share."""
TRIAL = "|trial"
"""Ends the keys of the parts that say how an env behaves."""

_CHANCE = {"random", "default_rng", "np_random", "rand", "randn", "randint", "sample", "getpid"}
_SIMULATORS = {"gymnasium", "gymnasium_robotics", "brax", "mujoco_playground", "ale_py", "envpool"}
_IDLE_WRAPPERS = ("PassiveEnvChecker", "OrderEnforcing", "RecordEpisodeStatistics", "RecordVideo")
_OF_A_MODEL = "the bodies|mass"


@dataclass
class Record:
    """An env's content, and the trial that has yet to complete it."""

    content: World = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    doubtful: set[str] = field(default_factory=set)
    """The parts that may be a matter of chance, unless a second env is seen to have them too."""
    state: set[str] = field(default_factory=set)
    """Likewise the parts that episodes change, since the env may have been stepped before."""
    trial: Callable[[Any], World] | None = None
    """From the env, gives the behaviour of a copy, and whatever repeats in such copies' content."""
    begun_in: str = field(default_factory=os.getcwd)
    _other_slots: dict[str, World] = field(default_factory=dict)

    def add_files(self, options: object) -> None:
        """Also count the files that these values name."""
        self.files += files.read_all(Reader({"": [options]}).files)

    def add_slots(self, others: Sequence["Record"]) -> None:
        for key in self.content:
            if all(key in x.content for x in others) and not key.startswith(parts.VERSION):
                joined = parts.joined([x.content[key] for x in others])
                self._other_slots[key] = {f"{key}|{len(others)} more slots": joined}
        self.files += [file for other in others for file in other.files]

    def world(self, env: object) -> World:
        """The trial is run the first time."""
        if self.trial is not None:
            tried, self.trial = self.trial(env), None
            if self.content.keys() & tried.keys():
                self.doubtful = {x for x, part in self.content.items() if tried.get(x) != part}
                self.state.clear()
            self.content |= {key: part for key, part in tried.items() if key.endswith(TRIAL)}
        found = self.of_files()
        for key in [x for x in self.content if x not in self.doubtful and x not in self.state]:
            found |= {key: self.content[key], **self._other_slots.get(key, {})}
        return found

    def of_files(self) -> World:
        """A model's file is known by what it compiles to."""
        digests = collections.defaultdict[str, set[str]](set)
        for file in self.files:
            if not (file.path.lower().endswith(files.MODELS) and _OF_A_MODEL in self.content):
                digests[_key_of(file)].add(file.digest)
        return {key: parts.summarize(sorted(found)) for key, found in digests.items()}

    def less_outputs(self, world: World) -> World:
        outputs = {_key_of(file) for file in self.files if not file.is_untouched()}
        return {key: part for key, part in world.items() if key not in outputs}


def of_objects(
    kind: str,
    layers: Sequence[object],
    *,
    model: object = None,
    slots: int | None = None,
    ignored: Collection[str] = (),
    shared: Collection[int] = (),
) -> Record:
    """The content of an object and its wrappers. Only objects of one `kind` can be compared."""
    roots = by_class(layers)
    reader = Reader({"model": model, **roots} if model else roots, slots, ignored, shared=shared)
    content = {key: parts.summarize(values) for key, values in reader.values.items()}
    content[f"its classes and wrappers|{kind}"] = parts.summarize(roots)
    for name in sorted(_SIMULATORS & reader.packages) + ["mujoco"] * (_OF_A_MODEL in content):
        if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
            content[parts.VERSION + name] = parts.version(version)
    data = {key: values for key, values in reader.values.items() if key.startswith("the value")}
    doubtful = {key for key, values in data.items() if not all(map(_looks_typed, values))}
    return Record(content, files.read_all(reader.files), doubtful, reader.state)


def of_simulator(layers: Sequence[object], slots: int | None, factory: object = None) -> Record:
    """Where its constructor may draw values, or be told them from outside, they stay in doubt."""
    record = of_objects("simulator", layers, slots=slots)
    built = Reader({**by_class(layers), "": factory}, building=True)
    record.files += files.read_all(x for x in built.files if x.lower().endswith(files.ARRAYS))
    if built.packages <= SELF_CONTAINED and not built.names & _CHANCE:
        record.doubtful.clear()
    return record


def of_gymnasium(env: gym.Env, factory: object = None) -> Record:
    return of_simulator(layers_of(env), None, factory)


def of_values(values: Mapping[str, object]) -> World:
    """A part for each of these, under its own name."""
    found = {name: sorted(Reader({"": [x]}).values.items()) for name, x in values.items()}
    return {name: parts.summarize(x for _, each in found[name] for x in each) for name in found}


def layers_of(env: gym.Env) -> list[gym.Env]:
    """An env and then its wrappers, but for those that only check or show it."""
    inner = layers_of(env.env) if isinstance(env, gym.Wrapper) else []
    return inner if type(env).__name__ in _IDLE_WRAPPERS else [*inner, env]


def _key_of(file: File) -> str:
    return f"the file {os.path.basename(file.path)}"


def _looks_typed(value: Any) -> bool:
    """A time, a port, an id or a random number has more digits than a person types."""
    if isinstance(value, str):
        return sum(map(str.isdigit, value)) < 4
    return np.size(value) <= 16 and all(
        float(f"{x:.4g}") == float(f"{x:.7g}") for x in np.asarray(value, float).flat
    )
