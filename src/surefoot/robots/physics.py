"""The model that is simulated: the file's own physics or a faster one, and what is drawn in it."""

import itertools
from typing import Any

import mujoco
import numpy as np

from surefoot import Array, ConfigError, Sim
from surefoot.robots.anatomy import Anatomy, ancestors
from surefoot.robots.stance import Stance, foot_geoms
from surefoot.robots.terrain import Ground, HeightField, Uneven
from surefoot.robots.tuning import Servos

STANDING = "standing"
"""The name of the model's one keyframe."""

_FAST_TIMESTEP = 0.007
"""The longest time step of fast physics. At 10 ms, a Barkour runs a tenth too slowly."""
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
_OBJECT = mujoco.mjtObj

FRICTION = (0.5, 1.4)
MASS = (0.9, 1.1)
"""A factor for each body, on its inertia too."""
PAYLOAD = (-0.08, 0.16)
"""Added to the trunk, as a share of the whole robot's mass."""
CENTRE_OF_MASS = 0.05
"""How far the trunk's may move along each axis, as a share of its height above the ground."""
GAIN, DAMPING, STRENGTH = (0.85, 1.15), (0.8, 1.2), (0.9, 1.0)
"""Factors for each motor. Strength scales all of its torque, and so its limit."""


def sole_site(foot: str) -> str:
    return f"sole of {foot}"


def build_model(
    stance: Stance, learnt: Servos, held: Servos, ground: Ground, fast: bool, dt: float
) -> mujoco.MjModel:
    """Edit the robot's spec and compile it. The learnt joints' servos come first."""
    anatomy = stance.anatomy
    spec = anatomy.spec
    spec.visual.global_.bvactive = 0  # else each step clears a flag for every face of each mesh
    for index, leg in enumerate(anatomy.legs):
        place = stance.in_body(leg.body, stance.centres[index])
        spec.bodies[leg.body].add_site(name=sole_site(leg.foot), pos=place, group=5)
    welded = _welded_joints(anatomy) if fast else []
    _replace_actuators(anatomy, [learnt, held], anatomy.names(welded))
    if fast:
        may_trap = _FIELDS_TRAP_FEET and isinstance(ground, HeightField)
        _collide_soles_alone(stance, {"condim": 3, "margin": 0} if may_trap else {})
        if may_trap:
            spec.option.cone, spec.option.impratio = 0, min(spec.option.impratio, _MAX_IMPRATIO)
        if isinstance(ground, Uneven):
            _collide_limbs(stance)
        if isinstance(ground, HeightField):
            spec.option.disableflags |= _UNHELPFUL_STAGES
        _weld(stance, welded)
        spec.option.timestep = dt / np.ceil(dt / _FAST_TIMESTEP - 1e-6)
        # A loose tolerance is as quick as a few iterations, and never leaves a wild force.
        spec.option.iterations, spec.option.ls_iterations, spec.option.tolerance = 20, 20, 1e-3
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        spec.option.solver, spec.option.noslip_iterations = mujoco.mjtSolver.mjSOL_NEWTON, 0
    ground.add_to_spec(stance)
    for key in list(spec.keys):
        spec.delete(key)
    pose = [stance.data.joint(joint.name).qpos for joint in spec.joints]
    spec.add_key(name=STANDING, qpos=np.concatenate(pose))
    try:
        model = spec.compile()
    except ValueError as error:
        raise ConfigError(
            f"{anatomy.name} does not compile with Joystick's servos and physics "
            f'({" ".join(str(error).split())}). Remove that part, or try physics="full".'
        ) from error
    ground.fill_model(model)
    return model


def count_substeps(model: mujoco.MjModel, control_period: float) -> int:
    count = max(1, round(control_period / model.opt.timestep))
    if not np.isclose(count * model.opt.timestep, control_period):
        raise ConfigError(
            f"The model's time step of {model.opt.timestep} s does not divide the control period "
            f"of {control_period} s. Pass control_period={count * model.opt.timestep:.6g}."
        )
    return count


