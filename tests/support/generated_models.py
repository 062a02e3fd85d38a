"""Small random MuJoCo models, and twins of them that are compiled with other values."""

import mujoco
import numpy as np

JOINTS = ("hinge", "slide", "ball", "free")
ACTUATORS = ("motor", "servo", "dampratio", "geared", "muscle", "site", "tendon")
EXTRAS = ("springdamper", "tendon_armature", "simple", "fixed_statistics", "fluid", "implicit")


def generate(seed, joints, actuators, extras=()):
    """A tree with a body for each of `joints`, which starts with a hinge, sunk into a floor."""
    random = np.random.default_rng(seed)

    def maybe(value):
        return value * random.uniform(0.5, 2) * (random.random() < 0.6)

    spec = mujoco.MjSpec()
    spec.compiler.degree = False
    spec.option.density = 100 * ("fluid" in extras)
    if "implicit" in extras:
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    if "fixed_statistics" in extras:
        spec.stat.meanmass = 3.0
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], contype=0)
    bodies = [spec.worldbody]
    for index, kind in enumerate(["hinge", *joints]):
        parent = bodies[0 if kind == "free" else random.integers(len(bodies))]
        plain = "simple" in extras  # its frames coincide, which MuJoCo has shortcuts for
        body = parent.add_body(pos=[*random.uniform(-0.3, 0.3, 2), 0.098 * (parent is bodies[0])])
        body.explicitinertial, body.mass = True, random.uniform(0.5, 2)
        body.inertia = random.uniform(0.02, 0.03, 3)
        body.ipos = random.uniform(-0.1, 0.1, 3) * (not plain)
        body.iquat = [1, 0, 0, 0] if plain else random.normal(size=4)
        joint = body.add_joint(
            name=f"j{index}", type=getattr(mujoco.mjtJoint, f"mjJNT_{kind.upper()}")
        )
        joint.axis = np.eye(3)[random.integers(3)] if plain else random.normal(size=3)
        joint.armature, joint.frictionloss = maybe(0.02), maybe(0.1) if index else 0.1
        joint.damping[0], joint.stiffness[0] = maybe(0.1), maybe(1)
        if "springdamper" in extras and index == len(joints):
            joint.springdamper = [0.3, 0.8]
        geom = body.add_geom(size=[0.1, 0, 0], friction=[random.uniform(1, 2), 0.01, 0.01])
        # A ball that only spins cannot leave the floor, so the force on it would be boundless.
        geom.contype, geom.conaffinity = not plain or kind in ("slide", "free"), 0
        body.add_site(name=f"s{index}", pos=random.uniform(-0.1, 0.1, 3))
        bodies.append(body)
    spec.joint("j0").range = [-1, 1]
    bodies[1].add_camera(mode=mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM, pos=[0, 1, 0])
    bodies[1].add_light(mode=mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM)
    spec.worldbody.add_site(name="anchor", pos=[0, 0, 1])
    last = f"s{len(joints)}"
    tendon = spec.add_tendon(name="t", range=[0, 0.9], armature=0.3 * ("tendon_armature" in extras))
    tendon.wrap_site("anchor"), tendon.wrap_site(last)
    for sensor in ("ACCELEROMETER", "FORCE"):
        kind = getattr(mujoco.mjtSensor, f"mjSENS_{sensor}")
        spec.add_sensor(type=kind, objtype=mujoco.mjtObj.mjOBJ_SITE, objname=last)
    kind = mujoco.mjtSensor.mjSENS_SUBTREELINVEL
    spec.add_sensor(type=kind, objtype=mujoco.mjtObj.mjOBJ_BODY, objname="world")
    for kind in actuators:
        _add_actuator(spec, kind, last, random)
    return spec


