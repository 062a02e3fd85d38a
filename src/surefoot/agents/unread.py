"""Finds settings that were changed to no effect, by watching which ones the algorithm reads."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Iterable, Iterator

from surefoot.agents.config import READS, AgentConfig


class UnreadSettings:
    def __init__(self, algorithm: type, config: AgentConfig) -> None:
        self._algorithm, self._config, self._replaced = algorithm, config, set[str]()
        self._mentioned = _names_in(algorithm) if _differences(config, None) else frozenset()
        self._built_with = config
        self.read: set[str] = set()
        self._read_in_build, self._read_since = set[str](), set[str]()
        self._waiting = _differences(config, None) - _names_in(algorithm, "__init__")

    @contextlib.contextmanager
    def watching(self, config: AgentConfig, building: bool = False) -> Iterator[None]:
        """For while the algorithm's code runs. If its config is new, what differs is unread."""
        if config is not self._config:
            changed = _differences(config, self._config)
            self._config = config
            self._replaced |= changed
            self._waiting |= changed
            self.read -= changed | {"__dict__"}
        outer = READS.set(reads := set[str]())
        try:
            yield
        finally:
            READS.reset(outer)
            self.read |= reads
            (self._read_in_build if building else self._read_since).update(reads)

    def excuse(self, names: Iterable[str] | None) -> None:
        """These were read before a checkpoint. None stands for all."""
        self.read |= self._waiting if names is None else set(names)

    def warnings(self, final: bool) -> list[str]:
        """One for each setting that has had no effect. Until the `final` look, one that the
        algorithm's code mentions may yet have its turn."""
        self._waiting -= self._waiting if "__dict__" in self.read else self.read
        due = self._waiting if final else self._waiting - self._mentioned - self._replaced
        self._waiting = self._waiting - due
        return [self._warning(name) for name in sorted(due)]

    def misleading(self, config: AgentConfig) -> list[str]:
        """Warnings for a checkpoint of a replaced config, from which loading will build anew."""
        names = _differences(config, self._built_with) & self._read_in_build - self._read_since
        return [
            f"This agent was built with {name}={vars(self._built_with)[name]!r}, but its config "
            f"now has {vars(config)[name]!r}. A loaded agent will be built with that, so it may "
            "differ from this one, or not load. Put the old value back before you save."
            for name in sorted(names)
        ]

    def _warning(self, name: str) -> str:
        setting, algorithm = f"{name}={vars(self._config)[name]!r}", self._algorithm.__name__
        if name in self._replaced:
            return (
                f"{algorithm} has not read {setting} since its config was replaced, so that change "
                "has had no effect. Some settings are read only once: give those to a new agent."
            )
        return (
            f"{algorithm} has not read the setting {setting}, so it has had no effect. Leave it "
            "out, or see whether it needs another setting to be switched on."
        )


def undeclared(config: AgentConfig) -> list[str]:
    """Warnings for the defaults that a subclass gives in a way that `dataclass` does not see."""
    found = []
    for name, value in vars(config).items():
        cls = next((cls for cls in type(config).__mro__ if name in vars(cls)), None)
        if cls is None or _declares(cls, name):
            continue
        if value == _defaults(config).get(name) and value != vars(cls)[name]:
            found.append(
                f"The {name} in the body of {cls.__name__} has no effect, and {name} is {value!r}. "
                "Annotate it, and decorate the class with @dataclass(frozen=True, kw_only=True)."
            )
    return found


def misplaced(algorithm: type, config: AgentConfig, attributes: set[str]) -> list[str]:
    """Warnings for attributes that were put on an agent from outside, and look like settings."""
    names = vars(config).keys() & attributes - _names_in(algorithm, "__init__")
    return [
        f"agent.{name} is no setting, so assigning to it has no effect. Write "
        f"agent.config = dataclasses.replace(agent.config, {name}=...)."
        for name in sorted(names)
        if not hasattr(algorithm, name)
    ]


def _declares(cls: type, name: str) -> bool:
    return "__dataclass_fields__" in vars(cls) and name in inspect.get_annotations(cls)


def _defaults(config: AgentConfig) -> dict[str, object]:
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(config)
    }


def _differences(config: AgentConfig, other: AgentConfig | None) -> set[str]:
    """The settings that differ from another config's, or from their defaults."""
    before = vars(other) if other else _defaults(config)
    before = {name: tuple(x) if isinstance(x, list) else x for name, x in before.items()}
    changed = {name for name, value in vars(config).items() if before.get(name, value) != value}
    return changed - {"compile", "compile_after"}  # which `Agent` itself reads


def _names_in(algorithm: type, method: str | None = None) -> frozenset[str]:
    """The attribute names in one method of a class and its bases, or else in all their methods and
    in the functions beside them."""
    members = [pair for cls in algorithm.__mro__ for pair in vars(cls).items()]
    functions = [x for name, x in members if inspect.isfunction(x) and method in (name, None)]
    if method is None:
        functions += [x for f in functions for x in f.__globals__.values() if inspect.isfunction(x)]
    return frozenset(name for code in {x.__code__ for x in functions} for name in _names(code))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