def draw_fields(sim: Sim, trunk: int, height: float) -> dict[str, Array]:
    """What `randomize=True` changes in the model at each reset."""
    xp, model, uniform = sim.xp, sim.model, sim.random.uniform
    on_trunk = np.arange(model.nbody) == trunk
    mass = uniform(*MASS, (model.nbody,))
    # A light trunk cannot lose more than it has.
    least = max(PAYLOAD[0] * model.body_subtreemass[trunk], -0.4 * model.body_mass[trunk])
    payload = uniform(least, PAYLOAD[1] * model.body_subtreemass[trunk], (1,))
    shift = uniform(-1, 1, (1, 3)) * CENTRE_OF_MASS * height
    low, high = np.array([GAIN, DAMPING, STRENGTH]).T[..., None, None]
    gain, damping, strength = xp.moveaxis(uniform(low, high, (3, model.nu, 1)), 1, 0)
    is_kp = np.arange(mujoco.mjNBIAS) == 1
    friction = uniform(*FRICTION, (1, 1))
    drawn = {
        "geom_friction": xp.where(np.arange(3) == 0, friction, model.geom_friction),
        "body_mass": model.body_mass * mass + payload * on_trunk,
        "body_inertia": model.body_inertia * mass[..., None],
        "body_ipos": model.body_ipos + shift * on_trunk[:, None],
        "actuator_gainprm": model.actuator_gainprm * gain * strength,
        "actuator_biasprm": model.actuator_biasprm * xp.where(is_kp, gain, damping) * strength,
        "actuator_forcerange": model.actuator_forcerange * strength,
        "dof_damping": model.dof_damping * uniform(*DAMPING, (model.nv,)),
    }
    fixed = model.body_weldid[model.geom_bodyid] == 0
    if (on_ground := fixed[model.pair_geom1] | fixed[model.pair_geom2]).any():
        sliding = on_ground[:, None] & (np.arange(5) < 2)
        drawn["pair_friction"] = xp.where(sliding, friction, model.pair_friction)
    if not model.dof_damping.any():
        del drawn["dof_damping"]
    # Some files give limits that a servo would reach only half a turn away from its target.
    if (model.actuator_forcerange[:, 1] > np.pi * model.actuator_gainprm[:, 0]).all():
        del drawn["actuator_forcerange"]
    return drawn


def _replace_actuators(anatomy: Anatomy, groups: list[Servos], welded: list[str]) -> None:
    spec, model, names = anatomy.spec, anatomy.model, {}
    for index, actuator in enumerate(list(spec.actuators)):
        if actuator.trntype == mujoco.mjtTrn.mjTRN_JOINT:
            joint, gear = spec.joint(actuator.target), actuator.gear[0]
            joint.armature += model.actuator_armature[index] * gear**2
            joint.damping[0] += model.actuator_damping[index] * gear**2
            names[joint.name] = actuator.name
        spec.delete(actuator)
    for group in groups:
        for joint, _, kp, kd, limit in zip(*group, strict=True):
            if joint in welded:
                continue
            servo = spec.add_actuator(name=names.get(joint, joint), target=joint)
            servo.trntype, servo.gear[:] = mujoco.mjtTrn.mjTRN_JOINT, np.eye(6)[0]
            servo.set_to_position(kp=kp, kv=kd)
            servo.dyntype, servo.ctrllimited, servo.inheritrange = 0, False, 0
            servo.forcelimited, servo.forcerange = True, [-limit, limit]
    _drop_sensors(spec, _OBJECT.mjOBJ_ACTUATOR, {actuator.name for actuator in spec.actuators})


def _collide_soles_alone(stance: Stance, changes: dict[str, Any]) -> None:
    anatomy, spec = stance.anatomy, stance.anatomy.spec
    contacts = [_floor_contact(stance, index) | changes for index in range(len(anatomy.legs))]
    for pair in list(spec.pairs):
        spec.delete(pair)
    for geom in spec.geoms:
        geom.contype = geom.conaffinity = 0
    floor = spec.geoms[anatomy.floor]
    floor.conaffinity, floor.margin = 1, 0
    for leg, sole, contact in zip(anatomy.legs, stance.soles, contacts, strict=True):
        for centre, radius in zip(*sole, strict=True):
            _add_collider(
                spec.bodies[leg.body],
                mujoco.mjtGeom.mjGEOM_SPHERE,
                radius,
                pos=stance.in_body(leg.body, centre),
                priority=floor.priority + 1,
                **contact,
            )


