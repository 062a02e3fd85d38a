"""The settings that every agent has, and the warnings about those that have no effect."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from surefoot.core import settings
from surefoot.core.errors import ConfigError, warn, warn_once
from surefoot.core.settings import setting
from surefoot.nn.encoder import ImageChannels
from surefoot.nn.layers import Activation

_DEEPEST = 100
_READ_BY_AGENT = {"compile", "compile_after"}

_reads: ContextVar[set[str] | None] = ContextVar("reads", default=None)
"""While an algorithm's code runs: the names that it has looked up on a config."""


class _SuggestsNames(type):
    def __call__(cls, *args: object, **kwargs: object) -> object:
        settings.check_names(kwargs, settings.field_types(cls), cls.__name__)
        return super().__call__(*args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class AgentConfig(metaclass=_SuggestsNames):
    """Flat JSON values, checked against their annotations. Each field is also a flag.

    Subclass it as a `@dataclass(frozen=True, kw_only=True)`.
    """

    learning_rate: float = setting(3e-4, "Adam's step size, at the start of any schedule.", above=0)
    lr_schedule: Literal["constant", "linear"] = setting(
        "constant", "'linear' lowers the rate to 0 at schedule_steps."
    )
    schedule_steps: int | None = setting(
        None,
        "The env steps over which schedules run. The command line sets it to --steps.",
        above=0,
    )
    gamma: float = setting(0.99, "The discount.", at_least=0, at_most=1)
    net_arch: tuple[int, ...] = setting((64, 64), "Hidden layer sizes of each network.", above=0)
    critic_net_arch: tuple[int, ...] | None = setting(
        None, "The critic's hidden layer sizes, if they differ from net_arch.", above=0
    )
    activation: Activation = setting("tanh", "The hidden layers' activation.")
    normalize_observations: bool = setting(True, "Standardise by running statistics.")
    reward_scale: float = setting(1.0, "Multiplies the rewards that are learnt from.", above=0)
    actor_keys: tuple[str, ...] | None = setting(None, "The dict entries that the actor sees.")
    critic_keys: tuple[str, ...] | None = setting(None, "The dict entries that the critic sees.")
    image_channels: ImageChannels = setting(
        "auto", "Where images have their channels. 'auto' is last if that axis is shorter than 8."
    )
    symmetry: bool = setting(False, "Treat left and right alike, by the task's mirror.")
    stagger_steps: int = setting(
        0,
        "Restart each slot once within its first so many steps, to spread episodes' phases.",
        at_least=0,
    )
    compile: bool | Literal["auto"] = setting(
        "auto", "Compile acting and updating. 'auto' does once a run has proved long."
    )
    compile_after: int = setting(
        0, "First env steps that are eager, while the C++ compiler works beside them.", at_least=0
    )

    if not TYPE_CHECKING:  # which would take it to allow any name

        def __getattribute__(self, name: str) -> object:
            # Dynamo traces this method. It can follow `super()`, but not a context variable.
            if not torch.compiler.is_compiling() and (reads := _reads.get()) is not None:
                reads.add(name)
            return super().__getattribute__(name)

    def __post_init__(self) -> None:
        settings.validate(self)
        if self.lr_schedule == "linear" and self.schedule_steps is None:
            raise ConfigError(
                "lr_schedule='linear' needs schedule_steps, the step at which the rate reaches 0."
            )
        for name in ("net_arch", "critic_net_arch"):
            sizes = vars(self)[name]
            if isinstance(sizes, tuple) and len(sizes) > _DEEPEST:
                raise ConfigError(f"{name} has {len(sizes)} layers. Use at most {_DEEPEST}.")


class SettingsWatch:
    """Notes which settings an algorithm reads, and the values that they have when it does."""

    def __init__(self, algorithm: type, config: AgentConfig) -> None:
        self._algorithm = algorithm
        self._last_read: dict[str, object] = {}
        self._read_only_in_build: dict[str, object] = {}
        # A subclass's constructor runs around `Agent`'s, where nothing watches it.
        constructors = [vars(cls).get("__init__") for cls in algorithm.__mro__]
        named = {x for f in constructors if inspect.isfunction(f) for x in f.__code__.co_names}
        self._named_in_constructor = _values(config, named - {"__dict__"})

    @contextlib.contextmanager
    def watching(self, config: AgentConfig, building: bool = False) -> Iterator[None]:
        outer = _reads.set(names := set[str]())
        try:
            yield
        finally:
            _reads.reset(outer)
            self._last_read |= (read := _values(config, names))
            if building:
                self._read_only_in_build = read
            else:
                for name in read:
                    self._read_only_in_build.pop(name, None)

    def count_as_read(self, config: AgentConfig, names: Collection[str]) -> None:
        self._last_read |= _values(config, names)

    def read(self, config: AgentConfig) -> list[str]:
        """The settings that have been read at the values that they have in `config`."""
        return sorted(self._last_read.keys() - _changed(config, self._last_read))

    def warn_of_unread(self, config: AgentConfig) -> None:
        """Warn of each setting that differs from what was last read, or else from its default."""
        algorithm = self._algorithm.__name__
        in_effect = _defaults(config) | self._named_in_constructor | self._last_read
        for name, value in _changed(config, in_effect).items():
            if name in self._last_read:
                warn_once(
                    self,
                    f"{algorithm} has not read {name}={value!r} since its config was replaced, so "
                    "that change has had no effect. Some settings are read only once: give those "
                    "to a new agent.",
                )
            else:
                warn_once(
                    self,
                    f"{algorithm} has not read the setting {name}={value!r}, so it has had no "
                    "effect. Leave it out, or see whether it needs another setting switched on.",
                )

    def warn_of_stale_build(self, config: AgentConfig) -> None:
        """For when `config` is saved: loading will build the agent from it, not from the first."""
        for name, value in _changed(config, self._read_only_in_build).items():
            warn_once(
                self,
                f"This agent was built with {name}={self._read_only_in_build[name]!r}, but its "
                f"config now has {value!r}. A loaded agent will be built with that, so it may "
                "differ from this one, or not load. Put the old value back before you save.",
            )

    def warn_of_misplaced(self, config: AgentConfig, attributes: Collection[str]) -> None:
        """Of these attributes, which the agent was given from outside, some may be settings."""
        for name in _values(config, attributes):
            if name not in self._named_in_constructor and not hasattr(self._algorithm, name):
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
        if cls is None or value != defaults.get(name) or value == vars(cls)[name]:
            continue
        if "__dataclass_fields__" not in vars(cls) or name not in inspect.get_annotations(cls):
            warn(
                f"The {name} in the body of {cls.__name__} has no effect, and {name} is {value!r}. "
                "Annotate it, and decorate the class with @dataclass(frozen=True, kw_only=True)."
            )


def _values(config: AgentConfig, names: Collection[str]) -> dict[str, object]:
    """The settings among `names`. Code that takes the config's `__dict__` has them all."""
    return {name: x for name, x in vars(config).items() if name in names or "__dict__" in names}


def _defaults(config: AgentConfig) -> dict[str, object]:
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(config)
    }


def _changed(config: AgentConfig, before: Mapping[str, object]) -> dict[str, object]:
    """The settings that differ from their values `before`, with their present ones."""
    before = {name: tuple(x) if isinstance(x, list) else x for name, x in before.items()}
    return {
        name: value
        for name, value in vars(config).items()
        if before.get(name, value) != value and name not in _READ_BY_AGENT
    }
