"""Takes the record of each kind of env that `make` builds, in whichever process its slots run."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from surefoot.bridge import host
from surefoot.core import objects, tree
from surefoot.engines.serial import Factory
from surefoot.envs.env import Env
from surefoot.envs.world import record, trials
from surefoot.envs.world.parts import World
from surefoot.envs.world.record import Record

if TYPE_CHECKING:
    from surefoot.tasks.prepared import PreparedTask

_MOST_FACTORIES = 64


def of_gymnasium(env: Env, factories: Sequence[Factory]) -> Record:
    """Of the first slot, and of the others if each has a factory of its own."""
    first, slots = factories[0], np.arange(env.num_envs)

    def trial(env: Env) -> World:
        return env._visit(lambda slot: trials.of_gymnasium(slot.env, first), slots == 0)[0]

    found = env._visit(lambda slot: record.of_gymnasium(slot.env, first), slots == 0)[0]
    if factories[-1] is not first:
        others = (slots > 0) & (slots < _MOST_FACTORIES)
        found.add_slots(env._visit(lambda slot: record.of_gymnasium(slot.env), others))
    found.trial = trial
    return found


def of_task(prepared: "PreparedTask", make: Callable[..., Env]) -> Record:
    """It is tried on C MuJoCo, whichever engine it trains on, so that nothing is compiled."""
    (task,) = objects.copies([prepared.task])  # which `set_attr` will not reach
    model = vars(task)["model"] = prepared.model
    found = record.of_objects("task", [task], model=model, ignored=["model"])
    found.doubtful, found.state = set(), set()  # a task's methods change nothing
    found.add_files(getattr(prepared.task, "model", None))
    found.trial = lambda _: trials.of_task(task, lambda: _OneSlot(make(task, engine="native")))
    return found


def of_jax_env(source: object, randomize: object) -> Record:
    """By content alone, since a trial would have to be compiled."""
    found = record.of_objects("jax", _unwrapped(source))
    found.doubtful.clear()
    found.content |= (
        record.of_values({"the randomization": randomize}) if callable(randomize) else {}
    )
    return found


def of_simulator(simulator: object, num_envs: int) -> Record:
    """By content alone, since it may be hardware."""
    return record.of_simulator([simulator], num_envs)


def of_vector(source: object) -> Record:
    """Of the first env in another library's batch, if that is in this process."""
    layers = _unwrapped(source)
    envs = getattr(layers[0], "__dict__", {}).get("envs")
    if isinstance(envs, list) and envs and isinstance(envs[0], gym.Env):
        return record.of_gymnasium(envs[0])
    return record.of_simulator(layers, getattr(source, "num_envs", None))


def deployment_with(prepared: "PreparedTask", repeat: int, changed: Mapping[str, object]) -> Any:
    """What a task says that a robot needs, once these of its attributes have been changed."""
    twin = copy.copy(prepared)
    (twin.task,) = objects.copies([prepared.task])
    for name, value in changed.items():
        setattr(twin.task, name, value)
    deployment = twin.deployment()
    return deployment | {"action_repeat": repeat} if deployment else None


def _unwrapped(source: object) -> list[object]:
    """What lies within another library's wrappers, and then those."""
    own = getattr(source, "__dict__", {})
    inner = own.get("env", own.get("venv"))
    return [*_unwrapped(inner), source] if hasattr(inner, "step") else [source]


class _OneSlot(gym.Env):
    """An env of one slot, as a trial steps it."""

    def __init__(self, env: Env) -> None:
        self._env, self.action_space = env, env.action_space

    def reset(self, *, seed: int | None = None, options: object = None) -> Any:
        return tree.map(host.to_host, self._env.reset(seed)), {}

    def step(self, action: Any) -> Any:
        step = self._env.step(action[None])
        return *tree.map(host.to_host, (step.final_obs, step.reward, step.terminated)), False, {}

    def close(self) -> None:
        self._env.close()
