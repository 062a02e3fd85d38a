"""An `Env` seen slot by slot, as other libraries' vector envs see theirs."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from surefoot.core import settings
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.engines.runner import Result
from surefoot.engines.serial import HAS_OTHER_INFO, GymSlot, Info
from surefoot.envs.env import Env
from surefoot.transforms import TimeLimit, Transform

Seeds = int | Sequence[int | None] | None
Columns = dict[str, tuple[np.ndarray, np.ndarray | None]]
"""A step's numeric info: each entry's values, and its mask unless every slot reports it."""

_NEEDS_GYMNASIUM = "only where each slot is a Gymnasium env, as with engine='serial' or 'parallel'"


class MissingAttributeError(ConfigError, AttributeError):
    """What `hasattr` and its kin expect."""


class SlotView:
    def __init__(self, env: Env) -> None:
        if not isinstance(env, Env):
            raise ConfigError(f"An adapter takes an env from surefoot.make(...), not {env!r}.")
        if env.group_size > 1:
            raise ConfigError(
                "Other libraries' vector envs cannot restart a group of agents as one."
            )
        self.env, self.everyone = env, np.ones(env.num_envs, bool)
        self._visit = env._root._visit
        self.separate = bool(self._visit(GymSlot.keep_other_info))
        """Each slot is a Gymnasium env of its own. Other simulators are one object."""

    # Episodes.

    def reset(
        self,
        seeds: Seeds,
        mask: np.ndarray | None = None,
        options: Sequence[Info | None] = (),
    ) -> Tree:
        """One seed is spread over the slots as the env does it. A list gives each its own."""
        env, chosen = self.env, self.everyone if mask is None else mask
        each = self._read_seeds(seeds) if isinstance(seeds, (Sequence, np.ndarray)) else None
        if any(options) and not self.separate:
            raise ConfigError(f"{env.name} takes no reset options. They work {_NEEDS_GYMNASIUM}.")
        if not chosen.all():
            env.observe()  # a first reset covers every slot, and must not use up what follows
        if any(options):
            self._visit(partial(GymSlot.set_options, options=options), chosen)
        if each is None:
            return env.reset(seeds, mask)  # type: ignore[arg-type]
        seeded = chosen & (each >= 0)
        if (chosen & ~seeded).any():
            env.reset(mask=chosen & ~seeded)
        if seeded.any():
            env._root._next_seeds = each.clip(min=0)
            env.reset(int(each[seeded][0]), seeded)
        return env.observe()

    def pause(self, mask: np.ndarray) -> bool:
        """Leave these slots out of the next step. Returns False if that cannot be done."""
        env = self.env
        while isinstance(env, Transform):
            if type(env).step not in (Transform.step, TimeLimit.step):  # it may count steps
                return False
            env = env.env
        return env._pause(mask)

    # Infos.

    def step_infos(self, info: Mapping[str, Tree]) -> tuple[Columns, list[Info]]:
        """A step's info, already on the host, as arrays. And for each slot the text, objects and
        nested entries that arrays cannot hold, or no list if there are none."""
        masks = {key for key in info if key[:1] == "_" and key[1:] in info}
        columns: Columns = {
            key: (values, info.get(f"_{key}")) for key, values in info.items() if key not in masks
        }
        if columns.pop(HAS_OTHER_INFO, None) is None:
            return columns, []
        return columns, self._visit(partial(GymSlot.take_other_info, reader=os.getpid()))

    def reset_infos(self, mask: np.ndarray) -> dict[int, Info]:
        """What the last reset of each of these slots reported."""
        slots = np.flatnonzero(mask).tolist()
        if not (slots and self.separate):
            return {slot: {} for slot in slots}
        found = self._visit(partial(GymSlot.reset_info, reader=os.getpid()), mask)
        return dict(zip(slots, found, strict=True))

    # Attributes.

    def call(self, name: str, slots: Iterable[int] | None, *args: Any, **kwargs: Any) -> list[Any]:
        """As `Env.call`, for some slots, or with None for all."""
        chosen = self._read_slots(slots)
        if self._are_all(chosen):
            results = self._call_all(name, args, kwargs)
            return [results[slot] for slot in chosen]
        return self._each(lambda slot: slot.call(name, args, kwargs), chosen)

    def get(self, name: str, slots: Iterable[int] | None = None) -> list[Any]:
        """An attribute of some slots. A method is not called, but returned."""
        chosen = self._read_slots(slots)
        if self.is_method(name):
            return [partial(self._call_one, name, slot) for slot in chosen]
        values = self._call_all(name, (), {})
        return [values[slot] for slot in chosen]

    def set(self, name: str, value: object, slots: Iterable[int] | None = None) -> None:
        chosen = self._read_slots(slots)
        if self._are_all(chosen):
            self.env.set_attr(name, value)
        else:
            self._each(lambda slot: slot.set_attr(name, value), chosen)

    def is_method(self, name: str) -> bool:
        if self.separate:
            return any(self._visit(lambda slot: slot.is_method(name)))
        try:
            return callable(self.env.call("__getattribute__", name)[0])
        except (AttributeError, ConfigError):
            return False

    def are_wrapped(self, *kinds: type) -> list[bool]:
        if not self.separate:
            return [False] * self.env.num_envs
        names = [f"{kind.__module__}.{kind.__qualname__}" for kind in kinds]
        return self._visit(lambda slot: slot.is_wrapped(names))

    def metadata(self) -> dict[str, Any]:
        """The simulator's own, with what rendering through the env gives."""
        own = self.env._root.call("metadata")[0] if self.separate else {}
        fps = round(1 / (self.env.dt or 1 / 30))
        return {**own, "render_modes": ["rgb_array"], "render_fps": fps}

    def _call_all(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            return self.env.call(name, *args, **kwargs)
        except ConfigError as error:
            if f"no attribute {name!r}" in str(error):
                raise MissingAttributeError(str(error)) from None
            raise

    def _call_one(self, name: str, slot: int, /, *args: Any, **kwargs: Any) -> Any:
        """A simulator that is one object has one method for all its slots."""
        if self.separate:
            return self.call(name, [slot], *args, **kwargs)[0]
        return self._call_all(name, args, kwargs)[slot]

    def _each(self, fn: Callable[[GymSlot], Result], slots: list[int]) -> list[Result]:
        if not self.separate:
            raise ConfigError(
                f"{self.env.name} changes all its slots together, so name none. Single slots can "
                f"be reached {_NEEDS_GYMNASIUM}."
            )
        everyone = np.arange(self.env.num_envs)
        return [self._visit(fn, everyone == slot, changes=True)[0] for slot in slots]

    def _are_all(self, slots: list[int]) -> bool:
        return sorted(slots) == list(range(self.env.num_envs))

    def _read_slots(self, slots: Iterable[int] | None) -> list[int]:
        everyone = range(self.env.num_envs)
        return list(everyone) if slots is None else [everyone[slot] for slot in slots]

    def _read_seeds(self, seeds: Sequence[int | None] | np.ndarray) -> np.ndarray:
        """With -1 for None."""
        if len(seeds) != self.env.num_envs:
            raise ConfigError(f"{len(seeds)} seeds cannot seed {self.env.num_envs} slots.")
        most = 2**63 - 1 if self.separate else 2**31 - 1
        read = partial(settings.read_setting, "seed", kind=int, at_least=0, at_most=most)
        return np.array([-1 if seed is None else read(seed) for seed in seeds])
