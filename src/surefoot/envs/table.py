"""What each engine can do, and which to take. Code asks this table, and compares no names."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from surefoot.bridge.jax_setup import jax_has_gpu
from surefoot.core.errors import ConfigError
from surefoot.envs import builders
from surefoot.envs.builders import Request
from surefoot.envs.env import Env

if TYPE_CHECKING:
    from mujoco import MjModel


class Kind(enum.Enum):
    """The kinds of source that `make` takes."""

    GYMNASIUM = enum.auto()
    V5 = enum.auto()
    """One of Gymnasium's MuJoCo tasks, which `tasks/gymnasium_v5.py` also has as a `Task`."""
    TASK = enum.auto()
    JAX_ENV = enum.auto()
    SIMULATOR = enum.auto()


@dataclass(frozen=True)
class Engine:
    name: str
    runs: tuple[Kind, ...]
    build: Callable[[Any, Request], Env]
    """It takes one of the source records of `builders`, or a `Simulator`."""
    obstacle: Callable[[MjModel | None], str | None] = lambda model: None
    """Why it cannot run this model, or with None any model, and the cure. None if it can."""
    gradients: bool = False
    randomizes: bool = False
    fixed_constraints: bool = False
    """It sizes the constraints once, so no draw can add one."""
    workers: bool = False
    """It takes `workers`."""
    on_device: bool = False
    """It runs on a GPU where JAX has one."""
    automatic: bool = True
    """Whether `engine="auto"` may choose it."""
    same_as: Engine | None = None
    """An engine that gives the same results, and whose saved states fit this one."""

    @property
    def family(self) -> str:
        """The name that it saves its states under."""
        return (self.same_as or self).name


SERIAL = Engine("serial", (Kind.GYMNASIUM, Kind.V5), builders.serial)
PARALLEL = Engine("parallel", SERIAL.runs, builders.parallel, workers=True, same_as=SERIAL)
NATIVE = Engine(
    "native",
    (Kind.TASK, Kind.V5),
    builders.native,
    builders.native_obstacle,
    randomizes=True,
    workers=True,
)
JAX = Engine(
    "jax",
    (Kind.TASK, Kind.JAX_ENV),
    builders.jax,
    gradients=True,
    randomizes=True,
    fixed_constraints=True,
    on_device=True,
)
WARP = Engine(
    "warp",
    (Kind.TASK,),
    builders.warp,
    randomizes=True,
    fixed_constraints=True,
    on_device=True,
    automatic=False,  # until it has run on a GPU
)
BATCHED = Engine("batched", (Kind.SIMULATOR,), builders.batched)

ENGINES = (NATIVE, SERIAL, PARALLEL, JAX, WARP, BATCHED)
"""In order of preference: `engine="auto"` takes the first that can do what is asked."""
_BY_NAME = {engine.name: engine for engine in ENGINES}


def running(kind: Kind) -> list[Engine]:
    return [engine for engine in ENGINES if kind in engine.runs]


def family(name: str) -> str:
    """The name that an engine saves its states under. A user's own `Env` may give any name."""
    return _BY_NAME[name].family if name in _BY_NAME else name


def with_workers(name: str) -> str:
    """The engine that takes `workers` and gives the results of this one, if there is one."""
    return next((x.name for x in ENGINES if x.workers and x.family == family(name)), name)


def choose(kind: Kind, request: Request, why: str | None = None) -> list[Engine]:
    """The engine for a kind of source, and after it any that `auto` may fall back on.

    `why` says why the source is of no better kind.
    """
    possible = running(kind)
    chosen = _by_rule(possible, request) if request.engine == "auto" else [_BY_NAME[request.engine]]
    if chosen[0] not in possible:
        raise ConfigError(
            f"{request.name} cannot run on the {request.engine!r} engine"
            f"{f': {why}' if why else ''}. Use engine={_listed(possible.__contains__)}."
        )
    if refusals := _refusals(chosen[0], request):
        raise ConfigError(refusals[0])
    return chosen


def _by_rule(possible: list[Engine], request: Request) -> list[Engine]:
    """Those that can do what is asked, or else the nearest. One that can use a GPU leads."""
    possible = [engine for engine in possible if engine.automatic]
    able = [engine for engine in possible if not _refusals(engine, request)]
    if len(able) > 1 and any(engine.on_device for engine in able) and jax_has_gpu():
        able.sort(key=lambda engine: not engine.on_device)
    return able or [min(possible, key=lambda engine: len(_refusals(engine, request)))]


def _refusals(engine: Engine, request: Request) -> list[str]:
    found = []
    if request.requires_grad and not engine.gradients:
        able = _listed(lambda x: x.gradients)
        found.append(
            f"requires_grad=True needs the {able} engine, and {request.name} would run on "
            f"{engine.name!r}. Use a Brax or Playground env, or a Task on {able}."
        )
    if request.workers is not None and not engine.workers:
        found.append(f"The {engine.name!r} engine has no workers. Leave workers out.")
    if request.randomize and not engine.randomizes:
        found.append(
            f"randomize needs the {_listed(lambda x: x.randomizes)} engine, and "
            f"{request.name} would run on {engine.name!r}. Leave it out, or randomize inside the "
            "env's own reset."
        )
    return found


def _listed(holds: Callable[[Engine], bool]) -> str:
    """The engines of which something holds, for a message."""
    return " or ".join(repr(engine.name) for engine in ENGINES if holds(engine))
