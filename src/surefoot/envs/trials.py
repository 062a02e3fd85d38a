"""An env's record: its content as it was made, and how a copy behaves under seeded actions."""

import contextlib
import copy
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core import tree
from surefoot.core.objects import layers_of
from surefoot.core.seeding import separate_generators
from surefoot.core.snapshot import restore, snapshot
from surefoot.core.users_code import globals_of, is_users, uses_chance
from surefoot.engines.attributes import Attributes
from surefoot.engines.serial import Factory, GymSlot
from surefoot.envs.masking import random_action
from surefoot.envs.world import Content, World, summarize

_HARMLESS = {*sys.stdlib_module_names, "numpy", "scipy", "torch", "mujoco", "gymnasium", "surefoot"}
_HARMLESS |= {"Box2D", "PIL", "cv2", "matplotlib", "pandas", "pygame", "yaml"}
_HARMLESS |= {"minigrid", "mpe2", "pettingzoo"}
_HARMLESS -= {"_io", "_thread", "ctypes", "multiprocessing", "socket", "subprocess", "threading"}
_EFFECTS = {"write", "write_text", "save", "kill", "_exit", "getpid", "sleep", "next"}
"""With these, or another package, an env may reach hardware, files or its twin."""
_LENGTHS = (24, 24, 1, 1, 1, 1, 1, 1, 1, 1)
"""Episodes are long enough to meet the ground, and too short for rounding errors to grow. The
further starts show up an env that draws one of a few by chance, whatever its seed."""


def of_task(task: Any, plain_copy: Callable[[], Any]) -> World:
    """It is tried on C MuJoCo, whichever engine it trains on, so that nothing is compiled."""
    found = Content([task], attributes=not uses_chance([task])).world()
    with _apart([]), plain_copy() as env:
        steps = env.rollout(_LENGTHS[0])
        seen = tree.map(np.array, (steps.final_obs, steps.reward, steps.terminated))
        found |= _behaviour([seen])
    return found


def content_of(slot: GymSlot) -> tuple[World, World]:
    """All that a new env holds, and what counts of that if no copy can show what repeats."""
    layers = layers_of(slot.env)
    return Content(layers).world(), Content(layers, attributes=False).world()


def of_gymnasium(
    slot: GymSlot, factory: Factory, built: tuple[World, World], is_used: bool
) -> World:
    """What copies repeat of an env, which leaves out whatever is a matter of chance or the clock.

    The env itself is never stepped, and no copy is made of one that may reach outside. An object
    that `is_used` may hold what is left of an episode, so its copies are read after a reset.
    """
    own = Content(layers_of(slot.env), {"": factory})
    if may_reach_out(slot.env, own):
        return built[1]
    with _apart(list(own.seen.values())):
        first, second = (_try_copy(factory, slot.env, is_used) for _ in range(2))
        return {
            x: part
            for x, part in (first if is_used else first | built[0]).items()
            if first.get(x) == part == second.get(x)
        }
    return built[1]


def may_reach_out(env: object, own: Content) -> bool:
    return bool(
        getattr(env, "render_mode", None) or own.packages - _HARMLESS or own.names & _EFFECTS
    )


def of_other_slots(built: Sequence[World], first: World) -> World:
    """What a list of factories has built beside the first, in the parts that count of that one."""
    return {
        f"{key}|slot {slot}": part
        for slot, world in enumerate(built[1:], 1)
        for key, part in world.items()
        if key in first
    }


@separate_generators(0)
def _try_copy(factory: Factory, original: gym.Env, is_used: bool) -> World:
    if layers_of(env := factory())[0] is layers_of(original)[0]:
        raise ValueError("the factory has only one env")
    if is_used:
        env.reset(seed=0)
    found = Content(layers_of(env), attributes=not is_used).world()
    with contextlib.closing(env), contextlib.suppress(Exception):  # such as an illegal action
        space, seen = copy.deepcopy(env.action_space), []
        space.seed(0)
        for seed, length in enumerate(_LENGTHS):
            obs, _ = env.reset(seed=seed)
            for _ in range(length):
                action = random_action(space, env.observation_space, obs)
                obs, reward, terminated, truncated, _ = env.step(action)
                seen.append(tree.map(np.array, (obs, reward, terminated or truncated)))
                if terminated or truncated:
                    break
        found |= _behaviour(seen)
    return found


def _behaviour(steps: Sequence[Any]) -> World:
    return {"its behaviour in a short trial": summarize(tree.leaves(steps), 1e-4)}


@contextlib.contextmanager
def _apart(shared: list[object]) -> Iterator[None]:
    """A trial that fails is left out. The generators and counters that envs share are put back."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(Exception))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(separate_generators(0))
        users = [x for x in shared if is_users(type(x)) and not isinstance(x, type)]
        built = Attributes([*users, *globals_of(users)])
        stack.callback(built.load, [{}] * len(built.layers))
        for each in shared:
            if isinstance(each, np.random.Generator | np.random.RandomState | random.Random):
                stack.callback(restore, each, snapshot(each))
            elif type(each) is list:
                stack.callback(each.__setitem__, slice(None), each.copy())
            elif type(each) is dict:
                stack.callback(each.update, each.copy())
        yield
