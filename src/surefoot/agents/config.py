"""The settings that every agent has."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch

from surefoot.agents.watch import READS
from surefoot.agents.watch import SettingsWatch as SettingsWatch  # MOVED
from surefoot.core import settings
from surefoot.core.errors import ConfigError
from surefoot.core.settings import setting
from surefoot.nn.encoder import ImageChannels
from surefoot.nn.layers import Activation

_DEEPEST = 100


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
    stagger_steps: int = setting(
        0,
        "Restart each slot once within its first so many steps, to spread episodes' phases.",
        at_least=0,
        at_most=10**9,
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
            if not torch.compiler.is_compiling() and (reads := READS.get()) and reads[0] is self:
                reads[1].add(name)
            return super().__getattribute__(name)

    def __post_init__(self) -> None:
        settings.validate(self)
        for name in ("net_arch", "critic_net_arch"):
            sizes = vars(self)[name]
            if isinstance(sizes, tuple) and len(sizes) > _DEEPEST:
                raise ConfigError(f"{name} has {len(sizes)} layers. Use at most {_DEEPEST}.")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason.

        A new agent refuses one of these that its user has set.
        """
        return {} if has_schedule(self) else {"schedule_steps": "without a linear schedule"}


def has_schedule(config: AgentConfig) -> bool:
    """Whether it has a setting such as `lr_schedule` that is `"linear"`."""
    return any(x == "linear" for name, x in vars(config).items() if name.endswith("schedule"))


def defaults_of(config: AgentConfig) -> dict[str, object]:
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(config)
    }


def check_declared(config: AgentConfig) -> None:
    """Refuse a default that a subclass gives in a way that `dataclass` does not see."""
    defaults = defaults_of(config)
    for name, value in vars(config).items():
        cls = next((cls for cls in type(config).__mro__ if name in vars(cls)), None)
        if cls is None or value != defaults.get(name) or value == vars(cls)[name]:
            continue
        if "__dataclass_fields__" not in vars(cls) or name not in inspect.get_annotations(cls):
            raise ConfigError(
                f"The {name} in the body of {cls.__name__} has no effect, and {name} is {value!r}. "
                "Annotate it, and decorate the class with @dataclass(frozen=True, kw_only=True)."
            )
