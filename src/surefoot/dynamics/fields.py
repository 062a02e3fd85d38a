"""The fields of `MjData` that a task may read, in MuJoCo's own frames and shapes."""

from collections.abc import Callable

import numpy as np

from surefoot.dynamics import algebra, sensor, smooth
from surefoot.dynamics.algebra import Array, vector
from surefoot.dynamics.data import Data, Model

Field = Callable[[Model, Data], Array]


def _centres(m: Model, d: Data) -> Array:
    """The point about which MuJoCo takes each body's spatial quantities, from our origin."""
    roots = m.body_rootid
    return sensor.subtree_means(m, d, d.xipos, True)[roots] + (d.origin[roots] - d.origin)


def _cinert(m: Model, d: Data) -> Array:
    rows = []
    for body, offset in enumerate(d.xipos - _centres(m, d)):
        mass, axes = m.body_mass[body] * (body > 0), d.ximat[body]
        about_centre = (axes * m.body_inertia[body]) @ axes.T * (body > 0)
        turning = algebra.spatial_inertia(mass, offset, about_centre)
        rows.append(vector(*turning[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]], *offset * mass, mass))
    return np.array(rows)


def _cfrc_ext(m: Model, d: Data) -> Array:
    each = zip(_centres(m, d), sensor.external_wrenches(m, d), strict=True)
    return np.array([algebra.wrench(-centre, total[3:], total[:3]) for centre, total in each])


def _attached(kind: str, placed: bool) -> Field:
    def field(m: Model, d: Data) -> Array:
        frames = zip(*(getattr(m, f"{kind}_{x}") for x in ("bodyid", "pos", "quat")), strict=True)
        poses = [(d.origin[frame[0]], *smooth.attached(d, *frame)) for frame in frames]
        return np.array([origin + pos if placed else mat for origin, pos, mat in poses], object)

    return field


def _as_computed(name: str) -> Field:
    return lambda m, d: getattr(d, name)


_AS_COMPUTED = (
    *("xmat", "ximat", "xaxis", "ten_length", "ten_velocity", "act_dot", "qacc"),
    *("actuator_length", "actuator_velocity", "actuator_force"),
    *("qfrc_bias", "qfrc_passive", "qfrc_actuator", "qfrc_smooth", "qfrc_constraint"),
)
FIELDS: dict[str, Field] = {
    **{name: _as_computed(name) for name in _AS_COMPUTED},
    **{f"{kind}_xpos": _attached(kind, True) for kind in ("geom", "site")},
    **{f"{kind}_xmat": _attached(kind, False) for kind in ("geom", "site")},
    "xpos": lambda m, d: d.origin + d.xpos,
    "xipos": lambda m, d: d.origin + d.xipos,
    "xanchor": lambda m, d: d.origin[m.jnt_bodyid] + d.xanchor,
    "xquat": sensor.body_quats,
    "subtree_com": lambda m, d: d.origin + sensor.subtree_means(m, d, d.xipos, True),
    "cvel": lambda m, d: np.array([*map(algebra.motion_at, d.cvel, _centres(m, d))]),
    "cinert": _cinert,
    "cfrc_ext": _cfrc_ext,
    "sensordata": sensor.sensors,
}
