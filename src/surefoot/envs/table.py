"""The engines: what each can do, which to take, and how it builds its `Env`.

Other code asks this table, and compares no names. MuJoCo and JAX take long to import, so a builder
imports its engine only when it is called.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from surefoot.bridge import jax_setup
from surefoot.bridge.jax_setup import jax_has_gpu
from surefoot.core.errors import ConfigError, DependencyError, SurefootError, notify
from surefoot.engines.parallel import WorkerPool
from surefoot.engines.runner import LocalRunner, Slots
from surefoot.engines.serial import Factory, GymSlots
from surefoot.engines.simulator import Simulator, SimulatorSlots, saves_state
from surefoot.engines.vector import Vector, VectorSlots
from surefoot.envs.env import Env, EnvSpec
from surefoot.envs.host import HostEnv, Runner
from surefoot.envs.tensor_env import TensorEnv, TensorRunner, TensorSlots

if TYPE_CHECKING:
    from mujoco import MjModel

    from surefoot.engines.jax.source import Source
    from surefoot.tasks.prepared import PreparedTask
    from surefoot.tasks.randomization import Randomizer

Randomize = Mapping[str, Any] | Callable[..., Any] | bool | None

_PACKAGES = {
    "simd": ("llvmlite",),
    "jax": ("jax", "mujoco-mjx"),
    "warp": ("jax", "mujoco-mjx", "warp-lang"),
}
CHOOSERS = ("auto", "fastest")
"""`engine` may name one of these rules. Unlike `auto`, `fastest` lets a v5 task differ from
Gymnasium's own by rounding."""
_LARGE_BATCH = 1024
"""With fewer slots, a GPU's step is mostly the launching of kernels, so `auto` keeps to the CPU."""


@dataclass(frozen=True)
class Request:
    """The arguments of `make`, checked."""

    name: str
    named: bool
    """Whether the source was given by its name."""
    num_envs: int
    engine: str
    device: torch.device
    seed: int | None
    max_episode_steps: int | None
    action_repeat: int
    action_mask: bool
    randomize: Randomize
    requires_grad: bool
    workers: int | None
    env_kwargs: dict[str, Any]
    timeout: float

    def limit(self, default: int | None) -> int | None:
        limit = default if self.max_episode_steps is None else self.max_episode_steps
        return None if limit == -1 else limit


class Kind(enum.Enum):
    """The kinds of source that `make` takes."""

    GYMNASIUM = enum.auto()
    V5 = enum.auto()
    """One of Gymnasium's MuJoCo tasks, which `tasks/gymnasium_v5.py` also has as a `Task`."""
    TASK = enum.auto()
    JAX_ENV = enum.auto()
    SIMULATOR = enum.auto()
    VECTOR = enum.auto()


@dataclass(frozen=True)
class Engine:
    name: str
    builders: Mapping[Kind, Callable[..., Env]]
    """For each kind that it runs, a function of the request and of what `make` has prepared."""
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
    same_as: str | None = None
    """An engine that gives the same results but for rounding, and whose saved states fit this."""
    is_exact: bool = True
    """False if it steps a `Task` otherwise than by C MuJoCo, which then gives the scores."""

    @property
    def installed(self) -> bool:
        return all(map(jax_setup.installed, _PACKAGES.get(self.name, ())))


def _serial(request: Request, factories: list[Factory], limit: int | None) -> Env:
    return _in_this_process(request, "serial", GymSlots(factories), limit)


def _parallel(request: Request, factories: list[Factory], limit: int | None) -> Env:
    limit, repeat = request.limit(limit), request.action_repeat
    pool = WorkerPool(factories, request.workers, limit, repeat, request.timeout)
    return _on_host(request, "parallel", pool)


def _native(request: Request, task: PreparedTask, randomizer: Randomizer | None) -> Env:
    from surefoot.engines.native import TaskSlots

    slots = TaskSlots(task, request.num_envs, request.workers, randomizer)
    return _in_this_process(request, "native", slots, task.task.max_episode_steps)


def _native_obstacle(model: MjModel | None) -> str | None:
    from surefoot.engines import native

    return native.obstacle(model)


