"""The model that is simulated: the robot's file with servos, proved against plain MuJoCo."""

from collections.abc import Callable

import mujoco
import numpy as np

from surefoot import ConfigError
from surefoot.robots import proof
from surefoot.robots.drive import Drive
from surefoot.robots.posture import Posture
from surefoot.robots.servos import Servos, at_rest, inertias, install

STANDING = "standing"
"""The name of the model's one keyframe."""

_FAST_TIMESTEP = 0.007
"""The longest time step of fast physics. At 10 ms, a Barkour runs a tenth too slowly."""
_OVERLAP = 1e-3


def build_model(
    posture: Posture, learnt: Servos, held: Servos, dt: float, fast: bool, edit: Callable[[], None]
) -> tuple[mujoco.MjModel, Drive]:
    """The whole robot is proved first, since that is what is scored. Then `edit` may change it."""
    anatomy, spec = posture.anatomy, posture.anatomy.spec
    spec.visual.global_.bvactive = 0  # else each step clears a flag for every face of each mesh
    for key in list(spec.keys):
        spec.delete(key)
    actuators = install(anatomy, learnt, held)
    _exclude_overlaps(posture)
    filed, spec.option.timestep = spec.option.timestep, _dividing(dt, spec.option.timestep)
    if not np.isclose(filed, spec.option.timestep):
        anatomy.repairs.append(
            f"shortened the time step from {filed:.3g} to {spec.option.timestep:.3g} s, so "
            "that it divides the control period"
        )

    def proved(contacts: bool) -> tuple[mujoco.MjModel, Drive]:
        model = _compile(posture)
        drive = Drive(model, [actuator.id for actuator in actuators], posture, learnt)
        proof.require_faithful(model, drive, posture, learnt)
        targets = learnt.pose + posture.load()[posture.learnt] / learnt.kp
        for touching in {False, contacts}:
            proof.require_calm(model, drive.ctrl(targets), anatomy.name, touching)
        return model, drive

    proved(contacts=True)
    if fast:
        _hasten(posture, learnt, dt)
    edit()
    return proved(contacts=False)


def _compile(posture: Posture) -> mujoco.MjModel:
    spec = posture.anatomy.spec
    pose = [posture.data.joint(joint.name).qpos for joint in spec.joints]
    key = spec.add_key(name=STANDING, qpos=np.concatenate(pose))
    try:
        model = spec.compile()
    except ValueError as error:
        raise ConfigError(
            f"{posture.anatomy.name} does not compile with Surefoot's servos and physics "
            f'({" ".join(str(error).split())}). Remove that part, or try physics="full".'
        ) from error
    spec.delete(key)
    model.key_ctrl[0], model.key_act[0] = at_rest(model, model.key_qpos[0])
    return model


def _dividing(period: float, longest: float) -> float:
    return float(period / np.ceil(period / longest - 1e-6))


def _exclude_overlaps(posture: Posture) -> None:
    """Shapes that lie within each other at rest were drawn too roughly to collide."""
    model, data, anatomy = posture.model, posture.data, posture.anatomy
    mujoco.mj_collision(model, data)
    bodies = model.geom_bodyid[data.contact.geom[data.contact.dist < -_OVERLAP]]
    own = np.unique(bodies[(model.body_rootid[bodies] == anatomy.root).all(1)], axis=0)
    pairs = [[model.body(body).name for body in pair] for pair in own]
    for one, other in pairs:
        anatomy.spec.add_exclude(bodyname1=one, bodyname2=other)
    if pairs:
        named = ", ".join(" and ".join(pair) for pair in pairs)
        anatomy.repairs.append(f"let parts that overlap at rest pass through each other: {named}")


def _hasten(posture: Posture, servos: Servos, dt: float) -> None:
    """Take as long a step as the stiffest servo can bear, for which kp dt² is below 2 I + kd dt."""
    option, inertia = posture.anatomy.spec.option, inertias(posture)[1][posture.learnt]
    damping = servos.kd + servos.damping
    stable = (damping + np.sqrt(damping**2 + 8 * servos.kp * inertia)) / (2 * servos.kp)
    option.timestep = _dividing(dt, min(max(stable.min(), option.timestep), _FAST_TIMESTEP))
    # A loose tolerance is as quick as a few iterations, and never leaves a wild force.
    option.iterations, option.ls_iterations, option.tolerance = 20, 20, 1e-3
    option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    option.solver, option.noslip_iterations = mujoco.mjtSolver.mjSOL_NEWTON, 0
