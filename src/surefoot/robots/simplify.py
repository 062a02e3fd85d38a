"""Fast physics for a robot that walks: balls for its soles, and the rest of it fixed in place."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import mujoco
import numpy as np

from surefoot.robots.anatomy import ancestors, tendon_joints
from surefoot.robots.ground import Ground
from surefoot.robots.servos import drop_sensors
from surefoot.robots.shapes import capsules, gap, hull
from surefoot.robots.stance import Stance
from surefoot.robots.terrain import HeightField

_FIELDS_TRAP_FEET = mujoco.mj_version() < 4_002_000
"""Before MuJoCo 4.2, a foot whose centre sinks into a height field is caught between the walls of
its cells. At the long step of fast physics a soft foot does so at every stride in an elliptic cone,
and the robot never learns to walk. So there it gets a pyramidal one, which is stiffer."""
_MAX_IMPRATIO = 10.0
"""At this `impratio` a Go1 grips in a pyramidal cone as it does at 100 in an elliptic one."""
_WAIST_LOAD = 0.3
"""The share of the robot's mass that a joint must carry to count as a waist."""
_LIMB_RADIUS = 0.035
"""The radius of a limb in fast physics, as a share of the leg's length."""
_UNHELPFUL_STAGES = (
    mujoco.mjtDisableBit.mjDSBL_MIDPHASE.value | mujoco.mjtDisableBit.mjDSBL_ISLAND.value
)
"""With one robot on one height field, these cost a fifth of a step and save nothing."""
_SOLE, _SINKING = 0.002, 0.7
"""A sole is this near to the ground. It may sink by this share of its `solimp`'s width."""
_OBJECT = mujoco.mjtObj


def simplify(stance: Stance, ground: Ground, grounded: Sequence[int]) -> None:
    """Edit the robot's spec. The `grounded` bodies keep their own shapes against the ground."""
    option, is_field = stance.anatomy.spec.option, isinstance(ground, HeightField)
    may_trap = _FIELDS_TRAP_FEET and is_field
    changes = {"condim": 3, "margin": 0} if may_trap else {}
    contacts = [_floor_contact(stance, leg.geoms) | changes for leg in stance.legs]
    _collide_soles(stance, _kept(stance, grounded, contacts), contacts)
    if may_trap:
        option.cone, option.impratio = 0, min(option.impratio, _MAX_IMPRATIO)
    if type(ground) is not Ground:
        _collide_limbs(stance)
    if is_field:
        option.disableflags |= _UNHELPFUL_STAGES
    _weld(stance, _welded_joints(stance))


def _kept(stance: Stance, grounded: Sequence[int], contacts: list[dict[str, Any]]) -> np.ndarray:
    """A mask of the geoms that still collide. A shin does if its soft foot sinks in that far."""
    model, solid = stance.model, stance.survey.touching
    reach = np.where(np.isin(model.body_weldid[model.geom_bodyid], grounded), np.inf, 0)
    for leg, contact in zip(stance.legs, contacts, strict=True):
        width = contact.get("solimp", [0] * 3)[2]
        reach[leg.geoms] = reach[leg.geoms].clip(_SINKING * width)
    kept = solid & (reach > _SOLE)
    for geom in np.flatnonzero(kept).tolist():
        height = hull(model, stance.data, [geom]).bottoms.min() - stance.ground
        kept[geom] = _SOLE < height < reach[geom]
    return kept


def _collide_soles(stance: Stance, kept: np.ndarray, contacts: list[dict[str, Any]]) -> None:
    spec, fixed = stance.anatomy.spec, stance.survey.fixed
    for pair in list(spec.pairs):
        spec.delete(pair)
    for geom, is_ground, is_kept in zip(spec.geoms, fixed, kept, strict=True):
        geom.contype, geom.conaffinity = int(is_kept), int(is_ground)
        geom.margin *= is_kept
    for leg, sole, contact in zip(stance.legs, stance.soles, contacts, strict=True):
        for centre, radius in zip(*sole, strict=True):
            add_collider(
                spec.bodies[leg.body],
                mujoco.mjtGeom.mjGEOM_SPHERE,
                radius,
                pos=stance.in_body(leg.body, centre),
                priority=_priority(stance),
                **contact,
            )


def _priority(stance: Stance) -> int:
    """At which a geom's own contact counts, and not the ground's."""
    return int(stance.model.geom_priority[stance.survey.fixed].max()) + 1


def add_collider(body: mujoco.MjsBody, kind: mujoco.mjtGeom, radius: float, **more: Any) -> None:
    """Add an unseen geom with no mass, which touches the ground alone."""
    plain = {"margin": 0, "fromto": [np.nan] * 6, "contype": 1, "conaffinity": 0}
    body.add_geom(type=kind, size=[radius, 0, 0], mass=0, group=3, **plain | more)


def collide_parts(stance: Stance, may_meet: Callable[[int, int], bool]) -> None:
    """Keep the robot's rigid parts out of each other, each as one capsule with no friction."""
    spec, model = stance.anatomy.spec, stance.model
    shapes = capsules(model, stance.data, stance.survey.touching)
    for body, (ends, radii) in shapes.items():
        fromto = np.concatenate([stance.in_body(body, end) for end in ends])
        more = {"name": f"around part {body}", "fromto": fromto, "contype": 0}
        add_collider(spec.bodies[body], mujoco.mjtGeom.mjGEOM_CAPSULE, radii[0], **more)
    for a, b in itertools.combinations(shapes, 2):
        is_parent = model.body_weldid[model.body_parentid[b]] == a
        if not is_parent and gap(shapes[a], shapes[b]) > 0 and may_meet(a, b):
            spec.add_pair(geomname1=f"around part {a}", geomname2=f"around part {b}", condim=1)