def _simd(request: Request, task: PreparedTask, randomizer: Randomizer | None) -> Env:
    if not ENGINES["simd"].installed:
        raise DependencyError("The 'simd' engine needs llvmlite. Install it, or use 'native'.")
    from surefoot.engines.simd.build import proven_slots

    slots = proven_slots(task, request.num_envs, request.workers, randomizer, request.name)
    if request.engine in CHOOSERS and slots.left_to_mujoco > 0.5:
        slots.close()
        raise ConfigError("most of its steps have contacts that only C MuJoCo can find.")
    return _in_this_process(request, "simd", slots, task.task.max_episode_steps)


def _simulator(request: Request, simulator: Simulator) -> Env:
    if simulator.device is None:
        slots = SimulatorSlots(simulator, request.num_envs, simulator)
        env = _in_this_process(request, "batched", slots, slots.limit)
    else:
        slots = TensorSlots(simulator, request.num_envs, simulator)
        name, place = slots.name, slots.device
        if place != request.device and place.type != "cpu":
            notify(f"{name} is on {place}. To keep its data there, pass make device='{place}'.")
        runner = TensorRunner(slots, place, request.limit(slots.limit), request.action_repeat)
        env = TensorEnv(runner, name, "batched", request.device, request.seed)
    env._spec = EnvSpec(saves_episodes=saves_state(simulator))
    return env


def _vector(request: Request, vector: Vector) -> Env:
    name, limit = vector.name, request.max_episode_steps
    if request.action_repeat > 1 and not vector.can_pause:
        raise ConfigError(
            f"This {name} cannot hold back a slot that has ended, as action_repeat needs. Repeat "
            "in its envs."
        )
    if limit == -1 or (limit and vector.own_limit and limit > vector.own_limit):
        raise ConfigError(
            f"This {name} keeps its own limit, which max_episode_steps can only shorten. Change "
            "that one."
        )
    env = _in_this_process(request, "batched", VectorSlots(vector, request.num_envs), None)
    env._spec = EnvSpec(saves_episodes=False, takes_seeds=vector.takes_seeds)
    if not vector.takes_seeds:
        notify(f"{name} draws from the seed that it was built with.")
    return env


def _brax_style(request: Request, env: object, randomize: Randomize) -> Env:
    jax_setup.import_jax()
    jax_setup.cache_compilations()
    from surefoot.engines.jax.brax_style import BraxStyleSource

    source = BraxStyleSource(env, randomize)
    # A benchmark is defined by what its makers' code does on MJX, and its user cannot mend it.
    return _on_jax(request, source, checked=not (request.named and source.is_as_published))


def _mjx(request: Request, task: PreparedTask, randomizer: Randomizer | None) -> Env:
    jax_setup.import_simulator("mujoco.mjx")
    from surefoot.engines.jax.task import TaskSource

    return _on_jax(request, TaskSource(task, randomizer))


def _warp(request: Request, task: PreparedTask, randomizer: Randomizer | None) -> Env:
    jax_setup.import_warp()
    from surefoot.engines.jax.warp import WarpTaskSource

    return _on_jax(request, WarpTaskSource(task, randomizer, request.num_envs))


def _in_this_process(request: Request, engine: str, slots: Slots, limit: int | None) -> Env:
    runner = LocalRunner(slots, request.limit(limit), request.action_repeat)
    return _on_host(request, engine, runner)


def _on_host(request: Request, engine: str, runner: Runner) -> Env:
    name = request.name if request.named else runner.name
    return HostEnv(runner, name, engine, request.device, request.seed)


def _on_jax(request: Request, source: Source, checked: bool = True) -> Env:
    """The env, unless it runs on MJX or Warp and that fails its check against C MuJoCo."""
    from surefoot.checks import verdicts
    from surefoot.envs.jax_env import JaxEnv

    env = JaxEnv(
        source,
        request.name,
        request.num_envs,
        request.device,
        request.seed,
        request.limit(source.limit),
        request.action_repeat,
        request.requires_grad,
    )
    check = source.engine_check(env._fixed) if checked else None
    if check and (complaint := verdicts.complaint(check, request.name)):
        raise ConfigError(
            f"{complaint}. Take the cause out of the model, or run it as a Task on "
            "engine='native', which has no gradients."
        )
    return env


