"""Copies of a live env, in which a policy can play without a trace in the original."""

import contextlib
import copy
import copyreg
import warnings
import weakref
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

from gymnasium.utils import EzPickle

from surefoot.agents.agent import Agent
from surefoot.core import tree
from surefoot.core.errors import ConfigError, SurefootWarning, brief
from surefoot.engines.attributes import is_plain
from surefoot.engines.mujoco import Untimed
from surefoot.engines.serial import GymSlot
from surefoot.envs import table
from surefoot.envs.env import Env, RootEnv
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
    with _stand_in(env._root) as root:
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
def restored(env: Env) -> Iterator[None]:
    """Put `env` back afterwards, as far as its saved state can."""
    with _quietly():
        state = env.state_dict()
    try:
        yield
    finally:
        with _quietly():
            env.load_state_dict(state)


def shares_simulators(one: Env, other: Env) -> bool:
    """Whether stepping one would move the other. A factory may hand out the same env twice."""
    ours, theirs = (set(env._root._visit(GymSlot.identity)) for env in (one, other))
    return one._root is other._root or bool(ours & theirs)


@contextlib.contextmanager
def _stand_in(root: RootEnv) -> Iterator[Env]:
    """A second env in the state of `root`. A simulator that was given built can be lent instead."""
    with _refusing(root):
        clone = root._spec.clone
        twin = _compiled_twins.pop(root, None) or (clone(root.num_envs) if clone else None)
    if twin and not shares_simulators(twin, root):
        with contextlib.ExitStack() as stack:
            stack.enter_context(twin)
            _take_on(twin, root)
            yield twin
            unchanged = twin._root._attributes.keys() == root._attributes.keys()
            if table.ENGINES[root.engine].on_device and unchanged:
                _compiled_twins[root] = twin
                stack.pop_all()
    elif root._spec.saves_episodes and not twin:
        moves = root._moves
        with restored(root):
            yield root
        root._moves = moves  # so that no transform sees a step that it missed
    else:
        yield _deep_copy(root, {id(root._spec): root._spec})


def _take_on(twin: Env, root: RootEnv) -> None:
    with _quietly():
        twin.load_state_dict(root.state_dict())
    for name, value in root._attributes.items():
        if not is_plain(value):  # so no state holds it
            twin.set_attr(name, value)


def _quietly() -> warnings.catch_warnings:
    """What a state lacks matters to a resume, and not to episodes that start with a reset."""
    return warnings.catch_warnings(action="ignore", category=SurefootWarning)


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
        twin, names = memo[id(function)], function.__globals__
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
            if isinstance(original, EzPickle):  # whose copy is made from its arguments alone
                vars(memo[id(original)]).update(copy.deepcopy(vars(original), memo))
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
