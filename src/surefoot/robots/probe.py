"""Tries a robot's task on made-up states, so that its mirror and its export are true of it.

A subclass may observe more than we do, or drive its servos in another way.
"""

import collections
import copy
import functools
import itertools
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from surefoot import Array, Memory, Mirror, Sim
from surefoot.robots.observations import MIRRORS, PARTS, columns
from surefoot.robots.reading import Reading
from surefoot.robots.symmetry import FLIP, Permutation, Symmetry

_SAMPLES = 16
_TOLERANCE = 0.1
_STEP = 10_007
"""Well into an episode, and a prime, so that nothing periodic is due."""
_REMEMBERED = {"action": "joints", "command": "command", "gait_command": "command"}
"""The entries of a task's memory whose mirror is known. The rest are drawn anew for an image."""

Layout = list[tuple[str | None, int]]
"""The name and the size of each part of an observation. None stands for what a subclass added."""


class _Random:
    def __init__(self, size: int, seed: int) -> None:
        self.size, self.source = size, np.random.default_rng(seed)

    def uniform(self, low: Array = 0.0, high: Array = 1.0, shape: tuple[int, ...] = ()) -> Array:
        return self.source.uniform(low, high, (self.size, *shape))

    def normal(self, shape: tuple[int, ...] = ()) -> Array:
        return self.source.standard_normal((self.size, *shape))


