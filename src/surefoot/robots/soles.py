"""The shape of a foot where it meets the ground, as a few balls."""

import itertools
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import Anatomy, Leg

_GEOM = mujoco.mjtGeom
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
_TURN = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_RING = np.stack([np.cos(_TURN), np.sin(_TURN), 0 * _TURN], 1)
_UP = np.array([0, 0, 1.0])
_GLOBE = np.concatenate([np.cos(x) * _RING + np.sin(x) * _UP for x in np.linspace(-1.57, 1.57, 13)])
_DOWNWARDS = np.concatenate([np.sin(x) * _RING - np.cos(x) * _UP for x in (0.0, 0.25, 0.5)])


class Balls(NamedTuple):
    """Centres `[n, 3]` in the world, and radii `[n]`."""

    centres: np.ndarray
    radii: np.ndarray

    @property
    def bottoms(self) -> np.ndarray:
        return self.centres[:, 2] - self.radii


def colliding(anatomy: Anatomy, bodies: np.ndarray) -> list[int]:
    """The geoms that can touch the floor, on the bodies of a mask."""
    model, floor = anatomy.model, anatomy.floor
    meets = (model.geom_contype & model.geom_conaffinity[floor]) != 0
    meets |= (model.geom_conaffinity & model.geom_contype[floor]) != 0
    meets[model.pair_geom1[model.pair_geom2 == floor]] = True
    meets[model.pair_geom2[model.pair_geom1 == floor]] = True
    return np.flatnonzero(meets & bodies[model.geom_bodyid]).tolist()


def foot_geoms(anatomy: Anatomy, leg: Leg) -> list[int]:
    weld = anatomy.model.body_weldid
    if geoms := colliding(anatomy, weld == weld[leg.body]):
        return geoms
    raise ConfigError(
        f"The robot has no way to stand: nothing on the foot {leg.foot!r} collides with the floor. "
        "Give it a collision geom, or pass as feet the parts that have one."
    )


def outline(model: mujoco.MjModel, data: mujoco.MjData, geoms: list[int]) -> Balls:
    """Balls that have the convex hull of these geoms."""
    centres, radii = [], []
    for geom in geoms:
        points, radius = _own_outline(model, geom)
        centres.append(data.geom_xpos[geom] + points @ data.geom_xmat[geom].reshape(3, 3).T)
        radii.append(np.full(len(points), radius))
    return Balls(np.concatenate(centres), np.concatenate(radii))


def sole(anatomy: Anatomy, data: mujoco.MjData, leg: Leg, size: float) -> Balls:
    """The corners of a flat foot, or one ball for a round one. `size` is the leg's length."""
    foot = outline(anatomy.model, data, foot_geoms(anatomy, leg))
    low = foot.bottoms < foot.bottoms.min() + 0.01 * size
    centres, radii = foot.centres[low], foot.radii[low]
    if np.ptp(centres[:, :2], axis=0).max() < 0.12 * size:
        return _fitted_ball(foot, size)
    across = (centres[:, :2] - centres[:, :2].mean(0)) / np.ptp(centres[:, :2], axis=0).clip(1e-3)
    corners = np.unique((across @ _CORNERS[::2, :2].T).argmax(0))
    centres, radii = centres[corners], radii[corners].clip(min=0.005 * size)
    centres[:, 2] = foot.bottoms.min() + radii
    return Balls(centres, radii)


def _fitted_ball(foot: Balls, size: float) -> Balls:
    """The ball that reaches as far as the foot does, in the directions that it may roll to."""
    reach = (foot.centres @ _DOWNWARDS.T + foot.radii[:, None]).max(0)
    terms = np.column_stack([_DOWNWARDS, np.ones(len(reach))])
    *centre, radius = np.linalg.lstsq(terms, reach)[0]
    radius = np.clip(radius, 0.005 * size, 0.15 * size)
    centre[2] = foot.bottoms.min() + radius
    return Balls(np.array([centre]), np.array([radius]))


def _own_outline(model: mujoco.MjModel, geom: int) -> tuple[np.ndarray, float]:
    """Points in a geom's frame, and the radius around them."""
    kind, size = _GEOM(model.geom_type[geom]), model.geom_size[geom]
    if kind == _GEOM.mjGEOM_SPHERE:
        return np.zeros((1, 3)), size[0]
    if kind == _GEOM.mjGEOM_CAPSULE:
        return np.outer([-1, 1], size[1] * _UP), size[0]
    if kind == _GEOM.mjGEOM_CYLINDER:
        return np.concatenate([size[0] * _RING + end * size[1] * _UP for end in (-1, 1)]), 0.0
    if kind == _GEOM.mjGEOM_ELLIPSOID:
        return _GLOBE * size, 0.0
    if kind == _GEOM.mjGEOM_BOX:
        return _CORNERS * size, 0.0
    mesh = model.geom_dataid[geom]
    return model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]], 0.0
