"""The trunk of a robot that is free to move: how it moves, and how it is placed and pushed."""

import itertools
from types import ModuleType

import mujoco
import numpy as np

from surefoot import Array, Sim, Start
from surefoot.robots.stance import Stance


class Trunk:
    """How the trunk moves, in axes that point forward, left and up when the robot stands.

    It reads the free joint itself, since derived fields lag that by a substep of either physics.
    """

    def __init__(self, model: mujoco.MjModel, stance: Stance) -> None:
        joint = model.joint(stance.model.joint(stance.free_joint).name)
        self.body, self.ground = int(joint.bodyid[0]), stance.ground
        self.name = model.body(self.body).name
        self.heaviest = int(np.argmax(model.body_mass * (model.body_weldid == self.body)))
        """Of the bodies that are fixed together as the trunk. The top one may have no mass."""
        self._qpos, self._qvel = int(joint.qposadr[0]), int(joint.dofadr[0])
        self.frame = stance.data.xmat[stance.anatomy.root].reshape(3, 3).copy()
        """Takes a vector from the trunk body's own axes to ours."""
        self._to_axes = (_rotation_terms() @ self.frame.T).reshape(16, 9)
        self._on_trunk = np.eye(model.nbody * 6)[self.heaviest * 6 :][:3]

    def axes(self, sim: Sim) -> Array:
        """`[size, 3, 3]`: forward, left and up, as columns."""
        quat = sim.qpos[:, self._qpos + 3 : self._qpos + 7]
        products = (quat[:, :, None] * quat[:, None]).reshape(-1, 16)
        return (products @ self._to_axes).reshape(-1, 3, 3)

    def velocity(self, sim: Sim) -> Array:
        """In the world's axes."""
        return sim.qvel[:, self._qvel : self._qvel + 3]

    def spin(self, sim: Sim) -> Array:
        return sim.qvel[:, self._qvel + 3 : self._qvel + 6] @ self.frame.T

    def position(self, sim: Sim | Start) -> Array:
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


def _rotation_terms() -> np.ndarray:
    """`[4, 4, 3, 3]`: a rotation matrix is quadratic in its quaternion, with these coefficients."""

    def matrix(quat: np.ndarray) -> np.ndarray:
        mujoco.mju_quat2Mat(result := np.zeros(9), quat)
        return result.reshape(3, 3)

    pairs = itertools.product(np.eye(4), repeat=2)
    return np.reshape([(matrix(a + b) - matrix(a) - matrix(b)) / 2 for a, b in pairs], (4, 4, 3, 3))
