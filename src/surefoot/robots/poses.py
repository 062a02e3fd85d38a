"""A robot's pose at each step of a motion, with where that puts its parts."""

import mujoco
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from surefoot.robots.shapes import Spheres
from surefoot.robots.stance import Stance


class Poses:
    """Each table has a row for each step. Bodies and `qpos` are those of the plain model.

    Attributes:
        xpos, xquat, xmat: Each body's pose.
        com: The robot's centre of mass.
        soles: Each leg's, with centres `[rows, n, 3]`.
        feet: `[rows, legs, 3]`: the middles of those.
    """

    def __init__(self, stance: Stance, qpos: np.ndarray, dt: float) -> None:
        self.stance, self.qpos, self.dt = stance, qpos, dt
        model, data, rows = stance.model, mujoco.MjData(stance.model), len(qpos)
        self.xpos, self.xquat, xmat = (np.zeros((rows, model.nbody, n)) for n in (3, 4, 9))
        self.com = np.zeros((rows, 3))
        for row, data.qpos in enumerate(qpos):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            self.xpos[row], self.xquat[row], xmat[row] = data.xpos, data.xquat, data.xmat
            self.com[row] = data.subtree_com[stance.anatomy.root]
        self.xmat = xmat.reshape(rows, -1, 3, 3)
        self.soles = list(map(self.carried, [leg.body for leg in stance.legs], stance.soles))
        self.feet = np.stack([sole.centres.mean(1) for sole in self.soles], 1)

    def carried(self, body: int, shape: Spheres) -> Spheres:
        """Where a shape of the standing robot is in each row."""
        local = np.array([self.stance.in_body(body, centre) for centre in shape.centres])
        moved = self.xpos[:, body, None] + local @ self.xmat[:, body].swapaxes(1, 2)
        return Spheres(moved, shape.radii)

    def velocities(self) -> np.ndarray:
        """`[rows, nv]`"""
        model, qpos = self.stance.model, self.qpos
        qvel = np.zeros((len(qpos), model.nv))
        for row in range(len(qpos)):
            before, after = max(row - 1, 0), min(row + 1, len(qpos) - 1)
            span = (after - before) * self.dt
            mujoco.mj_differentiatePos(model, qvel[row], span, qpos[before], qpos[after])
        return qvel

    def angles(self) -> np.ndarray:
        """`[rows, joints]`: those of the learnt motors."""
        model, gearing = self.stance.model, self.stance.anatomy.gearing[self.stance.learnt]
        return self.qpos[:, model.jnt_qposadr[model.dof_jntid]] @ gearing.T


def windows(table: np.ndarray, half: int) -> np.ndarray:
    """Each row with its neighbours on both sides, along a new last axis."""
    padded = np.pad(table, [(half, half)] + [(0, 0)] * (table.ndim - 1), "edge")
    return sliding_window_view(padded, 2 * half + 1, 0)