def _add_collider(body: mujoco.MjsBody, kind: mujoco.mjtGeom, radius: float, **more: Any) -> None:
    """Add an unseen geom with no mass, which touches the ground alone."""
    more = {"margin": 0} | more
    body.add_geom(type=kind, size=[radius, 0, 0], mass=0, group=3, contype=1, conaffinity=0, **more)


def _collide_limbs(stance: Stance) -> None:
    """Add capsules along the long links and across flat soles, so that none passes through a step.

    They stay clear of level ground.
    """
    anatomy, radius = stance.anatomy, _LIMB_RADIUS * stance.leg_length

    def capsule(body: int, ends: np.ndarray, radius: float) -> None:
        fromto = np.concatenate([stance.in_body(body, end) for end in ends])
        more = {"fromto": fromto, "priority": anatomy.spec.geoms[anatomy.floor].priority + 1}
        _add_collider(anatomy.spec.bodies[body], mujoco.mjtGeom.mjGEOM_CAPSULE, radius, **more)

    for index, (leg, sole) in enumerate(zip(anatomy.legs, stance.soles, strict=True)):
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


def _floor_contact(stance: Stance, index: int) -> dict[str, Any]:
    """The contact that MuJoCo mixes for a foot on the file's floor."""
    anatomy, model = stance.anatomy, stance.model
    data, geoms = mujoco.MjData(model), foot_geoms(anatomy, anatomy.legs[index])
    data.qpos = stance.data.qpos
    data.joint(anatomy.root).qpos[2] -= 0.06 * stance.leg_length
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    on_floor = [x for x in data.contact if anatomy.floor in x.geom and set(x.geom) & set(geoms)]
    if not on_floor:
        raise ConfigError("The robot has no way to stand: its file has contacts switched off.")
    contact = min(on_floor, key=lambda contact: contact.dist)
    mixed = {"friction": contact.friction[1:4], "solref": contact.solref, "solimp": contact.solimp}
    scalars = {"condim": contact.dim, "margin": contact.includemargin}
    return {name: values.tolist() for name, values in mixed.items()} | scalars


def _welded_joints(anatomy: Anatomy) -> list[int]:
    """Every joint but the trunk's, the learnt ones, those within the legs, and a waist.

    A policy that had learnt with a rigid waist would shake a real one.
    """
    model = anatomy.model
    hips = {model.jnt_bodyid[leg.joints[0]] for leg in anatomy.legs}
    kept = [j for j in range(model.njnt) if hips & set(ancestors(model, model.jnt_bodyid[j]))]
    carried = model.body_subtreemass[model.jnt_bodyid] / anatomy.mass
    kept += [anatomy.root, *anatomy.learnt, *(j for j in anatomy.held if carried[j] > _WAIST_LOAD)]
    bodies = set(model.jnt_bodyid[kept])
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
    on_joint = model.wrap_type == int(mujoco.mjtWrap.mjWRAP_JOINT)
    wraps = on_joint & np.isin(model.wrap_objid, joints)
    spans = zip(spec.tendons, model.tendon_adr, model.tendon_num, strict=True)
    gone = [tendon for tendon, first, count in spans if wraps[first : first + count].any()]
    gone += [spec.joint(name) for name in stance.anatomy.names(joints)]
    names, kinds = {x.name for x in gone}, (mujoco.mjtEq.mjEQ_JOINT, mujoco.mjtEq.mjEQ_TENDON)
    gone += [x for x in spec.equalities if x.type in kinds and {x.name1, x.name2} & names]
    for element in gone:
        spec.delete(element)
    _drop_sensors(spec, _OBJECT.mjOBJ_JOINT, {joint.name for joint in spec.joints})
    _drop_sensors(spec, _OBJECT.mjOBJ_TENDON, {tendon.name for tendon in spec.tendons})


def _drop_sensors(spec: mujoco.MjSpec, kind: mujoco.mjtObj, remaining: set[str]) -> None:
    for sensor in list(spec.sensors):
        if sensor.objtype == kind and sensor.objname not in remaining:
            spec.delete(sensor)