def _collide_limbs(stance: Stance) -> None:
    """Add capsules along the long links and across flat soles, so that none passes through a step.

    They stay clear of level ground.
    """
    anatomy, radius = stance.anatomy, _LIMB_RADIUS * stance.leg_length

    def capsule(body: int, ends: np.ndarray, radius: float) -> None:
        fromto = np.concatenate([stance.in_body(body, end) for end in ends])
        more = {"fromto": fromto, "priority": _priority(stance)}
        add_collider(anatomy.spec.bodies[body], mujoco.mjtGeom.mjGEOM_CAPSULE, radius, **more)

    for index, (leg, sole) in enumerate(zip(stance.legs, stance.soles, strict=True)):
        points = [*stance.data.xanchor[leg.joints], stance.centres[index]]
        for joint, (top, bottom) in zip(leg.joints, itertools.pairwise(points), strict=True):
            if np.linalg.norm(top - bottom) > 0.25 * stance.leg_length:
                too_low = max(0, stance.ground + 3 * radius - bottom[2])
                trimmed = min(too_low / max(top[2] - bottom[2], radius), 0.5)
                ends = np.array([top, bottom + trimmed * (top - bottom)])
                capsule(anatomy.model.jnt_bodyid[joint], ends, radius)
        spans = np.reshape(list(itertools.combinations(sole.centres, 2)), (-1, 2, 3))
        for ends in sorted(spans, key=lambda ends: -np.linalg.norm(ends[0] - ends[1]))[:4]:
            capsule(leg.body, ends + np.array([0, 0, radius / 3]), sole.radii.min())


def _floor_contact(stance: Stance, geoms: list[int]) -> dict[str, Any]:
    """The contact that MuJoCo mixes for a foot, as that is lowered on to the file's ground."""
    model, data = stance.model, mujoco.MjData(stance.model)
    data.qpos = stance.data.qpos
    for _ in range(100):
        data.joint(stance.free_joint).qpos[2] -= 0.03 * stance.leg_length
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        pairs = data.contact.geom
        touches = np.isin(pairs, geoms).any(1) & stance.survey.fixed[pairs].any(1)
        if touches.any():
            x = data.contact[int(np.where(touches, data.contact.dist, np.inf).argmin())]
            mixed = {"friction": x.friction[1:4], "solref": x.solref, "solimp": x.solimp}
            scalars = {"condim": x.dim, "margin": x.includemargin}
            return {name: values.tolist() for name, values in mixed.items()} | scalars
    return {}  # there is a hole beneath it


def waist_joints(stance: Stance) -> list[int]:
    carried = stance.model.body_subtreemass[stance.model.jnt_bodyid] / stance.anatomy.mass
    return [joint for joint in stance.anatomy.joints if carried[joint] > _WAIST_LOAD]


def _welded_joints(stance: Stance) -> list[int]:
    """Every joint but the trunk's, those that actions move, those within the legs, and a waist.

    A policy that had learnt with a rigid waist would shake a real one.
    """
    model, anatomy = stance.model, stance.anatomy
    hips = {model.jnt_bodyid[leg.joints[0]] for leg in stance.legs}
    kept = [j for j in range(model.njnt) if hips & set(ancestors(model, model.jnt_bodyid[j]))]
    kept += [stance.free_joint, *waist_joints(stance)]
    moved = stance.motion[:, stance.learnt].any(1) | anatomy.gearing[stance.learnt].any(0)
    bodies = set(model.jnt_bodyid[[*kept, *model.dof_jntid[moved]]])
    return [joint for joint in range(model.njnt) if model.jnt_bodyid[joint] not in bodies]


def _weld(stance: Stance, joints: list[int]) -> None:
    """Fix joints where they stand, and drop what refers to them."""
    spec, model, data = stance.anatomy.spec, stance.model, stance.data
    for index in set(model.jnt_bodyid[joints].tolist()):
        body, parent, inverse = spec.bodies[index], model.body_parentid[index], np.zeros(4)
        body.set_frame(body.parent.add_frame())
        body.pos = stance.in_body(parent, data.xpos[index])
        body.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
        mujoco.mju_negQuat(inverse, data.xquat[parent])
        mujoco.mju_mulQuat(body.quat, inverse, data.xquat[index])
    gone = [x for i, x in enumerate(spec.tendons) if tendon_joints(model, i).keys() & set(joints)]
    gone += [spec.joint(model.joint(joint).name) for joint in joints]
    names, kinds = {x.name for x in gone}, (mujoco.mjtEq.mjEQ_JOINT, mujoco.mjtEq.mjEQ_TENDON)
    gone += [x for x in spec.equalities if x.type in kinds and {x.name1, x.name2} & names]
    for element in [x for x in spec.actuators if x.target in names] + gone:
        spec.delete(element)
    drop_sensors(spec, _OBJECT.mjOBJ_JOINT, {joint.name for joint in spec.joints})
    drop_sensors(spec, _OBJECT.mjOBJ_TENDON, {tendon.name for tendon in spec.tendons})
    drop_sensors(spec, _OBJECT.mjOBJ_ACTUATOR, {actuator.name for actuator in spec.actuators})
