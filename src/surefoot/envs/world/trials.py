"""How a copy of an env behaves under seeded actions. The env itself is never stepped."""

import collections
import contextlib
import copy
import functools
import io
import math
import random
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.core import tree
from surefoot.envs.world import parts, record
from surefoot.envs.world.parts import World
from surefoot.envs.world.reader import Reader, by_class
from surefoot.envs.world.record import SELF_CONTAINED, TRIAL

_EFFECTS = {"write", "write_text", "write_bytes", "writerow", "dump", "save", "savez", "savetxt"}
_EFFECTS |= {"to_csv", "touch", "mkdir", "makedirs", "unlink", "rename", "input", "system", "kill"}
_EFFECTS |= {"exit", "_exit", "abort", "getpid", "Renderer"}
"""The functions by which self-contained packages reach outside."""
_EPISODES, _STEPS = 2, 24
"""They are long enough to meet the ground, and too short for rounding errors to grow."""
_STARTS = 10
"""The further starts show up an env that draws one of a few at random, whatever its seed."""
_MOST_SECONDS = 5.0


def of_task(task: object, copy_of: Callable[[], gym.Env]) -> World:
    built = Reader({"": task}, building=True)
    with contextlib.suppress(Exception), _apart(built), contextlib.closing(copy_of()) as env:
        return _behaviour("task", env, math.inf)
    return {}


def of_gymnasium(env: gym.Env, factory: Callable[[], gym.Env]) -> World:
    """The content and behaviour on which two more envs from the factory agree.

    They are made only if that can do no harm: never of an env that may be hardware, hold a
    connection, write files or open a window.
    """
    built = Reader({**by_class(record.layers_of(env)), "": factory}, building=True)
    shows = vars(env.unwrapped).get("render_mode")
    if shows or built.packages - SELF_CONTAINED or built.names & _EFFECTS:
        return {}
    takes: list[World] = []
    deadline = time.monotonic() + _MOST_SECONDS
    with contextlib.suppress(Exception), _apart(built):
        while len(takes) < 2 and time.monotonic() < deadline:
            _seed_global_generators()
            if (other := factory()).unwrapped is env.unwrapped:
                return {}
            with contextlib.closing(other):
                layers = record.layers_of(other)
                takes.append(record.of_objects("simulator", layers, shared=built.holders).content)
                with contextlib.suppress(Exception):  # such as an illegal action
                    takes[-1] |= _behaviour("gymnasium", other, deadline)
    if len(takes) < 2:
        return {}
    unequal = {key for key, part in takes[0].items() if takes[1].get(key) != part}
    if any(key.endswith(TRIAL) for key in unequal):  # the rest of it may have repeated by luck
        unequal |= {key for key in takes[0] if key.endswith(TRIAL)}
    return {key: part for key, part in takes[0].items() if key not in unequal}


def _behaviour(kind: str, env: gym.Env, deadline: float) -> World:
    space, seen = copy.deepcopy(env.action_space), collections.defaultdict[str, list[Any]](list)
    space.seed(0)
    for episode in range(_STARTS):
        env.reset(seed=episode)
        for _ in range(_STEPS if episode < _EPISODES else 1):
            obs, reward, terminated, truncated, _ = env.step(space.sample())
            if time.monotonic() > deadline:
                return {}
            seen["observations"] += map(np.array, tree.leaves(obs))
            seen["rewards"].append(np.array(reward, float))
            seen["ends of episodes"].append(f"{bool(terminated)} {bool(truncated)}")
            if terminated or truncated:
                break
    return {f"the {name}|{kind}{TRIAL}": parts.summarize(x, 1e-4) for name, x in seen.items()}


def _seed_global_generators() -> None:
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@contextlib.contextmanager
def _apart(built: Reader) -> Iterator[None]:
    """Within this nothing is printed, and afterwards all that envs may share is as it was."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng([]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for holder in built.holders.values():
            stack.callback(_undo_for(holder))
        yield


def _undo_for(holder: Any) -> Callable[[], object]:
    """A function that puts back what a container or an object holds now."""
    if isinstance(holder, np.random.Generator):
        return functools.partial(setattr, holder.bit_generator, "state", holder.bit_generator.state)
    if isinstance(holder, np.random.RandomState):
        return functools.partial(holder.set_state, holder.get_state())
    if isinstance(holder, random.Random):
        return functools.partial(holder.setstate, holder.getstate())
    if isinstance(holder, np.ndarray) and holder.flags.writeable and holder.nbytes < 2**24:
        return functools.partial(np.copyto, holder, holder.copy())
    if isinstance(holder, types.CellType):
        return functools.partial(setattr, holder, "cell_contents", holder.cell_contents)
    if isinstance(holder, (list, set, collections.deque)):
        return functools.partial(_refill, holder, list(holder))
    table = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return functools.partial(_put_back, holder, table, dict(table))


def _refill(holder: list[Any] | set[Any] | collections.deque[Any], items: list[Any]) -> None:
    holder.clear()
    (holder.update if isinstance(holder, set) else holder.extend)(items)


def _put_back(holder: object, table: dict[Any, Any], before: dict[Any, Any]) -> None:
    for name in table.keys() - before.keys() if table is holder else ():
        del table[name]
    for name in [x for x in before if x not in table or table[x] is not before[x]]:
        if isinstance(holder, type):
            setattr(holder, name, before[name])
        else:
            table[name] = before[name]
