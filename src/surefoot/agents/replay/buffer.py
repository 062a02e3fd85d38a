"""`ReplayBuffer`: past transitions, for off-policy learning."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.agents.demonstrations import Demonstrations
from surefoot.agents.replay.shown import as_columns
from surefoot.bridge import host
from surefoot.core import machine, spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.records import Rollout
from surefoot.core.settings import coerce, whole_number
from surefoot.core.tree import Tree
from surefoot.engines.episodes import select
from surefoot.envs.env import Env


@dataclass(eq=False)
class Transitions:
    """A sample, each tensor `[B, ...]`. Its target is `reward + discount * value(next_obs)`."""

    obs: Tree
    action: Tree
    reward: Tensor
    """The discounted sum over up to `n_steps` steps, within one episode."""
    next_obs: Tree
    discount: Tensor
    """Gamma to the power of the steps summed, or 0 where they ended in a termination."""
    valid: Tensor
    """False for a diverged step, which must be left out of a loss. Its other fields are 0."""
    extras: dict[str, Tensor]


class ReplayBuffer(nn.Module):
    """The last `capacity` transitions of all slots, raw, on one device.

    Each row holds its own next observation, so wrapping round can never pair two episodes. All
    its state is in buffers, so `sample` can stand inside a compiled update. They are allocated at
    the first `add`, so an agent that only predicts never pays for them.

    Args:
        capacity: The transitions to keep, over all slots.
        observation_space: Observations are stored in its types, so images stay uint8.
        action_space: The space of the actions to store.
        gamma: The discount.
        n_steps: The rewards that a sample sums, at most.
        extras: The spaces of more per-step data to keep, by its name in `Rollout.extras`.
        encode: Turns the env's actions into those to store, as a policy's `to_env.inverse` does.
        device: Where to keep it all.
    """

    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    successor: Tensor
    """With `n_steps` above 1: the row that goes on from each, or -1."""
    filled: Tensor

    def __init__(
        self,
        capacity: int,
        observation_space: Space,
        action_space: Space,
        *,
        gamma: float = 0.99,
        n_steps: int = 1,
        extras: dict[str, Space] | None = None,
        encode: Callable[[Tree], Tree] | None = None,
        device: host.Device = "cpu",
    ) -> None:
        super().__init__()
        self.capacity = whole_number("capacity", capacity, 1)
        self.gamma = coerce("gamma", gamma, float)
        self.n_steps = whole_number("n_steps", n_steps, 1)
        self._encode = encode
        device = torch.device(device) if str(device) == "meta" else host.resolve_device(device)
        observations = spaces.as_tree(observation_space)
        layout = {"obs": observations, "next_obs": observations, "extras": extras or {}}
        layout["action"] = spaces.as_tree(action_space)
        self._names = tree.unflatten(layout, map(_buffer_name, tree.paths(layout)))
        self.register_buffer("filled", torch.zeros((), dtype=torch.int64, device=device), False)
        self.nbytes = 0
        self._columns: list[str] = []
        self._unallocated: dict[str, int] = {}
        """The rows that each buffer will get."""
        for path, leaf in tree.paths(layout).items():
            dtype = getattr(torch, spaces.tensor_dtype(leaf.dtype).name)
            self._add_column(_buffer_name(path), dtype, leaf.shape or ())
        self._add_column("reward", torch.float32)
        self._add_column("terminated", torch.bool)
        self._add_column("valid", torch.bool)
        if self.n_steps > 1:
            self._add_column("successor", torch.int32)
        self._require_memory()
        self._size, self._cursor, self._empty = 0, 0, True
        self._last: dict[str, Tree] | None = None
        """The `open_ends` of the newest step, where samples need to know what follows a row."""
        self._shown: dict[str, Tree] | None = None
        self._share = 0.0
        """The columns of any demonstrations, and the share of a sample that comes from them."""

    def __len__(self) -> int:
        return self._size

    @torch.no_grad()
    def add(self, rollout: Rollout, action: Tree = None) -> None:
        """Store a rollout. `action` is its actions as they are to be stored, if at hand."""
        steps, slots = rollout.reward.shape
        if slots > self.capacity:
            raise ConfigError(
                f"A capacity of {self.capacity} cannot hold one step of {slots} envs. Raise it."
            )
        if steps * slots > self.capacity or (self.n_steps > 1 and steps > 1):
            for step, taken in single_steps(rollout, action):
                self.add(step, taken)
            return
        if missing := self._names["extras"].keys() - rollout.extras.keys():
            raise ConfigError(
                f"The replay buffer keeps {min(missing)!r} with each step. Put it in the rollout's "
                "extras."
            )
        self._allocate()
        device = self.filled.device
        if action is None and self._encode:
            action = self._encode(host.move(rollout.action, device))
        action = rollout.action if action is None else action
        if not rollout.reward.device == tree.leaves(action)[0].device == device:
            rollout, action = host.move((rollout, action), device)
        values = {**vars(rollout), "next_obs": rollout.final_obs, "action": action}
        tree.map(self._write, self._names, values)
        self._write("reward", rollout.reward)
        self._write("terminated", rollout.terminated)
        self._write("valid", rollout.valid)
        if self.n_steps > 1:
            self._link(tree.map(lambda x: x[0], rollout))
        self._cursor = (self._cursor + steps * slots) % self.capacity
        self._set_size(min(self.capacity, self._size + steps * slots))

    def sample(self, batch_size: int) -> Transitions:
        """Transitions drawn uniformly, with replacement. Observations come raw: normalise them."""
        return self._with_shown(self.gather(self._draw_rows(batch_size)))

    def keep(self, demonstrations: Demonstrations, share: float) -> None:
        """Keep these for good, and draw that share of each sample from them. Their extras are 1."""
        device, encode = self.filled.device, self._encode or (lambda action: action)
        columns = as_columns(demonstrations, lambda action: encode(host.move(action, device)))
        self._shown, self._share = host.move(columns, device), share

    def relabelled(self, env: Env, batch_size: int) -> Transitions | None:
        """None, unless this is a `HindsightBuffer`. So one algorithm can work with either."""
        return None

    def to_normalize(self, rollout: Rollout) -> list[Tree]:
        """The observations that samples of this rollout will show, for a normaliser to take in."""
        return [rollout.obs]

    def gather(self, rows: Tensor) -> Transitions:
        """The transitions that start at `rows`."""
        valid, successor = self.valid[rows], self.successor if self.n_steps > 1 else rows
        reward, discount, last = self._summed(rows, self.reward, successor)

        def read(name: str, at: Tensor) -> Tensor:
            value = self.get_buffer(name)[at]  # what a diverged slot saw may be huge, so blank it
            return value.masked_fill(~valid.reshape(-1, *[1] * (value.ndim - 1)), 0)

        return Transitions(
            obs=tree.map(lambda name: read(name, rows), self._names["obs"]),
            action=tree.map(lambda name: read(name, rows), self._names["action"]),
            reward=reward,
            next_obs=tree.map(lambda name: read(name, last), self._names["next_obs"]),
            discount=torch.where(self.terminated[last] | ~valid, 0, discount),
            valid=valid,
            extras=tree.map(lambda name: read(name, rows), self._names["extras"]),
        )

    def get_extra_state(self) -> dict[str, Any]:
        """Only the rows that are filled."""
        columns = {name: self.get_buffer(name)[: self._size] for name in self._columns}
        shown = {"shown": self._shown, "share": self._share} if self._shown else {}
        return {"columns": columns, "cursor": self._cursor, "last": self._last} | shown

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._cursor, self._last = state["cursor"], host.move(state["last"], self.filled.device)
        self._shown = host.move(state.get("shown"), self.filled.device)
        self._share = state.get("share", 0.0)
        self._set_size(len(state["columns"]["reward"]))
        if self._size:
            self._allocate()
        for name in self._columns:
            self.get_buffer(name)[: self._size].copy_(state["columns"][name])

    def _summed(self, rows: Tensor, rewards: Tensor, successor: Tensor) -> tuple[Tensor, ...]:
        """The rewards of up to `n_steps` from these rows, the discount after them, and the last."""
        reward, last = rewards[rows], rows
        discount = torch.full_like(reward, self.gamma)
        for _ in range(self.n_steps - 1):
            following = successor[last].long()
            going = following >= 0
            last = torch.where(going, following, last)
            reward = reward + torch.where(going, discount * rewards[last], 0)
            discount = torch.where(going, discount * self.gamma, discount)
        return reward, discount, last

    def _with_shown(self, batch: Transitions) -> Transitions:
        """With some of its rows given over to demonstrations, spread evenly through it."""
        if (shown := self._shown) is None:
            return batch
        size, starts = len(batch.reward), shown["starts"]
        rows = starts[torch.randint(len(starts), (size,), device=starts.device)]
        reward, discount, last = self._summed(rows, shown["reward"], shown["successor"])
        obs, action = tree.map(lambda x: x[rows], (shown["obs"], shown["action"]))
        next_obs = tree.map(lambda x: x[last], shown["next_obs"])
        discount = torch.where(shown["terminated"][last], 0, discount)
        ones = tree.map(torch.ones_like, (batch.valid, batch.extras))
        own = batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount
        is_own = torch.arange(size, device=rows.device) * self._share % 1 >= self._share
        theirs = (obs, action, reward, next_obs, discount, *ones)
        return Transitions(*select(torch, is_own, (*own, batch.valid, batch.extras), theirs))

    def _add_column(self, name: str, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> None:
        self._columns.append(name)
        self._reserve(name, self.capacity, dtype, shape)

    def _reserve(self, name: str, rows: int, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        """Register a buffer that has no rows until `_allocate` gives it so many."""
        self.register_buffer(name, self.filled.new_empty((0, *shape), dtype=dtype), False)
        self._unallocated[name] = rows
        self.nbytes += rows * math.prod(shape) * dtype.itemsize

    def _require_memory(self) -> None:
        what = f"A replay buffer of {self.capacity:,} transitions"
        room = host.capacity(self.filled.device)
        machine.require_memory(self.nbytes, what, "Lower buffer_size.", room, to_train=True)

    def _allocate(self) -> None:
        if not self._unallocated:
            return
        if self.capacity >= 2**31:
            raise ConfigError(
                "The replay buffer is too long to index. Keep buffer_size below 2**31."
            )
        with torch.inference_mode(False):  # a tensor made in that mode is read-only outside it
            for name, rows in self._unallocated.items():
                empty = self.get_buffer(name)
                setattr(self, name, empty.new_empty(rows, *empty.shape[1:]))
        self._unallocated = {}

    def _set_size(self, size: int) -> None:
        self._size, self._empty = size, not size
        self.filled.fill_(size)

    def _draw_rows(self, batch_size: int) -> Tensor:
        return self._random_below(self.filled, batch_size)

    def _random_below(self, bound: Tensor, count: int) -> Tensor:
        """The bound is a tensor, so that one compiled graph serves as the buffer fills."""
        if self._empty:  # not `_size`, which a compiled update would then depend on
            raise ConfigError("The replay buffer is empty. Add a rollout before sampling.")
        if bound.device.type in ("cpu", "cuda"):
            return torch.randint(2**62, (count,), device=bound.device) % bound
        # `mps` may draw through a float32, which holds 24 bits.
        high, low = torch.randint(2**24, (2, count), device=bound.device)
        return (high * 2**24 + low) % bound

    def _next_rows(self, slots: int) -> Tensor:
        return (self._cursor + torch.arange(slots, device=self.filled.device)) % self.capacity

    def _write(self, name: str, values: Tensor) -> None:
        column, start, values = getattr(self, name), self._cursor, values.flatten(0, 1)
        if values.shape[1:] != column.shape[1:]:
            raise ConfigError(
                f"The replay buffer stores {name} of shape {tuple(column.shape[1:])}, not "
                f"{tuple(values.shape[1:])}. Build it with the spaces of what is added."
            )
        if (over := start + values.shape[0] - self.capacity) > 0:
            column[:over], values = values[-over:], values[:-over]
        column[start : start + values.shape[0]] = values

    def _link(self, step: Rollout) -> None:
        """Join each slot's last row to its new one, if this step goes on from there."""
        rows, last = self._next_rows(len(step.reward)), self._last
        if last is not None and len(last["rows"]) == len(rows):
            self.successor[last["rows"]] = torch.where(continues(last, step), rows, -1).int()
        self.successor[rows] = torch.full_like(rows, -1, dtype=torch.int32)
        self._last = open_ends(step, rows)


