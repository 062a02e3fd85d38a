"""What each engine can do. Code asks this table, and never compares an engine's name."""

import enum
from collections.abc import Callable
from dataclasses import dataclass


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
    runs: tuple[Kind, ...] = ()
    gradients: bool = False
    randomizes: bool = False
    fixed_constraints: bool = False
    """It sizes the constraints once, so no draw can add one."""
    workers: bool = False
    """It takes `workers`."""
    on_device: bool = False
    """It can take actions from a GPU without reading them, and report a bad one later."""
    by_rule: bool = True
    """`engine="auto"` may choose it."""
    same_as: "Engine | None" = None
    """An engine that gives the same results, and whose saved states fit this one."""

    @property
    def family(self) -> str:
        """The name that it saves its states under."""
        return (self.same_as or self).name


SERIAL = Engine("serial", (Kind.GYMNASIUM, Kind.V5))
PARALLEL = Engine("parallel", SERIAL.runs, workers=True, same_as=SERIAL)
NATIVE = Engine("native", (Kind.TASK, Kind.V5), randomizes=True, workers=True)
JAX = Engine(
    "jax",
    (Kind.TASK, Kind.JAX_ENV),
    gradients=True,
    randomizes=True,
    fixed_constraints=True,
    on_device=True,
)
WARP = Engine(
    "warp",
    (Kind.TASK,),
    randomizes=True,
    fixed_constraints=True,
    on_device=True,
    by_rule=False,  # until it has run on a GPU
)
BATCHED = Engine("batched", (Kind.SIMULATOR,))

ENGINES = (NATIVE, SERIAL, PARALLEL, JAX, WARP, BATCHED)
"""In order of preference: `engine="auto"` takes the first that can do what is asked."""


def named(name: str) -> Engine:
    """An engine of ours, or else one that can do nothing: a user's own `Env` may have any name."""
    return next((engine for engine in ENGINES if engine.name == name), Engine(name))


def running(kind: Kind) -> list[Engine]:
    return [engine for engine in ENGINES if kind in engine.runs]


def with_workers(name: str) -> str:
    """The engine that takes `workers` and gives the results of this one, if there is one."""
    family = named(name).family
    return next((x.name for x in ENGINES if x.workers and x.family == family), name)


def listed(holds: Callable[[Engine], bool]) -> str:
    """The engines of which something holds, for a message."""
    return " or ".join(repr(engine.name) for engine in ENGINES if holds(engine))