def _add_actuator(spec, kind, site, random):
    transmission, target = {"site": ("SITE", site), "tendon": ("TENDON", "t")}.get(
        kind, ("JOINT", "j0")
    )
    actuator = spec.add_actuator(
        trntype=getattr(mujoco.mjtTrn, f"mjTRN_{transmission}"), target=target
    )
    actuator.gear = random.uniform(0.5, 2, 6) * (1 if kind == "site" else np.eye(6)[0])
    if kind == "servo":
        actuator.set_to_position(kp=3, kv=0.2)
        actuator.forcerange = [-1, 1]
    elif kind in ("dampratio", "tendon"):
        actuator.set_to_position(kp=3, dampratio=0.7)
    elif kind == "muscle":
        actuator.dyntype = mujoco.mjtDyn.mjDYN_MUSCLE
        actuator.gaintype = mujoco.mjtGain.mjGAIN_MUSCLE
        actuator.biastype = mujoco.mjtBias.mjBIAS_MUSCLE
        actuator.dynprm[:2] = 0.01, 0.04
        # A force of -1 is worked out from the scale, 20, and from actuator_acc0.
        actuator.gainprm[:9] = actuator.biasprm[:9] = 0.75, 1.05, -1, 20, 0.5, 1.6, 1.5, 1.3, 1.2
        actuator.lengthrange = [-1, 1]
    elif kind == "geared":
        actuator.armature = 0.05


def redrawn(spec, fields, seed):
    """New values for some fields, and the model that is compiled from a spec that has them.

    Values that the compiler works out, such as the kv behind a dampratio, are left to it.
    """
    random, model, spec = np.random.default_rng(seed), spec.copy().compile(), spec.copy()
    spec.compile()
    new = {field: getattr(model, field).copy() for field in fields if field != "opt.gravity"}

    def put(field, rows, owner, attribute, value, part=None):
        if field in new:
            new[field][rows] = value
            if part is None:
                setattr(owner, attribute, value)
            else:
                getattr(owner, attribute)[part] = value

    def some(value):
        """Often 0, and whatever the model had."""
        return value * random.uniform(0.2, 3) * (random.random() < 0.75)

    if "opt.gravity" in fields:
        new["opt.gravity"] = spec.option.gravity = random.normal([0, 0, -9], 2)
    for body in spec.bodies[1:]:
        put("body_mass", body.id, body, "mass", random.uniform(0.1, 5))
        put("body_inertia", body.id, body, "inertia", random.uniform(0.05, 0.09, 3))
        if not np.allclose(body.ipos, 0):  # else MuJoCo has shortcuts that a move would end
            put("body_ipos", body.id, body, "ipos", random.uniform(-0.1, 0.1, 3))
    for geom in spec.geoms:
        put("geom_friction", geom.id, geom, "friction", random.uniform(0.1, 2, 3))
    for joint in spec.joints:
        dofs = model.dof_jntid == joint.id
        put("dof_armature", dofs, joint, "armature", some(0.05))
        put("dof_frictionloss", dofs, joint, "frictionloss", some(joint.frictionloss))
        if not joint.springdamper.all():
            put("dof_damping", dofs, joint, "damping", some(0.2), 0)
            put("jnt_stiffness", joint.id, joint, "stiffness", some(2), 0)
    for actuator in spec.actuators:
        row, factor = actuator.id, random.uniform(0.5, 2)
        if actuator.forcerange.any():
            put("actuator_forcerange", row, actuator, "forcerange", actuator.forcerange * factor)
        sign = random.choice([1, 1, -1])
        put(
            "actuator_gear", row, actuator, "gear", actuator.gear * sign * random.uniform(0.5, 2, 6)
        )
        # The compiler takes a dampratio only from a servo whose gain and bias match.
        whole = {"actuator_gainprm", "actuator_biasprm"} <= new.keys()
        if whole or actuator.biasprm[2] <= 0:
            gain, bias = (3, 3) if actuator.gaintype == mujoco.mjtGain.mjGAIN_MUSCLE else (0, 1)
            for name, column in (("gainprm", gain), ("biasprm", bias)):
                value = getattr(actuator, name)[column] * factor
                put(f"actuator_{name}", (row, column), actuator, name, value, column)
    return new, spec.compile()
