"""Finds a robot's trunk, its feet, and the leg of each."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots.anatomy import HINGE, ancestors, main_root
from surefoot.robots.files import RobotFile
from surefoot.robots.posture import Posture
from surefoot.robots.shapes import RING, hull

_COUNTS = (2, 4, 6)
_LOW = 0.15
"""The end of a limb is a foot if it is within this share of the robot's size of the lowest."""


class Leg(NamedTuple):
    foot: str
    body: int
    """The body that the foot is on."""
    geoms: list[int]
    """Those of the foot that can touch the ground."""
    joints: list[int]
    """Its joints that motors move, from the hip down."""
    motors: list[int]


def free_trunk(file: RobotFile, feet: Sequence[str] | None, given: str | None) -> int:
    """The body that carries the legs. It gets a free joint, if it has no joint."""
    spec, model = file.spec, file.spec.compile()
    roots = {int(model.body_rootid[_foot_body(model, foot)]) for foot in feet or ()}
    root, *others = roots or {main_root(model)}
    if others or not root:
        raise ConfigError(f"The feet {list(feet or ())} are not on one robot. {_ends(model)}")
    rigid = (model.body_weldid == model.body_weldid[root]) & (model.body_rootid == root)
    name, body = model.body(root).name, spec.bodies[root]
    if given not in (None, *(model.body(part).name for part in np.flatnonzero(rigid))):
        raise ConfigError(f"trunk is {given!r}, but the body that carries the feet is {name!r}.")
    if not body.joints:
        if len(body.bodies) == 1 and not (body.geoms or model.body_mass[root] > 1e-4):
            body.bodies[0].pos = [0, 0, 0]  # such a root may be a mere mark on the ground
        body.add_freejoint(name=f"{name} in the world")
        first = model.jnt_qposadr[model.jnt_bodyid > root].min(initial=model.nq)
        place = [*model.body_pos[root], *model.body_quat[root]]
        for key, qpos in zip(spec.keys, model.key_qpos, strict=True):
            key.qpos, key.qvel = np.insert(qpos, first, place), []
        file.repairs.append(f"gave {name} a free joint")
    elif body.joints[0].type != mujoco.mjtJoint.mjJNT_FREE:
        raise ConfigError(
            f"The robot has no free joint: other joints tie {name!r} to the world. Put a "
            "<freejoint/> in their place."
        )
    return root


def find_legs(posture: Posture, feet: Sequence[str] | None, touching: np.ndarray) -> list[Leg]:
    """The legs of `feet`, or of the lowest limbs. `touching` masks the geoms that meet ground."""
    anatomy, model = posture.anatomy, posture.model
    feet = _lowest_ends(posture, touching) if feet is None else feet
    if len(feet) not in _COUNTS:
        anatomy.questions.append(
            f"A robot walks on two, four or six feet, not on {len(feet)}: {', '.join(feet)}. Pass "
            f"their names as feet. {_ends(model)}"
        )
        return []
    bodies = [_foot_body(model, foot) for foot in feet]
    legs = []
    for foot, body, own in zip(feet, bodies, _own_joints(posture, bodies), strict=True):
        moved = posture.motion[model.jnt_dofadr[own]] != 0
        geoms = touching & (model.body_weldid[model.geom_bodyid] == model.body_weldid[body])
        joints, motors = np.compress(moved.any(1), own), np.flatnonzero(moved.any(0))
        legs.append(Leg(foot, body, np.flatnonzero(geoms).tolist(), list(joints), list(motors)))
        if flaw := _flaw(posture, legs[-1], own):
            anatomy.questions.append(flaw)
            return []
    return legs


