"""Poses in which a model touches each kind of fixed geom, however far from its start that lies."""

import contextlib
from collections.abc import Iterator

import mujoco
import numpy as np

from surefoot.tasks import elements
from surefoot.tasks.trials import Pose, Trial

_PLACEMENT = ("pos", "quat", "size", "aabb", "rbound", "sameframe", "bodyid", "dataid")
_LOOKS = ("rgba", "matid", "group")
_MOST_KINDS, _MOST_MOVERS, _MOST_MOVES, _FAR = 8, 8, 50, 100
_DEPTH, _TURN = 1e-3, 0.3
"""How far the geoms end up in each other, for a model of 1 m, and the radians of one move."""


def poses(model: mujoco.MjModel, start: Pose) -> Iterator[Pose]:
    """Geoms are of one kind if they differ only in their placement and their looks."""
    same = {f"geom_{name}" for name in (*_PLACEMENT, *_LOOKS)}
    fields = [getattr(model, x) for x in dir(model) if x.startswith("geom_") and x not in same]
    meets, moves = elements.meeting(model), model.body_treeid[model.geom_bodyid] >= 0
    meets[model.pair_geom1, model.pair_geom2] = meets[model.pair_geom2, model.pair_geom1] = True
    fixed = np.flatnonzero(~moves & meets[:, moves].any(1))
    kinds = {b"".join(x[geom].tobytes() for x in fields): geom for geom in fixed.tolist()}
    for geom in [*kinds.values()][:_MOST_KINDS]:
        with contextlib.suppress(mujoco.FatalError):  # not all shapes have a distance
            movers = _nearest(model, start, geom, np.flatnonzero(meets[geom] & moves))
            if pose := next(filter(None, (_touching(model, start, x, geom) for x in movers)), None):
                yield pose


def _nearest(model: mujoco.MjModel, start: Pose, goal: int, movers: np.ndarray) -> np.ndarray:
    data, far = Trial(model, start, 0.0, 0).data, _FAR * model.stat.extent
    mujoco.mj_kinematics(model, data)
    gaps = [mujoco.mj_geomDistance(model, data, mover, goal, far, None) for mover in movers]
    return movers[np.argsort(gaps)[:_MOST_MOVERS]]


def _touching(model: mujoco.MjModel, start: Pose, mover: int, goal: int) -> Pose | None:
    """Bring one geom to touch the other, by sliding where it can and else by turning."""
    data, far = Trial(model, start, 0.0, 0).data, _FAR * model.stat.extent
    ends, jacobian = np.zeros(6), np.zeros((3, model.nv))
    slides, depth = elements.sliding(model), _DEPTH * min(model.stat.extent, 1.0)
    weights, most = np.where(slides, 1, 1e-3), np.where(slides, far, _TURN)
    limited = (model.jnt_limited != 0) & (model.jnt_type != mujoco.mjtJoint.mjJNT_BALL.value)
    bounded = model.jnt_qposadr[limited]
    for _ in range(_MOST_MOVES):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        if (gap := mujoco.mj_geomDistance(model, data, mover, goal, far, ends)) <= 0:
            return {**start, "qpos": data.qpos.copy()} if gap > -10 * depth else None
        mujoco.mj_jac(model, data, jacobian, None, ends[:3], model.geom_bodyid[mover])
        way = (ends[3:] - ends[:3]) * (1 + depth / gap)
        move = weights * (np.linalg.pinv(jacobian * weights) @ way)
        mujoco.mj_integratePos(model, data.qpos, move, 1 / max(1, np.abs(move / most).max()))
        data.qpos[bounded] = data.qpos[bounded].clip(*model.jnt_range[limited].T)
    return None
