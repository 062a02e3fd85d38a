"""The shapes of a robot's parts as spheres, and the few of those that make the sole of a foot."""

import itertools
from typing import NamedTuple

import mujoco
import numpy as np

_GEOM = mujoco.mjtGeom
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
RING = np.stack([np.cos(_ANGLES), np.sin(_ANGLES), 0 * _ANGLES], 1)
UP = np.array([0, 0, 1.0])
_GLOBE = np.concatenate([np.cos(x) * RING + np.sin(x) * UP for x in np.linspace(-1.57, 1.57, 13)])
_DOWNWARDS = np.concatenate([np.sin(x) * RING - np.cos(x) * UP for x in (0.0, 0.25, 0.5)])
"""Unit vectors: round the equator, all over a sphere, and near straight down."""


class Spheres(NamedTuple):
    """A shape as the convex hull of spheres: centres `[n, 3]` in the world, and radii `[n]`."""

    centres: np.ndarray
    radii: np.ndarray

    @property
    def bottoms(self) -> np.ndarray:
        return self.centres[..., 2] - self.radii

    def reach(self, directions: np.ndarray) -> np.ndarray:
        """How far the shape goes from the origin along each of these unit vectors."""
        return (self.centres @ directions.T + self.radii[:, None]).max(0)


def hull(model: mujoco.MjModel, data: mujoco.MjData, geoms: list[int]) -> Spheres:
    """Spheres with the same convex hull as these geoms."""
    centres, radii = [], []
    for geom in geoms:
        points, radius = _local_hull(model, geom)
        centres.append(data.geom_xpos[geom] + points @ data.geom_xmat[geom].reshape(3, 3).T)
        radii.append(np.full(len(points), radius))
    return Spheres(np.concatenate(centres), np.concatenate(radii))


def fit_sole(foot: Spheres, size: float) -> Spheres:
    """The corners of a flat foot, or one sphere for a round one. `size` is the leg's length."""
    low = foot.bottoms < foot.bottoms.min() + 0.01 * size
    centres, radii = foot.centres[low], foot.radii[low]
    if np.ptp(centres[:, :2], axis=0).max() < 0.12 * size:
        return _fit_sphere(foot, size)
    across = (centres[:, :2] - centres[:, :2].mean(0)) / np.ptp(centres[:, :2], axis=0).clip(1e-3)
    corners = np.unique((across @ _CORNERS[::2, :2].T).argmax(0))
    centres, radii = centres[corners], radii[corners].clip(min=0.005 * size)
    centres[:, 2] = foot.bottoms.min() + radii
    return Spheres(centres, radii)


def capsules(model: mujoco.MjModel, data: mujoco.MjData, geoms: np.ndarray) -> dict[int, Spheres]:
    """For each rigid part that has any of a mask of geoms, a capsule that about fills them."""
    owners, found = model.body_weldid[model.geom_bodyid], {}
    for body in np.unique(owners[geoms]).tolist():
        shape = hull(model, data, own := np.flatnonzero(geoms & (owners == body)).tolist())
        frames = data.ximat[model.geom_bodyid[own]].reshape(-1, 3, 3).swapaxes(1, 2)
        axes = frames[np.argmin([(shape.reach(x) + shape.reach(-x)).prod() for x in frames])]
        high, low = shape.reach(axes), -shape.reach(-axes)
        order = np.argsort((halves := (high - low) / 2).round(6), kind="stable")
        radius = np.sqrt(halves[order[:2]].prod())
        half = axes[order[2]] * max(halves[order[2]] - radius, 1e-3)
        found[body] = Spheres((high + low) / 2 @ axes + [-half, half], np.full(2, radius))
    return found


def gap(one: Spheres, other: Spheres) -> float:
    """The least distance between two capsules. With centres `[n, 2, 3]`, that of any of n times."""
    along = np.linspace([1, 0], [0, 1], 8)
    apart = (along @ one.centres)[..., None, :] - (along @ other.centres)[..., None, :, :]
    return float(np.linalg.norm(apart, axis=-1).min() - one.radii[0] - other.radii[0])


def _fit_sphere(foot: Spheres, size: float) -> Spheres:
    """The sphere that reaches as far as the foot does, in the directions that it may roll to."""
    reach = foot.reach(_DOWNWARDS)
    terms = np.column_stack([_DOWNWARDS, np.ones(len(reach))])
    *centre, radius = np.linalg.lstsq(terms, reach)[0]
    radius = np.clip(radius, 0.005 * size, 0.15 * size)
    centre[2] = foot.bottoms.min() + radius
    return Spheres(np.array([centre]), np.array([radius]))


def _local_hull(model: mujoco.MjModel, geom: int) -> tuple[np.ndarray, float]:
    """Points in a geom's frame, and the radius around them."""
    kind, size = _GEOM(model.geom_type[geom]), model.geom_size[geom]
    if kind == _GEOM.mjGEOM_SPHERE:
        return np.zeros((1, 3)), size[0]
    if kind == _GEOM.mjGEOM_CAPSULE:
        return np.outer([-1, 1], size[1] * UP), size[0]
    if kind == _GEOM.mjGEOM_CYLINDER:
        return np.concatenate([size[0] * RING + end * size[1] * UP for end in (-1, 1)]), 0.0
    if kind == _GEOM.mjGEOM_ELLIPSOID:
        return _GLOBE * size, 0.0
    if kind == _GEOM.mjGEOM_BOX:
        return _CORNERS * size, 0.0
    mesh = model.geom_dataid[geom]
    return model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]], 0.0