def _flaw(posture: Posture, leg: Leg, own: list[int]) -> str | None:
    model, data = posture.model, posture.data
    if len(own) < 2:
        return (
            f"The foot {leg.foot!r} has {len(own)} joints of its own, and a leg needs two. Name "
            f"one foot on each leg. {_ends(model)}"
        )
    if not leg.geoms:
        return (
            f"The robot has no way to stand: nothing on the foot {leg.foot!r} collides with the "
            "floor. Give it a collision geom, or pass as feet the parts that have one."
        )
    last, turn = own[-1], np.zeros(4)
    mujoco.mju_quatZ2Vec(turn, data.xaxis[last])
    mujoco.mju_quat2Mat(axes := np.zeros(9), turn)
    around = RING @ axes.reshape(3, 3).T
    rim = hull(model, data, leg.geoms).reach(around) - around @ data.xanchor[last]
    spins = not model.jnt_limited[last] or np.ptp(model.jnt_range[last]) > 2 * np.pi
    if model.jnt_type[last] == HINGE and spins and rim.min() > 0.85 * rim.max():
        return (
            f"{leg.foot!r} is a wheel, and Surefoot has no task for a robot that rolls. To make it "
            f"walk, fix the joint {model.joint(last).name!r} and its like in the file."
        )
    if len(leg.motors) < 2 and posture.anatomy.motors:
        return (
            f"The leg of {leg.foot!r} has no motors on its joints, or too few. Pass max_torque, in "
            "N m, to give every joint one, or give it by joint, as in "
            f"max_torque={{{model.joint(own[0]).name!r}: 20.0, ...}}."
        )
    return None


def _own_joints(posture: Posture, bodies: Sequence[int]) -> list[list[int]]:
    """For each of these bodies, the joints that carry it and none of the others."""
    paths, owner = [ancestors(posture.model, body) for body in bodies], posture.model.jnt_bodyid
    alone = [[x for x in path if sum(x in other for other in paths) == 1] for path in paths]
    return [[joint for joint in posture.anatomy.joints if owner[joint] in x] for x in alone]


def _lowest_ends(posture: Posture, touching: np.ndarray) -> list[str]:
    """For each limb that reaches the ground, the name of the body that has its lowest geom."""
    model, lowest = posture.model, {}
    for end in limb_ends(model):
        geoms = np.flatnonzero(touching & (model.body_weldid[model.geom_bodyid] == end)).tolist()
        shapes = [hull(model, posture.data, [geom]) for geom in geoms]
        outward = posture.data.xpos[end] - posture.data.xpos[posture.anatomy.root]
        # Of a leg that lies level, the foot is the outermost part.
        depths = [x.reach(np.array([[0, 0, -1], outward])) @ [1, 1] for x in shapes]
        if shapes:
            body = int(model.geom_bodyid[geoms[np.argmax(depths)]])
            lowest[body] = min(shape.bottoms.min() for shape in shapes)
    level = min(lowest.values(), default=0) + _LOW * posture.size
    low = [body for body, height in lowest.items() if height < level]
    own = _own_joints(posture, low)
    return [model.body(body).name for body, x in zip(low, own, strict=True) if len(x) > 1]


def limb_ends(model: mujoco.MjModel) -> list[int]:
    """The bodies that have a joint, and carry no other that has one."""
    moving = np.unique(model.body_weldid)[1:]
    return np.setdiff1d(moving, model.body_weldid[model.body_parentid[moving]]).tolist()


def _foot_body(model: mujoco.MjModel, foot: str) -> int:
    for kind in ("geom", "site", "body"):
        index = mujoco.mj_name2id(model, mujoco.mju_str2Type(kind), foot)
        if foot and index >= 0:
            return int(index if kind == "body" else getattr(model, f"{kind}_bodyid")[index])
    raise ConfigError(f"The model has no geom, site or body {foot!r}. {_ends(model)}")


def _ends(model: mujoco.MjModel) -> str:
    """A sentence with the names of what lies beyond the last joint of each limb."""
    ends = np.flatnonzero(np.isin(model.body_weldid, limb_ends(model)))
    names = [model.geom(i).name for i in range(model.ngeom) if model.geom_bodyid[i] in ends]
    names += [model.site(i).name for i in range(model.nsite) if model.site_bodyid[i] in ends]
    names += [model.body(body).name for body in ends]
    return f"The ends of its limbs have: {', '.join(dict.fromkeys(filter(None, names)))}."
