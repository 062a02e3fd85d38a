"""How each engine builds its `Env`, from a source that `make` has prepared.

MuJoCo and JAX take long to import, so a builder imports its engine only when it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from surefoot.bridge.jax_setup import cache_compilations, import_jax, import_simulator, import_warp
from surefoot.core.errors import ConfigError, notify, warn
from surefoot.engines.gymnasium.pool import WorkerPool
from surefoot.engines.gymnasium.serial import Factory, GymSlots
from surefoot.engines.runner import LocalRunner, Slots
from surefoot.engines.simulator import Simulator, SimulatorSlots, saves_state
from surefoot.engines.tensors import TensorRunner, TensorSlots
from surefoot.engines.vector import Vector, VectorSlots
from surefoot.envs.env import Env, EnvSpec
from surefoot.envs.host import HostEnv, Runner
from surefoot.envs.tensor_env import TensorEnv

if TYPE_CHECKING:
    from mujoco import MjModel

    from surefoot.engines.jax.source import Source
    from surefoot.envs.jax_env import JaxEnv
    from surefoot.tasks.prepared import PreparedTask
    from surefoot.tasks.randomization import Randomizer

Randomize = Mapping[str, Any] | Callable[..., Any] | bool | None


@dataclass(frozen=True)
class Request:
    """The arguments of `make`, checked."""

    name: str
    named: bool
    """Whether the source was given by its name."""
    num_envs: int
    engine: str
    """By the time that a builder sees it, never `"auto"`."""
    device: torch.device
    seed: int | None
    max_episode_steps: int | None
    action_repeat: int
    randomize: Randomize
    requires_grad: bool
    workers: int | None
    env_kwargs: dict[str, Any]
    timeout: float
    has_fallback: bool = False
    """Whether another engine stands by, so that this one should raise `InexactError`, not warn."""

    def limit(self, default: int | None) -> int | None:
        limit = default if self.max_episode_steps is None else self.max_episode_steps
        return None if limit == -1 else limit


class InexactError(Exception):
    """An engine does not simulate a model as C MuJoCo does, and leaves it to the next."""


class GymnasiumSource(NamedTuple):
    factories: list[Factory]
    limit: int | None


class TaskSource(NamedTuple):
    task: PreparedTask
    randomizer: Randomizer | None


class JaxEnvSource(NamedTuple):
    env: object
    """A Brax or Playground env."""
    randomize: Randomize


def serial(source: GymnasiumSource, request: Request) -> Env:
    return _in_this_process(GymSlots(source.factories), source.limit, request)


def parallel(source: GymnasiumSource, request: Request) -> Env:
    limit, repeat = request.limit(source.limit), request.action_repeat
    pool = WorkerPool(source.factories, request.workers, limit, repeat, request.timeout)
    return _on_host(pool, request)


def native(source: TaskSource, request: Request) -> Env:
    from surefoot.engines.native.slots import TaskSlots

    slots = TaskSlots(source.task, request.num_envs, request.workers, source.randomizer)
    return _in_this_process(slots, source.task.task.max_episode_steps, request)


def native_obstacle(model: MjModel | None) -> str | None:
    from surefoot.engines.native import physics

    return physics.python_callback() if model is None else physics.obstacle(model)


def batched(simulator: Simulator, request: Request) -> Env:
    if isinstance(simulator, Vector):
        return _of_vector_env(simulator, request)
    if simulator.device is None:
        slots = SimulatorSlots(simulator, request.num_envs, simulator)
        env = _in_this_process(slots, slots.limit, request)
    else:
        env = _in_tensors(TensorSlots(simulator, request.num_envs, simulator), request)
    env._spec = EnvSpec(saves_episodes=saves_state(simulator))
    return env


def jax(source: TaskSource | JaxEnvSource, request: Request) -> Env:
    if isinstance(source, JaxEnvSource):
        import_jax()
        cache_compilations()
        from surefoot.engines.jax.brax_style import BraxStyleSource

        return _checked(_on_jax(BraxStyleSource(*source), request), request)
    import_simulator("mujoco.mjx")
    from surefoot.checks import verdicts
    from surefoot.engines.jax import task

    if not request.has_fallback:
        return _checked(_on_jax(task.TaskSource(*source), request), request)
    if complaint := verdicts.complaint(task.task_check(*source), request.name):
        raise InexactError(complaint)
    return _on_jax(task.TaskSource(*source), request)


def warp(source: TaskSource, request: Request) -> Env:
    import_warp()
    from surefoot.engines.jax.warp import WarpTaskSource

    return _checked(_on_jax(WarpTaskSource(*source, request.num_envs), request), request)


def _in_this_process(slots: Slots, limit: int | None, request: Request) -> Env:
    return _on_host(LocalRunner(slots, request.limit(limit), request.action_repeat), request)


def _on_host(runner: Runner, request: Request) -> Env:
    name = request.name if request.named else runner.name
    return HostEnv(runner, name, request.engine, request.device, request.seed)


def _in_tensors(slots: TensorSlots, request: Request) -> Env:
    name, place = slots.name, slots.device
    if place != request.device and place.type != "cpu":
        notify(f"{name} is on {place}. To keep its data there, pass make device={str(place)!r}.")
    runner = TensorRunner(slots, place, request.limit(slots.limit), request.action_repeat)
    return TensorEnv(runner, name, request.engine, request.device, request.seed)


def _of_vector_env(vector: Vector, request: Request) -> Env:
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
    env = _in_this_process(VectorSlots(vector, request.num_envs), None, request)
    env._spec = EnvSpec(saves_episodes=False, takes_seeds=vector.takes_seeds)
    notify(
        f"{name} cannot save its state, so a resume restarts its episodes."
        + ("" if vector.takes_seeds else " It draws from the seed that it was built with.")
    )
    return env


def _on_jax(source: Source, request: Request) -> JaxEnv:
    from surefoot.envs.jax_env import JaxEnv

    return JaxEnv(
        source,
        request.name,
        request.num_envs,
        request.device,
        request.seed,
        request.limit(source.limit),
        request.action_repeat,
        request.requires_grad,
    )


def _checked(env: JaxEnv, request: Request) -> Env:
    """The env, with a warning if it runs on MJX or Warp, and that gets its model wrong."""
    if check := env._engine_check():
        from surefoot.checks import verdicts

        if complaint := verdicts.complaint(check, request.name):
            warn(f"{complaint}. Change that in the model, or run it as a Task on engine='native'.")
    return env