_IN_JAX: dict[str, Any] = {
    "randomizes": True,
    "fixed_constraints": True,
    "on_device": True,
    "is_exact": False,
}
_ROWS = (
    Engine(
        "simd",
        {Kind.TASK: _simd, Kind.V5: _simd},
        _native_obstacle,
        randomizes=True,
        workers=True,
        same_as="native",
        is_exact=False,
    ),
    Engine(
        "native",
        {Kind.TASK: _native, Kind.V5: _native},
        _native_obstacle,
        randomizes=True,
        workers=True,
    ),
    Engine("serial", {Kind.GYMNASIUM: _serial, Kind.V5: _serial}),
    Engine(
        "parallel", {Kind.GYMNASIUM: _parallel, Kind.V5: _parallel}, workers=True, same_as="serial"
    ),
    Engine("jax", {Kind.TASK: _mjx, Kind.JAX_ENV: _brax_style}, gradients=True, **_IN_JAX),
    Engine("warp", {Kind.TASK: _warp}, automatic=False, **_IN_JAX),  # until it has run on a GPU
    Engine("batched", {Kind.SIMULATOR: _simulator, Kind.VECTOR: _vector}),
)
ENGINES = {engine.name: engine for engine in _ROWS}
"""In order of preference: `engine="auto"` takes the first that can do what is asked."""


def running(kind: Kind) -> list[Engine]:
    """A v5 task has Gymnasium's results bit for bit, unless another engine is asked for."""
    engines = [engine for engine in _ROWS if kind in engine.builders]
    return sorted(engines, key=lambda engine: kind is Kind.V5 and not engine.is_exact)


def family(name: str) -> str:
    """The name that an engine saves its states under. A user's own `Env` may give any name."""
    return (ENGINES[name].same_as or name) if name in ENGINES else name


def with_workers(name: str) -> str:
    """The engine that takes `workers` and gives the results of this one, if there is one."""
    able = [x.name for x in _ROWS if x.workers and family(x.name) == family(name)]
    return name if name in able or not able else able[0]


def build(kind: Kind, request: Request, *source: object) -> Env:
    return choose(kind, request).builders[kind](request, *source)


def build_task(
    engine: Engine, request: Request, task: PreparedTask, randomizer: Randomizer | None
) -> Env:
    """If an engine that nobody named refuses the task, C MuJoCo runs it."""
    try:
        return engine.builders[Kind.TASK](request, task, randomizer)
    except SurefootError as refusal:
        plain = ENGINES["native"]
        if (
            engine is plain
            or request.engine not in CHOOSERS
            or _refusals(plain, request)
            or plain.obstacle(task.model)
        ):
            raise
        notify(f"{request.name} runs on 'native', as {engine.name!r} refused it: {refusal}")
    return _native(request, task, randomizer)


def choose(kind: Kind, request: Request, why: str | None = None) -> Engine:
    """The engine for a kind of source. `why` says why the source is of no better kind."""
    engine = _able(kind, request)[0] if request.engine in CHOOSERS else ENGINES[request.engine]
    if kind not in engine.builders:
        raise ConfigError(
            f"{request.name} cannot run on the {request.engine!r} engine"
            f"{f': {why}' if why else ''}. Use engine={_listed(lambda x: kind in x.builders)}."
        )
    if refusals := _refusals(engine, request):
        raise ConfigError(refusals[0])
    return engine


def _able(kind: Kind, request: Request) -> list[Engine]:
    """Those that can do what is asked, or else the nearest. A GPU's leads where it pays."""
    ranked = _ROWS if request.engine == "fastest" else running(kind)
    possible = [x for x in ranked if kind in x.builders and x.automatic]
    possible = [x for x in possible if x.installed or x.on_device]  # whose builder says what lacks
    able = [engine for engine in possible if not _refusals(engine, request)]
    pays = request.device.type == "cuda" and request.num_envs >= _LARGE_BATCH
    if pays and len(able) > 1 and any(engine.on_device for engine in able) and jax_has_gpu():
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
    return " or ".join(repr(engine.name) for engine in _ROWS if holds(engine))
