"""`FrameBuffer`: replay that keeps each picture once."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from surefoot.agents.replay.buffer import ReplayBuffer, Transitions, single_steps
from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree
from surefoot.nn.encoder import is_image

_SPARE_SHARE, _SPARE_FRAMES = 1 / 16, 256
"""Room for episodes' first frames, beyond one frame a step."""


class FrameBuffer(ReplayBuffer):
    """A `ReplayBuffer` in which a picture is stored once, however many transitions show it.

    Pictures go round a ring of their own, and rows hold their numbers. An episode's first picture
    takes a place too, so where episodes are shorter than 16 steps, fewer than `capacity`
    transitions are kept.

    It takes `ReplayBuffer`'s arguments, and `stacked`: whether an image's first axis is a stack of
    frames, oldest first. `"auto"` takes it to be one if the image has four axes, or three of which
    the first is the shortest and is no colour's 3.
    """

    newest: Tensor
    live: Tensor
    """How many of the newest rows still have all their frames."""

    def __init__(
        self,
        capacity: int,
        observation_space: Space,
        action_space: Space,
        *,
        stacked: bool | Literal["auto"] = "auto",
        **options: Any,
    ) -> None:
        leaves, layout = spaces.by_path(observation_space), spaces.as_tree(observation_space)
        shapes = {path: leaf.shape or () for path, leaf in leaves.items() if is_image(leaf)}
        depths = {path: x[0] if _is_stack(x, stacked) else 1 for path, x in shapes.items()}
        numbers = leaves | {path: Box(0, 2**62, (x,), np.int64) for path, x in depths.items()}
        space = spaces.from_tree(tree.unflatten(layout, numbers.values()))
        super().__init__(capacity, space, action_space, **options)
        self._shapes, self._depths = shapes, depths
        self._rings = {path: f"frames{index}" for index, path in enumerate(sorted(shapes))}
        self._ring_size = round(self.capacity * (1 + _SPARE_SHARE)) + _SPARE_FRAMES
        self._written = dict.fromkeys(shapes, 0)
        """For each image, how many frames have been stored, which is the next one's number."""
        self._latest: dict[str, Tensor] = {}
        """For each image, the numbers of the frames that each slot showed last."""
        for path, name in self._rings.items():
            frame_size = math.prod(shapes[path]) // depths[path]
            self._reserve(name, self._ring_size, torch.uint8, (frame_size,))
        self._require_memory()
        for name in ("newest", "live"):
            self.register_buffer(name, torch.zeros_like(self.filled), False)
        self._live = 0

    def __len__(self) -> int:
        return self._live

    @torch.no_grad()
    def add(self, rollout: Rollout, action: Tree = None) -> None:
        slots = rollout.reward.shape[1]
        if not self._rings:
            super().add(rollout, action)
            self._update_live(self._size, slots)
            return
        self._allocate()
        for step, taken in single_steps(rollout, action):
            obs, final_obs = tree.paths(step.obs), tree.paths(step.final_obs)
            for path in self._rings:
                obs[path] = self._store(path, obs[path][0], 0)[None]
                final_obs[path] = self._store(path, final_obs[path][0], 1)[None]
            numbered = [tree.unflatten(step.obs, x.values()) for x in (obs, final_obs)]
            super().add(dataclasses.replace(step, obs=numbered[0], final_obs=numbered[1]), taken)
            self._update_live(slots, slots)
            self._check_stacks(slots)

    def gather(self, rows: Tensor) -> Transitions:
        batch = super().gather(rows)

        def pictures(numbered: Tree) -> Tree:
            leaves = tree.paths(numbered)
            for path, name in self._rings.items():
                frames = self.get_buffer(name)[leaves[path] % self._ring_size]
                leaves[path] = (frames * batch.valid[:, None, None]).view(-1, *self._shapes[path])
            return tree.unflatten(numbered, leaves.values())

        return dataclasses.replace(
            batch, obs=pictures(batch.obs), next_obs=pictures(batch.next_obs)
        )

    def get_extra_state(self) -> dict[str, Any]:
        frames = {
            name: self.get_buffer(name)[: self._written[p]] for p, name in self._rings.items()
        }
        counts = {"written": dict(self._written), "latest": dict(self._latest), "live": self._live}
        return super().get_extra_state() | {"frames": frames, **counts}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        for name, frames in state["frames"].items():
            self.get_buffer(name)[: len(frames)].copy_(frames)
        self._written, self._live = dict(state["written"]), state["live"]
        self._latest = host.move(state["latest"], self.filled.device)
        self._update_live(0, 1)

    def _draw_rows(self, batch_size: int) -> Tensor:
        return (self.newest - self._random_below(self.live, batch_size)) % self.capacity

    def _store(self, path: str, images: Tensor, shift: int) -> Tensor:
        """Store the new frames of these images, and return the numbers `[slots, depth]` of all.

        A frame is not new if its slot's last image had it, `shift` places later in the stack.
        """
        ring, depth = self.get_buffer(self._rings[path]), self._depths[path]
        frames = images.to(ring.device).reshape(len(images), depth, -1)
        numbers = torch.zeros(frames.shape[:2], dtype=torch.int64, device=ring.device)
        known = torch.zeros_like(numbers, dtype=torch.bool)
        if (latest := self._latest.get(path)) is not None and len(latest) == len(frames):
            kept = slice(depth - shift)
            numbers[:, kept] = latest[:, shift:]
            known[:, kept] = (ring[numbers[:, kept] % self._ring_size] == frames[:, kept]).all(2)
        repeated = torch.zeros_like(known)  # as at the start of an episode
        if not shift and not known.all():
            repeated[:, 1:] = (frames[:, 1:] == frames[:, :-1]).all(2) & ~known[:, :-1]
        new = ~known & ~repeated
        fresh = self._written[path] + new.flatten().cumsum(0).view_as(new) - 1
        ring[fresh[new] % self._ring_size] = frames[new]
        self._written[path] += int(new.sum())
        self._latest[path] = torch.where(known, numbers, fresh)
        return self._latest[path]

    def _check_stacks(self, slots: int) -> None:
        """A step brings one new frame, and an episode's start one more."""
        most = 2 * (self._size + slots) + _SPARE_FRAMES
        if self._size < self.capacity and max(self._written.values()) > most:
            raise ConfigError(
                "The replay buffer takes its images for stacks of frames, but each step brings "
                "several new ones, so it would hold far fewer steps than buffer_size. Set "
                "stacked_frames=False."
            )

    def _update_live(self, added: int, slots: int) -> None:
        """Count new rows, and give up the oldest steps whose frames have been written over."""
        self._live, names = min(self._live + added, self._size), tree.paths(self._names["obs"])
        for path in self._rings:
            column, gone = self.get_buffer(names[path]), self._written[path] - self._ring_size
            while gone > 0 and self._live > slots:
                oldest = (self._next_rows(slots) - self._live) % self.capacity
                if column[oldest].min() >= gone:
                    break
                self._live -= slots
        self.live.fill_(self._live)
        self.newest.fill_(self._cursor - 1)


def _is_stack(shape: tuple[int, ...], stacked: bool | Literal["auto"]) -> bool:
    if stacked != "auto":
        return stacked and len(shape) > 2
    return len(shape) > 3 or (len(shape) == 3 and 3 != shape[0] < min(shape[1:]))
