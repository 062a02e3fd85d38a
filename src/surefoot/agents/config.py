"""The settings that every agent has, and which of them an algorithm reads."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from surefoot.core import settings
from surefoot.core.errors import ConfigError, warn
from surefoot.core.settings import setting
from surefoot.nn.encoder import ImageChannels
from surefoot.nn.layers import Activation

_DEEPEST = 100

_reads: ContextVar[tuple[object, set[str]] | None] = ContextVar("reads", default=None)
"""While an algorithm's code runs: its config, and the names that it has looked up on that."""


class _ChecksNames(type):
    def __call__(cls, *args: object, **kwargs: object) -> object:
        settings.check_names(kwargs, settings.field_types(cls), cls.__name__)
        for base in cls.__mro__[:-1]:
            is_dataclass = "__dataclass_fields__" in vars(base)
            declared = inspect.get_annotations(base) if is_dataclass else {}
            if unseen := vars(base).keys() & settings.field_types(cls).keys() - declared.keys():
                raise ConfigError(
                    f"The {min(unseen)} in the body of {base.__name__} has no effect. Annotate it, "
                    "and decorate the class with @dataclass(frozen=True, kw_only=True)."
                )
        return super().__call__(*args, **kwargs)


@dataclass(frozen=True, kw_only=True)
class AgentConfig(metaclass=_ChecksNames):
    """Flat JSON values, checked against their annotations. Each field is also a flag.

    Subclass it as a `@dataclass(frozen=True, kw_only=True)`.
    """

    learning_rate: float = setting(3e-4, "Adam's step size, at the start of any schedule.", above=0)
    lr_schedule: Literal["constant", "linear"] = setting(
        "constant", "'linear' lowers the rate to 0 at schedule_steps."
    )
    schedule_steps: int | None = setting(
        None, "The env steps over which schedules fall. By default those of the run.", above=0
    )
    gamma: float = setting(0.99, "The discount.", at_least=0, at_most=1)
    net_arch: tuple[int, ...] = setting((64, 64), "Hidden layer sizes of each network.", above=0)
    critic_net_arch: tuple[int, ...] | None = setting(
        None, "The critic's hidden layer sizes, if they differ from net_arch.", above=0
    )
    activation: Activation = setting("tanh", "The hidden layers' activation.")
    normalize_observations: bool = setting(True, "Standardise by running statistics.")
    reward_scale: float = setting(1.0, "Multiplies the rewards that are learnt from.", above=0)
    actor_keys: tuple[str, ...] | None = setting(
        None, "The dict entries that the actor sees. By default all but 'privileged'."
    )
    critic_keys: tuple[str, ...] | None = setting(None, "The dict entries that the critic sees.")
    image_channels: ImageChannels = setting(
        "auto", "Where images have their channels. 'auto' tells by their shape."
    )
    symmetry: bool = setting(False, "Treat left and right alike, by the task's mirror.")
    mask_actions: bool = setting(True, "Choose among what the entry 'action_mask' allows.")
    stagger_steps: int = setting(
        0,
        "Restart each slot once within its first so many steps, to spread episodes' phases.",
        at_least=0,
        at_most=10**9,
    )
    compile: bool | Literal["auto"] = setting(
        "auto", "Compile acting and updating. 'auto' does if the run is long enough to gain."
    )
    compile_after: int = setting(
        0, "First env steps that are eager, while the C++ compiler works beside them.", at_least=0
    )

    if not TYPE_CHECKING:  # which would take it to allow any name

        def __getattribute__(self, name: str) -> object:
            # Dynamo traces this method. It can follow `super()`, but not a context variable.
            if not torch.compiler.is_compiling() and (reads := _reads.get()) and reads[0] is self:
                reads[1].add(name)
            return super().__getattribute__(name)

    def __post_init__(self) -> None:
        settings.validate(self)
        for name in ("net_arch", "critic_net_arch"):
            sizes = vars(self)[name]
            if isinstance(sizes, tuple) and len(sizes) > _DEEPEST:
                raise ConfigError(f"{name} has {len(sizes)} layers. Use at most {_DEEPEST}.")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        return {} if has_schedule(self) else {"schedule_steps": "without a linear schedule"}

    def adjustable(self) -> set[str]:
        """The settings that `build` reads only to check them, and that may therefore change."""
        return {"batch_size"}


class SettingsWatch:
    """Notes which settings an algorithm reads as it is built, and which as it learns."""

    def __init__(self, algorithm: type) -> None:
        # A subclass's constructor runs around `Agent`'s, where nothing watches it.
        own = [x for x in algorithm.__mro__ if not x.__module__.startswith("surefoot.agents")]
        constructors = filter(inspect.isfunction, (vars(cls).get("__init__") for cls in own))
        self.in_constructor = {name for x in constructors for name in x.__code__.co_names}
        self.in_build, self.in_iterations = set(self.in_constructor), set[str]()
        self.chosen: set[str] = set()
        """The settings that the user of a new agent has set."""

    @contextlib.contextmanager
    def watching(self, config: AgentConfig, building: bool = False) -> Iterator[None]:
        outer = _reads.set((config, names := set[str]()))
        try:
            yield
        finally:
            _reads.reset(outer)
            # Code that takes the config's `__dict__` has them all.
            read = vars(config).keys() if "__dict__" in names else vars(config).keys() & names
            (self.in_build if building else self.in_iterations).update(read)

    def warn_of_unread(self, config: AgentConfig) -> None:
        """It cannot refuse, since a user's algorithm may read a setting only late in a run."""
        agents_own = {"compile", "compile_after", "stagger_steps"}
        unread, self.chosen = self.chosen - self.in_build - self.in_iterations - agents_own, set()
        for name in sorted(unread):
            warn(f"The algorithm has not read {name}={getattr(config, name)!r} so far.")

    def check_attribute(self, config: AgentConfig, name: str) -> None:
        """Refuse a new attribute that is meant as a setting, unless the algorithm sets it."""
        if _reads.get() is None and name in vars(config) and name not in self.in_constructor:
            raise ConfigError(
                f"agent.{name} is no setting, so assigning to it has no effect. Write "
                f"agent.config = dataclasses.replace(agent.config, {name}=...)."
            )

    def count_as_read(self, config: AgentConfig, names: Collection[str]) -> None:
        self.in_iterations |= vars(config).keys() & names


def has_schedule(config: AgentConfig) -> bool:
    """Whether it has a setting such as `lr_schedule` that is `"linear"`."""
    return any(x == "linear" for name, x in vars(config).items() if name.endswith("schedule"))


def changes(config: AgentConfig, *usual: Mapping[str, object]) -> list[str]:
    """The settings whose values are in none of the `usual` tables."""
    pairs = [(k, tuple(x) if isinstance(x, list) else x) for y in usual for k, x in y.items()]
    return [name for name, value in vars(config).items() if (name, value) not in pairs]


def defaults_of(config: AgentConfig) -> dict[str, object]:
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(config)
    }
