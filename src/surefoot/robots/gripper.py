"""A two-fingered gripper: where it grasps, how it closes, and its shapes in fast physics."""

import itertools
from collections.abc import Sequence

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import ancestors
from surefoot.robots.legs import limb_ends
from surefoot.robots.posture import Posture
from surefoot.robots.shapes import Spheres, capsules, hull
from surefoot.robots.simplify import add_collider

_BALL = 0.004
"""The radius of the balls that stand for a finger's inner face, in m."""
_HARD = {"solimp": [0.99, 0.995, 0.001, 0.5, 2], "priority": 1, "condim": 3}
"""A few such contacts hold as well as the dozens between two flat faces. Softer ones creep."""


class Gripper:
    """As it is in the robot's pose, for an object that is `side` metres wide.

    Attributes:
        axes: `[3, 3]`: as rows, across a finger, from the first to the second, and along them.
        quat: The same, as a quaternion.
        shutting: `[motors]`: the turn that closes the fingers on the object.
        point: Where the middle of a grasped object should be.
        width: The gap between the fingers.
        closing: `[motors]`: the metres by which each finger closes, as each motor turns by one.
    """

    def __init__(self, posture: Posture, names: Sequence[str] | None, side: float) -> None:
        model, data, root = posture.model, posture.data, posture.anatomy.root
        known = {model.body(x).name: x for x in np.flatnonzero(model.body_rootid == root).tolist()}
        names = names or [name for name, body in known.items() if body in limb_ends(model)]
        self._solid = np.isin(model.geom_bodyid, list(known.values()))
        self._solid &= (model.geom_contype | model.geom_conaffinity) != 0
        self._fingers = [int(model.body_weldid[known[x]]) for x in names if x in known]
        collide = np.isin(self._fingers, model.body_weldid[model.geom_bodyid[self._solid]])
        if len(names) != 2 or len(set(self._fingers)) != 2 or not collide.all():
            raise ConfigError(
                "A gripper needs two fingers that move and collide, and these are not: "
                f"{', '.join(names)}. Pass two of these bodies as fingers: {', '.join(known)}."
            )
        first, second = shapes = [self._shape(posture, body) for body in self._fingers]
        paths = [ancestors(model, body) for body in self._fingers]
        self._hand = hand = next(body for body in paths[0] if body in paths[1])
        middles = np.array([(x.centres.min(0) + x.centres.max(0)) / 2 for x in shapes])
        speeds = np.zeros((3, 3, model.nv))
        for speed, body in zip(speeds, (*self._fingers, hand), strict=True):
            mujoco.mj_jac(model, data, speed, None, middles.mean(0), body)
        travel = (speeds[0] - speeds[1]) @ posture.motion / 2
        shut = travel[:, np.linalg.norm(travel, axis=0).argmax()]
        if not shut.any():
            raise ConfigError("No motor closes the fingers. Give them one, or pass max_torque.")
        shut = _unit(shut * np.sign(shut @ (middles[1] - middles[0])))
        along = middles.mean(0) - data.xanchor[model.body_jntadr[model.body_weldid[hand]]]
        along = _unit(along - shut * (along @ shut))
        self.axes, self.closing = np.array([np.cross(shut, along), shut, along]), shut @ travel
        faces = first.reach(shut[None])[0], -second.reach(-shut[None])[0]
        self.width = float(faces[1] - faces[0])
        if self.width < 1.2 * side:
            raise ConfigError(
                f"The fingers are {max(self.width, 0):.3f} m apart, which is too little for a cube "
                f"of {side} m. Pass a pose in which the gripper is open, and points down."
            )
        self.shutting = (self.width - side) / 2 * self.closing / (self.closing @ self.closing)
        mujoco.mju_mat2Quat(quat := np.zeros(4), self.axes.T.ravel())
        self.quat = quat
        tip = first.reach(along[None])[0] - side / 4
        self.point = np.array([self.axes[0] @ middles.mean(0), np.mean(faces), tip]) @ self.axes

    def mark(self, posture: Posture, name: str) -> None:
        """Give the hand a site at `point`, with those axes."""
        hand = posture.data.xmat[self._hand].reshape(3, 3)
        mujoco.mju_mat2Quat(quat := np.zeros(4), (self.axes @ hand).T.ravel())
        place = posture.in_body(self._hand, self.point)
        posture.anatomy.spec.bodies[self._hand].add_site(name=name, pos=place, quat=quat, group=5)

    def simplify(self, posture: Posture, held: mujoco.MjsGeom) -> None:
        """Only balls on the fingers and a capsule for the hand collide, and the `held` object."""
        spec, (across, shut, along) = posture.anatomy.spec, self.axes
        for pair in list(spec.pairs):
            spec.delete(pair)
        for geom in spec.geoms:
            geom.contype = geom.conaffinity = 0
        held.contype = held.conaffinity = 1
        for body, inward in zip(self._fingers, (shut, -shut), strict=True):
            shape = self._shape(posture, body)
            face, tip = shape.reach(np.array([inward, along])) - _BALL
            near = shape.centres @ along > tip - 2 * _BALL
            ends = Spheres(shape.centres[near], shape.radii[near]).reach(
                np.array([across, -across])
            )
            for side, back in itertools.product((ends - _BALL) * [1, -1], (0, 3, 7)):
                centre = side * across + face * inward + (tip - back * _BALL) * along
                place = posture.in_body(body, centre)
                add_collider(
                    spec.bodies[body], mujoco.mjtGeom.mjGEOM_SPHERE, _BALL, pos=place, **_HARD
                )
        palm = self._solid & (posture.model.geom_bodyid == self._hand)
        for body, (ends, radii) in capsules(posture.model, posture.data, palm).items():
            fromto = np.concatenate([posture.in_body(body, end) for end in ends])
            add_collider(spec.bodies[body], mujoco.mjtGeom.mjGEOM_CAPSULE, radii[0], fromto=fromto)

    def _shape(self, posture: Posture, body: int) -> Spheres:
        model = posture.model
        geoms = np.flatnonzero(self._solid & (model.body_weldid[model.geom_bodyid] == body))
        return hull(model, posture.data, geoms.tolist())


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
