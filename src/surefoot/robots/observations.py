"""What a robot observes: how its trunk moves, and each part of an observation with its mirror."""

import itertools
from types import ModuleType
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot import Array, Mirror, Sim
from surefoot.robots.stance import Stance
from surefoot.robots.symmetry import Permutation, Symmetry
from surefoot.robots.terrain import scan_mirror


class Part(NamedTuple):
    kind: str
    """How it looks in a mirror, which also gives its size."""
    noise: float
    """The largest error of a reading."""
    meaning: str


STATE = {
    "command": Part("command", 0, "forward and sideways speed in m/s, and rate of turn in rad/s"),
    "gait_command": Part("command", 0, "the command as the gait follows it, a little behind"),
    "clock": Part("clock", 0, "the gait clock's row, or zeros while the robot is to stand"),
    "spin": Part("rotation", 0.2, "the trunk's angular velocity in rad/s"),
    "down": Part("vector", 0.05, "the direction of gravity, as a unit vector"),
    "angles": Part("joints", 0.01, "joint angles less the default pose, in rad"),
    "speeds": Part("joints", 1.0, "joint speeds in rad/s"),
    "last_action": Part("joints", 0, "the policy's last output, or zeros at first"),
}
"""All that the real robot knows."""
PRIVILEGED = STATE | {
    "velocity": Part("vector", 0, "the trunk's velocity in m/s"),
    "height": Part("number", 0, "the trunk's height in m"),
    "foot_heights": Part("feet", 0, "the feet's heights in m"),
    "push": Part("vector", 0, "the force on the trunk in N"),
    "friction": Part("number", 0, "the friction of the feet"),
    "mass": Part("number", 0, "the trunk's mass in kg"),
}
"""What a critic may know. Here the parts of `STATE` have no noise."""

_MIRRORS = {
    "command": Permutation.in_place(1, -1, -1),
    "clock": Permutation.in_place(-1, -1),  # half a stride later, the legs have changed sides
    "rotation": Permutation.in_place(-1, 1, -1),
    "vector": Permutation.in_place(1, -1, 1),
    "number": Permutation.in_place(1),
}


def sizes(joints: int) -> dict[str, int]:
    """The size of each part of `STATE`."""
    kinds = {kind: len(swap.sign) for kind, swap in _MIRRORS.items()} | {"joints": joints}
    return {name: kinds[part.kind] for name, part in STATE.items()}


def per_entry(joints: int, **values: float) -> np.ndarray:
    """One value for each entry of `STATE`: its part's among `values`, or else 0."""
    return np.concatenate([np.full(size, values.get(x, 0.0)) for x, size in sizes(joints).items()])


def mirror(sides: Symmetry, scans: bool) -> Mirror:
    """The task's mirror, with that of the observation `heights` if it `scans` the ground."""
    swaps = _MIRRORS | sides._asdict()
    state, privileged = (
        Permutation.joined([swaps[part.kind] for part in parts.values()])
        for parts in (STATE, PRIVILEGED)
    )
    heights = {"heights": scan_mirror(sides.feet)} if scans else {}
    return Mirror({"state": state, "privileged": privileged, **heights}, sides.joints)


class Trunk:
    """How the trunk moves, in axes that point forward, left and up when the robot stands.

    It reads the free joint itself, since derived fields lag that by a substep of either physics.
    """

    def __init__(self, model: mujoco.MjModel, stance: Stance) -> None:
        joint = model.joint(stance.model.joint(stance.anatomy.root).name)
        self.body, self.ground = int(joint.bodyid[0]), stance.ground
        self.name = model.body(self.body).name
        self._qpos, self._qvel = int(joint.qposadr[0]), int(joint.dofadr[0])
        self.frame = stance.data.xmat[stance.anatomy.trunk].reshape(3, 3).copy()
        """Takes a vector from the trunk body's own axes to ours."""
        self._to_axes = (_rotation_terms() @ self.frame.T).reshape(16, 9)
        self._on_trunk = np.eye(model.nbody * 6)[self.body * 6 :][:3]

    def motion(self, sim: Sim) -> tuple[Array, Array, Array, Array]:
        """Its velocity, its angular velocity, the way down, and its axes as columns `[3, 3]`."""
        axes, rates = self._axes(sim), sim.qvel[:, self._qvel :]
        return (rates[:, None, :3] @ axes)[:, 0], rates[:, 3:6] @ self.frame.T, -axes[:, 2], axes

    def down(self, sim: Sim) -> Array:
        return -self._axes(sim)[:, 2]

    def position(self, sim: Sim) -> Array:
        return sim.qpos[:, self._qpos : self._qpos + 3]

    def height(self, sim: Sim) -> Array:
        """Above the file's floor."""
        return self.position(sim)[:, 2] - self.ground

    def wrench(self, sim: Sim, force: Array) -> Array:
        """A `Control.push` with a force on the trunk alone."""
        return (force @ self._on_trunk).reshape(sim.size, -1, 6)

    def placed(self, xp: ModuleType, qpos: Array, shift: Array, angle: Array) -> Array:
        """`qpos` with the robot moved, and turned about the vertical."""
        before, after = self._qpos + 3, self._qpos + 7
        quat, half = qpos[:, before:after], angle[:, None] / 2
        quat = xp.cos(half) * quat + xp.sin(half) * quat[:, ::-1] * np.array([-1, -1, 1, 1])
        place = qpos[:, self._qpos : before] + shift
        return xp.concatenate([qpos[:, : self._qpos], place, quat, qpos[:, after:]], 1)

    def _axes(self, sim: Sim) -> Array:
        quat = sim.qpos[:, self._qpos + 3 : self._qpos + 7]
        products = (quat[:, :, None] * quat[:, None]).reshape(-1, 16)
        return (products @ self._to_axes).reshape(-1, 3, 3)


def _rotation_terms() -> np.ndarray:
    """`[4, 4, 3, 3]`: a rotation matrix is quadratic in its quaternion, with these coefficients."""

    def matrix(quat: np.ndarray) -> np.ndarray:
        mujoco.mju_quat2Mat(result := np.zeros(9), quat)
        return result.reshape(3, 3)

    pairs = itertools.product(np.eye(4), repeat=2)
    return np.reshape([(matrix(a + b) - matrix(a) - matrix(b)) / 2 for a, b in pairs], (4, 4, 3, 3))