class Probe:
    """Robots near their pose, with no noise. Given `sides`, they are the images of those without.

    Attributes:
        obs: What the task observes of them, by key.
        parts: The values of each named part.
    """

    def __init__(self, task: Any, sides: Symmetry | None = None) -> None:
        self.task = task = copy.copy(task)
        task.noise, task.command = 0.0, None
        self._random, shared = _Random(_SAMPLES, 1 + bool(sides)), _Random(_SAMPLES, 0)
        swaps = MIRRORS | sides._asdict() if sides else collections.defaultdict(lambda: np.copy)
        model, count = task.model, len(task.servos.joints)
        angles, speeds = (swaps["joints"](shared.normal((count,)) * task.units) for _ in "ab")
        rates = np.stack([0.2 * angles, speeds]) @ task.drive.motion
        if trunk := getattr(task, "trunk", None):
            free = shared.normal((2, 6)).swapaxes(0, 1) * [[[0.02] * 3 + [0.1] * 3], [[0.5] * 6]]
            free *= np.append(FLIP, -FLIP) if sides else 1
            free[..., 3:] = free[..., 3:] @ trunk.frame
            rates[..., model.body_dofadr[trunk.body] + np.arange(6)] = free
        earlier, self.sim = (self._at(rates[0] + x * rates[1], rates[1]) for x in (-0.02, 0))

        earlier.previous = collections.defaultdict(float)
        memory = task.reset(earlier).memory
        memory = {name: self._drawn_like(x) for name, x in memory.items()}
        for name in sorted(_REMEMBERED.keys() & memory.keys()):
            memory[name] = swaps[_REMEMBERED[name]](shared.uniform(-1, 1, memory[name].shape[1:]))
        if "phase" in memory and hasattr(task, "gait"):
            rows = len(task.gait.clock)
            memory["phase"] = (np.arange(_SAMPLES) + bool(sides) * rows // 2) % rows
        memory |= {name: 0 * memory[name] for name in ("offsets", "delay")}
        memory["step"] = np.full(_SAMPLES, _STEP)
        self.memory = task.remember(self.sim, task.remember(earlier, memory))
        obs = task.observe(self.sim, self.memory)
        self.obs = obs if isinstance(obs, Mapping) else {"": obs}
        robot = Reading(task, self.sim, self.memory)
        self.parts = {name: columns(name, robot) for name in task.sensed}
        self.parts |= self.memory.get("own", {})
        self.parts |= {x: columns(x, robot) for x in task.privileged if x not in self.parts}

    def layout(self, key: str) -> Layout:
        values, found, at = self.obs[key], Layout(), 0
        left = dict(self.parts)
        while at < values.shape[1]:
            fits = (
                x for x, y in left.items() if np.array_equal(values[:, at:][:, : y.shape[1]], y)
            )
            name = next(fits, None)
            found.append((name, left.pop(name).shape[1] if name else 1))
            at += found[-1][1]
        runs = itertools.groupby(found, key=lambda part: part[0])
        return [(name, sum(size for _, size in run)) for name, run in runs]

    def targets(self, action: Array, **changes: Array) -> np.ndarray:
        """The servos' targets for an action, with some entries of the memory changed."""
        shaped = {x: np.broadcast_to(y, self.memory[x].shape) for x, y in changes.items()}
        action = np.broadcast_to(action, self.memory["action"].shape)
        control = self.task.control(self.sim, self.memory | shaped, action)
        return control.ctrl[:, self.task.drive.controls]

    def _drawn_like(self, entry: Memory | np.ndarray) -> Any:
        if isinstance(entry, Mapping):
            return {name: self._drawn_like(x) for name, x in entry.items()}
        entry = np.asarray(entry)
        drawn = self._random.uniform(0, 1, entry.shape[1:])
        return drawn if entry.dtype.kind == "f" else (drawn > 0.5).astype(entry.dtype)

    def _at(self, shifts: np.ndarray, qvel: np.ndarray) -> Sim:
        model, data = self.task.model, mujoco.MjData(self.task.model)

        @functools.cache
        def read(name: str) -> np.ndarray:
            rows = []
            for shift, speeds in zip(shifts, qvel, strict=True):
                data.qpos, data.qvel, data.ctrl = model.key_qpos[0], speeds, model.key_ctrl[0]
                mujoco.mj_integratePos(model, data.qpos, shift, 1)
                if name.endswith(("xpos", "xmat", "xquat", "qpos", "qvel")):
                    mujoco.mj_kinematics(model, data)
                else:
                    mujoco.mj_forward(model, data)
                    mujoco.mj_rnePostConstraint(model, data)
                rows.append(np.copy(getattr(data, name)))
            return np.array(rows)

        return Sim(np, _SAMPLES, self._random, model, self.task.control_period, {}, read)


def find_mirror(task: Any, sides: Symmetry, known: Mapping[str, Permutation]) -> Mirror | str:
    """The task's mirror, or why it has none. `known` has that of some keys of its observation."""
    probe, swaps, found = Probe(task), MIRRORS | sides._asdict(), {}
    image = functools.cache(lambda: Probe(task, sides))
    for key, values in probe.obs.items():
        if np.ndim(values) != 2:
            return f"the observation {key!r} is no vector"
        if key in known and len(known[key].source) == values.shape[1]:
            found[key] = known[key]
            continue
        layout = probe.layout(key)
        kinds = [None if x in task.observations or not x else PARTS[x].kind for x, _ in layout]
        sizes = [size for _, size in layout]
        pieces = [
            swaps[kind] if kind else Permutation.in_place(*np.zeros(size))
            for kind, size in zip(kinds, sizes, strict=True)
        ]
        found[key] = swap = Permutation.joined(pieces)
        if (unknown := np.flatnonzero(swap.sign == 0)).size:
            source, sign = _matched(values[:, unknown], image().obs[key][:, unknown])
            swap.source[unknown], swap.sign[unknown] = unknown[source], sign
        order = 1 + np.arange(len(swap.sign))
        if (unpaired := np.flatnonzero(swap(swap(order)) != order)).size:
            name = np.repeat([name or key for name, _ in layout], sizes)[unpaired[0]]
            return f"nothing that it observes is the mirror image of entry {unpaired[0]} ({name})"
    return Mirror(found.get("", found), sides.joints)


def _matched(values: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column of `images`, which of `values` it is, and with what sign: 0 for none.

    Nothing can be told of a column that never changed.
    """
    count, signed = values.shape[1], np.hstack([values, -values])
    misses = np.sqrt(np.square(images[:, :, None] - signed[:, None]).mean(0))
    best = (misses + 1e-9 * np.tile(1 - np.eye(count), 2)).argmin(1)
    fits = misses[np.arange(count), best] + 1e-9 < _TOLERANCE * images.std(0)
    return best % count, np.where(best < count, 1, -1) * fits
