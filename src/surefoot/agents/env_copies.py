"""Copies of a live env, in which a policy can play without a trace in the original."""

import contextlib
import copy
import copyreg
import io
import os
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np

from surefoot.agents.agent import Agent
from surefoot.core import tree
from surefoot.core.errors import ConfigError, brief
from surefoot.engines.mujoco import Untimed
from surefoot.engines.objects import ObjectState
from surefoot.engines.runner import LocalRunner, Result
from surefoot.engines.serial import GymSlot
from surefoot.envs import description, table
from surefoot.envs.env import Env, RootEnv
from surefoot.envs.host import HostEnv
from surefoot.transforms import Transform

Memo = dict[int, Any]
"""As `copy.deepcopy` keeps it: by the id of an object, what stands for it in the copy."""

_compiled_twins = weakref.WeakKeyDictionary[Env, Env]()
"""The copies of envs on JAX, which take too long to make anew."""
copyreg.pickle(Untimed, lambda _: (Untimed, ()))  # its pointer cannot be copied


@contextlib.contextmanager
def copy_of(env: Env) -> Iterator[Env]:
    """An env as `env` stands, with its curriculum and its transforms, whose steps leave `env` be.

    Reset it first, since it may lack the episodes that are under way.
    """
    with forgetting(env), _stand_in(env._root) as root:
        memo: Memo = {id(env._root): root}
        layer, held = env, []
        while isinstance(layer, Transform):
            memo[id(layer._spec)] = layer._spec
            held += tree.leaves({k: x for k, x in vars(layer).items() if k != "_spec"})
            layer = layer.env
        memo |= {id(x): x.detach().clone() for x in held if getattr(x, "grad_fn", None)}
        with _refusing(env):
            _copy_functions([x for x in held if isinstance(x, FunctionType)], memo)
        yield _deep_copy(env, memo)


@contextlib.contextmanager
def forgetting(env: Env) -> Iterator[bool]:
    """Afterwards the user's objects in `env` are as they were, and so are the classes and the
    variables that they share with other envs. It yields whether that is all they can remember."""
    saved = memory_of(env)
    try:
        yield put_back(env, saved)
    finally:
        put_back(env, saved)


def memory_of(env: Env) -> list[bytes]:
    """What has changed in the user's objects since they were built."""
    return _on_objects(env, lambda objects, _: objects.save().tobytes())


def require_no_open_file(env: Env, cure: str) -> None:
    """Refuse to make another like it if that would start its log afresh, as a `Monitor` does."""

    def written(objects: ObjectState, _: int) -> list[str]:
        opened = (x for x in objects._known.values() if isinstance(x, io.IOBase))
        names = (str(getattr(x, "name", "")) for x in opened if "w" in getattr(x, "mode", ""))
        return list(filter(os.path.isfile, names))

    for names in filter(None, _on_objects(env, written)):
        raise ConfigError(f"A second {env.name} would overwrite its file {names[0]}. {cure}")


def shares_simulators(one: Env, other: Env) -> bool:
    """Whether stepping one would move the other. A factory may hand out the same env twice."""
    ours, theirs = (set(env._root._visit(GymSlot.identity)) for env in (one, other))
    return one._root is other._root or bool(ours & theirs)


def put_back(env: Env, saved: list[bytes]) -> bool:
    """Give `env` a memory. Returns whether that is all that its objects hold."""

    def restore(objects: ObjectState, index: int) -> bool:
        objects.hold(np.frombuffer(saved[index], np.uint8))
        objects.restore()
        return objects.whole

    return all(_on_objects(env, restore))


def _on_objects(env: Env, fn: Callable[[ObjectState, int], Result]) -> list[Result]:
    """What `fn` gives for each slot's objects, in their process. An env on JAX has none."""

    def visit(runner: LocalRunner, _: np.ndarray) -> list[Result]:
        return [fn(x, i) for i, x in enumerate(runner.slots.objects, runner.slots.first_slot)]

    return env._root._apply(visit) if isinstance(env._root, HostEnv) else []


@contextlib.contextmanager
def _stand_in(root: RootEnv) -> Iterator[Env]:
    """A second env in the state of `root`. A simulator that was given built is lent instead."""
    require_no_open_file(root, "Make another env for this, with a file of its own or none.")
    with _refusing(root):
        twin = _twin_of(root)
    if twin and table.ENGINES[root.engine].on_device:
        yield _compiled_twins.setdefault(root, twin)
    elif twin:
        with twin:
            yield twin
    elif root._spec.saves_episodes and not root._spec.clone:
        state, moves = root.state_dict(), root._moves
        try:
            yield root
        finally:
            root.load_state_dict(state)
            root._moves = moves  # so that no transform sees a step that it missed
    else:
        states = _on_objects(root, lambda objects, _: objects)
        # Stable-Baselines3's wrappers each keep the members of their class in a dict.
        held = (x for state in states for x in state._known.values())
        members = [x for x in held if isinstance(x, dict) and "__init__" in x]
        yield _deep_copy(root, {id(x): x for x in [root._spec, *states, *members]})


def _twin_of(root: RootEnv) -> Env | None:
    kept = _compiled_twins.pop(root, None)
    if kept and description.as_set(kept) == description.as_set(root):
        return kept
    memory = memory_of(root)
    if not root._spec.clone or shares_simulators(twin := root._spec.clone(root.num_envs), root):
        return None
    for name, value in root._changed_attributes().items():
        twin._root._restore_attr(name, value)
    if memory:
        twin.reset(0)  # an env may start its simulator only then
        put_back(twin, memory)
    return twin


def _copy_functions(functions: list[FunctionType], memo: Memo) -> None:
    """Give each its own copy of the variables that it names, where a running mean may be kept."""
    unfilled: list[FunctionType] = []

    def copied(value: object, user: FunctionType) -> object:
        if isinstance(value, FunctionType) and value.__globals__ is user.__globals__:
            if id(value) not in memo:
                cells = tuple(memo.setdefault(id(x), CellType()) for x in value.__closure__ or ())
                memo[id(value)] = FunctionType(
                    value.__code__, dict(value.__globals__), closure=cells
                )
                unfilled.append(value)
        elif not isinstance(value, Agent):
            with contextlib.suppress(TypeError):  # a module or an open file is shared
                return copy.deepcopy(value, memo)
        return memo.get(id(value), value)

    for function in functions:
        copied(function, function)
    for function in unfilled:
        twin: Any = memo[id(function)]
        names = function.__globals__
        for cell in function.__closure__ or ():
            memo[id(cell)].cell_contents = copied(cell.cell_contents, function)
        for name in names.keys() & function.__code__.co_names:
            twin.__globals__[name] = copied(names[name], function)
        twin.__defaults__ = copied(function.__defaults__, function)
        twin.__kwdefaults__ = copied(function.__kwdefaults__, function)


def _deep_copy(env: Env, memo: Memo) -> Env:
    with _refusing(env):
        copied = copy.deepcopy(env, memo)
        for original in memo.get(id(memo), ()):  # all that was copied
            # Some leave parts out, or are made again from their arguments, as MuJoCo's envs are.
            if isinstance(getattr(type(original), "__getstate__", None), FunctionType):
                whole = copy.deepcopy(dict(getattr(original, "__dict__", {})), memo)
                getattr(memo[id(original)], "__dict__", {}).update(whole)
    return copied


@contextlib.contextmanager
def _refusing(env: Env) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(
            f"Playing in {env.name} would disturb the agent that trains in it, and it cannot be "
            f"copied ({brief(error)}). Make a second env for this."
        ) from error