def single_steps(rollout: Rollout, action: Tree) -> Iterator[tuple[Rollout, Tree]]:
    """Each step as a rollout of length 1, with its part of `action`."""
    for t in range(len(rollout.reward)):
        yield tree.map(lambda x, t=t: x[t : t + 1], (rollout, action))


def open_ends(step: Rollout, rows: Tensor) -> dict[str, Tree]:
    """Where each slot's newest row is, and what a step that continues it looks like."""
    count = torch.where(step.done, -1, step.info["step_count"])
    return {"rows": rows, "count": count, "obs": tree.map(torch.clone, step.final_obs)}


def continues(last: dict[str, Tree], step: Rollout) -> Tensor:
    """A mask of the slots in `last` whose episodes this step continues. It does not after an end, a
    diverged step, or a reset or step that the buffer did not see."""
    if (slots := len(last["rows"])) != len(step.reward):
        return torch.zeros_like(last["rows"], dtype=torch.bool)
    joined = (step.info["step_count"] == last["count"] + 1) & step.valid
    for same in tree.leaves(tree.map(torch.eq, last["obs"], step.obs)):
        joined &= same.reshape(slots, -1).all(1)
    return joined


def _buffer_name(path: str) -> str:
    """PyTorch allows no dot in a buffer's name."""
    return path.replace("%", "%25").replace(".", "%2E")
