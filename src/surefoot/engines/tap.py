"""What adapters do to one Gymnasium env of a batch, in whichever process it runs.

An `Env` has only numeric step infos, and treats all slots alike. Other libraries' vector envs give
every info, and reach each env by itself. These functions are for `GymSlots.visit`.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import cloudpickle
import gymnasium as gym
import numpy as np

from surefoot.engines import attributes, infos

if TYPE_CHECKING:
    from surefoot.engines.serial import RecordedEnv

Info = dict[str, object]

UNREAD = "_unread"
"""A flag among a step's info: `take_unread` has something. So other steps need no visit."""


def listen(slot: RecordedEnv) -> None:
    """From now on, keep the entries of step infos that arrays cannot hold."""
    slot.unread = {}


def note_unread(
    slots: Sequence[RecordedEnv], given: Sequence[Info], gathered: dict[str, np.ndarray]
) -> None:
    known = {*gathered, *infos.RESERVED}
    for slot, info in zip(slots, given, strict=True):
        if slot.unread is not None and not info.keys() <= known:
            slot.unread |= {key: _copied(info[key]) for key in info if key not in known}
    if any(slot.unread for slot in slots):
        gathered[UNREAD] = np.ones(len(slots), bool)


def take_unread(reader: int, slot: RecordedEnv) -> Info:
    """`reader` is the id of the process that asks."""
    unread, slot.unread = slot.unread or {}, {}
    return _for(reader, unread)


def reset_info(reader: int, slot: RecordedEnv) -> Info:
    given = slot.reset_info if isinstance(slot.reset_info, Mapping) else {}
    return _for(reader, {key: _copied(x) for key, x in given.items() if key not in infos.RESERVED})


def set_options(options: Sequence[Info | None], slot: RecordedEnv) -> None:
    """For the next reset alone. `options` has an entry for every slot of the batch."""
    slot.options = copy.deepcopy(options[slot.number])


def is_wrapped(kinds: Sequence[str], slot: RecordedEnv) -> bool:
    """By name, so that a worker need not import the wrappers' libraries."""
    env = slot.env
    while isinstance(env, gym.Wrapper):
        if any(f"{kind.__module__}.{kind.__qualname__}" in kinds for kind in type(env).__mro__):
            return True
        env = env.env
    return False


def is_method(name: str, slot: RecordedEnv) -> bool:
    return slot.env.has_wrapper_attr(name) and callable(slot.env.get_wrapper_attr(name))


def call(
    name: str, args: Sequence[object], kwargs: Mapping[str, object], slot: RecordedEnv
) -> object:
    method = attributes.through_wrappers(slot.env, name)
    with slot.watch():
        return _copied(method(*args, **kwargs) if callable(method) else method)


def set_attr(name: str, value: object, slot: RecordedEnv) -> None:
    attributes.through_wrappers(slot.env, name)
    with slot.watch():
        slot.env.set_wrapper_attr(name, copy.copy(value))


def _copied(value: object) -> object:
    """Safe from an env that reuses its buffers. Other objects are handed on as they are."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, (np.ndarray, list, set)) else value


def _for(reader: int, info: Info) -> Info:
    """Without what cannot leave this process, if the reader is another."""
    return info if reader == os.getpid() else {k: x for k, x in info.items() if _picklable(x)}


def _picklable(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
