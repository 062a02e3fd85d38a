"""The arguments of `make`, checked, and the engine that they call for."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from surefoot.bridge.jax_setup import jax_has_gpu
from surefoot.core.errors import ConfigError
from surefoot.engines import table
from surefoot.engines.table import Engine, Kind

Randomize = Mapping[str, Any] | Callable[..., Any] | bool | None


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    named: bool
    """The source was given by its name."""
    num_envs: int
    engine: str
    device: torch.device
    seed: int | None
    max_episode_steps: int | None
    action_repeat: int
    randomize: Randomize
    requires_grad: bool
    workers: int | None
    env_kwargs: dict[str, Any]
    timeout: float

    @property
    def auto(self) -> bool:
        return self.engine == "auto"

    def limit(self, default: int | None) -> int | None:
        limit = default if self.max_episode_steps is None else self.max_episode_steps
        return None if limit == -1 else limit

    def choose(self, kind: Kind, why: str | None = None) -> Engine:
        """The engine for a kind of source. `why` says why the source is of no better kind."""
        possible = table.running(kind)
        engine = self._preferred(possible) if self.auto else table.named(self.engine)
        if engine not in possible:
            raise ConfigError(
                f"{self.name} cannot run on the {engine.name!r} engine{f': {why}' if why else ''}. "
                f"Use engine={table.listed(possible.__contains__)}."
            )
        if refusals := self._refusals(engine):
            raise ConfigError(refusals[0])
        return engine

    def free_to_take(self, engine: Engine) -> bool:
        """Whether no engine was asked for, and this one can do all that was."""
        return self.auto and not self._refusals(engine)

    def _preferred(self, possible: list[Engine]) -> Engine:
        """The first that can do what is asked. Where there is a GPU, one that uses it leads."""
        possible = [engine for engine in possible if engine.by_rule]
        able = [engine for engine in possible if not self._refusals(engine)]
        on_device = [engine for engine in able if engine.on_device]
        if on_device and len(able) > 1 and jax_has_gpu():
            return on_device[0]
        return able[0] if able else min(possible, key=lambda x: len(self._refusals(x)))

    def _refusals(self, engine: Engine) -> list[str]:
        found = []
        if self.requires_grad and not engine.gradients:
            able = table.listed(lambda x: x.gradients)
            found.append(
                f"requires_grad=True needs the {able} engine, and {self.name} would run on "
                f"{engine.name!r}. Use a Brax or Playground env, or a Task on {able}."
            )
        if self.workers is not None and not engine.workers:
            found.append(f"The {engine.name!r} engine has no workers. Leave workers out.")
        if self.randomize and not engine.randomizes:
            found.append(
                f"randomize needs the {table.listed(lambda x: x.randomizes)} engine, and "
                f"{self.name} would run on {engine.name!r}. Leave it out, or randomize inside the "
                "env's own reset."
            )
        return found
