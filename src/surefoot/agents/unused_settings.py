"""Warns of settings that have no effect, by noting which ones the algorithm reads."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Set

from surefoot.agents.config import READS, AgentConfig
from surefoot.core.errors import warn, warn_once

_READ_BY_AGENT = {"compile", "compile_after"}


class SettingsWatch:
    """Which of one agent's settings its algorithm has read, in `build` or in `iterate`."""

    def __init__(self, algorithm: type, config: AgentConfig) -> None:
        self._algorithm = algorithm
        self._config = self._built_with = config
        self.read: set[str] = set()
        """The settings that have been read since they were last changed."""
        self._replaced: set[str] = set()
        self._read_in_build: set[str] = set()
        self._read_in_iterate: set[str] = set()
        # A subclass's constructor runs around `Agent`'s, where nothing watches it.
        constructors = [vars(cls).get("__init__") for cls in algorithm.__mro__]
        self._named_in_constructor = {
            name for f in constructors if inspect.isfunction(f) for name in f.__code__.co_names
        }

    @contextlib.contextmanager
    def watching(self, config: AgentConfig, building: bool = False) -> Iterator[None]:
        """Note what is read within. If the config is a new one, what differs in it is unread."""
        if config is not self._config:
            changed = _changed(config, vars(self._config))
            self._config = config
            self._replaced |= changed
            self.read -= changed
        outer = READS.set(names := set[str]())
        try:
            yield
        finally:
            READS.reset(outer)
            self.count_as_read(names)
            (self._read_in_build if building else self._read_in_iterate).update(names)

    def count_as_read(self, names: Iterable[str]) -> None:
        """Code that takes the config's `__dict__` may have read any setting."""
        names, settings = set(names), vars(self._config).keys()
        self.read.update(settings if "__dict__" in names else settings & names)

    def warn_of_unread(self) -> None:
        """Warn of each setting that differs from its default, or was replaced, and is unread."""
        config, algorithm = self._config, self._algorithm.__name__
        given = _changed(config, _defaults(config)) - self._named_in_constructor
        for name in sorted((given | self._replaced) - self.read):
            setting = f"{name}={vars(config)[name]!r}"
            if name in self._replaced:
                warn_once(
                    self,
                    f"{algorithm} has not read {setting} since its config was replaced, so that "
                    "change has had no effect. Some settings are read only once: give those to a "
                    "new agent.",
                )
            else:
                warn_once(
                    self,
                    f"{algorithm} has not read the setting {setting}, so it has had no effect. "
                    "Leave it out, or see whether it needs another setting to be switched on.",
                )

    def warn_of_stale_build(self, config: AgentConfig) -> None:
        """For when `config` is saved: loading will build the agent from it, not from the first."""
        first = vars(self._built_with)
        for name in sorted(_changed(config, first) & (self._read_in_build - self._read_in_iterate)):
            warn_once(
                self,
                f"This agent was built with {name}={first[name]!r}, but its config now has "
                f"{vars(config)[name]!r}. A loaded agent will be built with that, so it may differ "
                "from this one, or not load. Put the old value back before you save.",
            )

    def warn_of_misplaced(self, attributes: Set[str]) -> None:
        """Of these attributes, which the agent was given from outside, some may be settings."""
        for name in sorted((vars(self._config).keys() & attributes) - self._named_in_constructor):
            if not hasattr(self._algorithm, name):
                warn_once(
                    self,
                    f"agent.{name} is no setting, so assigning to it has no effect. Write "
                    f"agent.config = dataclasses.replace(agent.config, {name}=...).",
                )


def warn_of_undeclared(config: AgentConfig) -> None:
    """Warn of the defaults that a subclass gives in a way that `dataclass` does not see."""
    defaults = _defaults(config)
    for name, value in vars(config).items():
        cls = next((cls for cls in type(config).__mro__ if name in vars(cls)), None)
        if cls is None or _declares(cls, name):
            continue
        if value == defaults.get(name) and value != vars(cls)[name]:
            warn(
                f"The {name} in the body of {cls.__name__} has no effect, and {name} is {value!r}. "
                "Annotate it, and decorate the class with @dataclass(frozen=True, kw_only=True)."
            )


def _declares(cls: type, name: str) -> bool:
    return "__dataclass_fields__" in vars(cls) and name in inspect.get_annotations(cls)


def _defaults(config: AgentConfig) -> dict[str, object]:
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(config)
    }


def _changed(config: AgentConfig, before: dict[str, object]) -> set[str]:
    """The settings that differ from their values `before`."""
    before = {name: tuple(x) if isinstance(x, list) else x for name, x in before.items()}
    changed = {name for name, value in vars(config).items() if before.get(name, value) != value}
    return changed - _READ_BY_AGENT
