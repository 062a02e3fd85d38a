"""A robot's trunk, legs and motors, as found in its file from the names of its feet."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import mujoco
import numpy as np

from surefoot import ConfigError

Source: TypeAlias = str | os.PathLike[str] | mujoco.MjSpec
PerJoint = float | Mapping[str, float]
"""One value for every joint, or values by a joint's name."""

_FREE, _HINGE = int(mujoco.mjtJoint.mjJNT_FREE), int(mujoco.mjtJoint.mjJNT_HINGE)
_SLIDE = int(mujoco.mjtJoint.mjJNT_SLIDE)
_ON_A_JOINT = (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT))


class Leg(NamedTuple):
    foot: str
    body: int
    """The body that the foot is on."""
    joints: list[int]
    """The joints that have motors, from the hip down."""


class Anatomy:
    """A robot's parts, as ids in `model`, which was compiled from `spec`."""

    def __init__(
        self,
        source: Source,
        feet: Sequence[str],
        trunk: str | None,
        motors: Sequence[str] | None,
        max_torque: PerJoint | None,
    ) -> None:
        self.spec, self.model = spec, model = _load(source, trunk)
        if len(feet) not in (2, 4):
            raise ConfigError(
                f"feet must name two or four feet, not {len(feet)}. {_possible_feet(model)}"
            )
        bodies = [_foot_body(model, foot) for foot in feet]
        self.floor = next(geom.id for geom in spec.geoms if _is_floor(geom))
        self.trunk = _trunk(model, feet, bodies, trunk)
        self.root = int(model.body_jntadr[self.trunk])
        """The trunk's free joint."""
        self.name, self.mass = str(spec.modelname), float(model.body_subtreemass[self.trunk])

        on_robot = model.body_rootid[model.jnt_bodyid] == self.trunk
        own = np.flatnonzero(on_robot & np.isin(model.jnt_type, (_HINGE, _SLIDE))).tolist()
        self.max_torque = limits = {k: x for k, x in _torque_limits(model).items() if k in own}
        """The limit of each joint that has a motor. It is infinite where nothing limits it."""
        for joint, torque in per_joint("max_torque", max_torque, model, own).items():
            limits[joint] = min(torque, _joint_limit(model, joint))
        paths = [ancestors(model, body) for body in bodies]
        self.legs: list[Leg] = []
        for foot, body, path in zip(feet, bodies, paths, strict=True):
            alone = [part for part in path if sum(part in other for other in paths) == 1]
            joints = [joint for joint in own if model.jnt_bodyid[joint] in alone]
            self.legs.append(Leg(foot, body, [joint for joint in joints if joint in limits]))
            _require_motors(model, self.legs[-1], joints)
        self.learnt = [joint for joint in limits if any(joint in leg.joints for leg in self.legs)]
        """The joints that actions move, in the actions' order."""
        if motors is not None:
            self.learnt = _named_motors(model, motors, list(limits))
        self.held = [joint for joint in limits if joint not in self.learnt]

    def names(self, joints: Sequence[int]) -> list[str]:
        return [self.model.joint(joint).name for joint in joints]


def ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    """A body and those that carry it, without the world."""
    return [body, *ancestors(model, int(model.body_parentid[body]))] if body else []


def per_joint(
    what: str, given: PerJoint | None, model: mujoco.MjModel, joints: Sequence[int]
) -> dict[int, float]:
    """An argument's values for some of `joints`, by id."""
    ids = {model.joint(joint).name: joint for joint in joints}
    if given is None:
        return {}
    values = given if isinstance(given, Mapping) else dict.fromkeys(ids, given)
    for name, value in values.items():
        if name not in ids:
            raise ConfigError(f"{what} names {name!r}. Choose from the joints {', '.join(ids)}.")
        number = isinstance(value, int | float | np.integer | np.floating)
        if isinstance(value, bool) or not number or not np.isfinite(value):
            raise ConfigError(f"{what} must be a number, or numbers by joint name, not {value!r}.")
        if value < 0 and what != "pose":
            raise ConfigError(f"{what} must not be negative, and is {value} for {name!r}.")
    return {ids[name]: float(value) for name, value in values.items()}


def _load(source: Source, trunk: str | None) -> tuple[mujoco.MjSpec, mujoco.MjModel]:
    """A copy of the model that has a floor, a name for each joint, and `trunk` free."""
    if not isinstance(source, (str, os.PathLike, mujoco.MjSpec)):
        raise ConfigError(
            f"Joystick edits a copy of its model, so it takes the path of an MJCF or URDF file, "
            f"or an MjSpec, and not {type(source).__name__}."
        )
    try:
        if isinstance(source, (str, os.PathLike)):
            spec = mujoco.MjSpec.from_file(os.path.expanduser(source))
        else:
            spec = source.copy()
        spec.compiler.fusestatic = False  # which would merge a URDF's feet into its shins
        if not any(map(_is_floor, spec.geoms)):
            plane = mujoco.mjtGeom.mjGEOM_PLANE
            spec.worldbody.add_geom(type=plane, size=[0, 0, 0.05], contype=-1, conaffinity=-1)
            spec.worldbody.add_light(pos=[0, 0, 3], type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
        for body in spec.worldbody.bodies:
            if body.name == trunk and not body.joints:
                body.add_freejoint()
                for key in list(spec.keys):  # which no longer fit
                    spec.delete(key)
        for index, joint in enumerate(spec.joints):
            joint.name = joint.name or f"joint_{index}"
        return spec, spec.compile()
    except ValueError as error:
        where = "the MjSpec" if isinstance(source, mujoco.MjSpec) else str(source)[:200]
        raise ConfigError(f"MuJoCo cannot load {where}: {' '.join(str(error).split())}") from error


def _is_floor(geom: mujoco.MjsGeom) -> bool:
    return bool(geom.type == mujoco.mjtGeom.mjGEOM_PLANE)


def _foot_body(model: mujoco.MjModel, foot: str) -> int:
    for kind in ("geom", "site", "body"):
        index = mujoco.mj_name2id(model, mujoco.mju_str2Type(kind), foot)
        if foot and index >= 0:
            return int(index if kind == "body" else getattr(model, f"{kind}_bodyid")[index])
    raise ConfigError(f"The model has no geom, site or body {foot!r}. {_possible_feet(model)}")


def _possible_feet(model: mujoco.MjModel) -> str:
    """A sentence with the names of what lies beyond the last joint of each limb."""
    weld = model.body_weldid
    carrying = {
        weld[model.body_parentid[body]] for body in range(model.nbody) if weld[body] == body
    }
    ends = [body for body in range(model.nbody) if weld[body] not in carrying]
    names = [model.geom(i).name for i in range(model.ngeom) if model.geom_bodyid[i] in ends]
    names += [model.site(i).name for i in range(model.nsite) if model.site_bodyid[i] in ends]
    names += [model.body(body).name for body in ends]
    return f"The ends of its limbs have: {', '.join(dict.fromkeys(filter(None, names)))}."


def _trunk(model: mujoco.MjModel, feet: Sequence[str], bodies: list[int], given: str | None) -> int:
    root, *others = {int(model.body_rootid[body]) for body in bodies}
    name = model.body(root).name
    if others or not root:
        raise ConfigError(f"The feet {list(feet)} are not on one robot. {_possible_feet(model)}")
    if given not in (None, name):
        raise ConfigError(f"trunk is {given!r}, but the body that carries the feet is {name!r}.")
    if model.body_jntnum[root] == 0:
        raise ConfigError(
            f"The robot has no free joint, so it is fixed to the world. Pass trunk={name!r} to "
            "give that body one."
        )
    if model.jnt_type[model.body_jntadr[root]] != _FREE:
        raise ConfigError(
            f"The robot has no free joint: other joints tie {name!r} to the world. Put a "
            f"<freejoint/> in their place, or remove them and pass trunk={name!r}."
        )
    return root


def _torque_limits(model: mujoco.MjModel) -> dict[int, float]:
    """The most torque on each joint that an actuator drives, in the actuators' order."""
    limits: dict[int, float] = {}
    for index in np.flatnonzero(np.isin(model.actuator_trntype, _ON_A_JOINT)):
        joint, force = int(model.actuator_trnid[index, 0]), np.inf
        control = model.actuator_ctrladr[index]
        if model.actuator_forcelimited[index]:
            force = np.abs(model.actuator_forcerange[index]).max()
        is_motor = not (model.actuator_biastype[index] or model.actuator_gaintype[index])
        if is_motor and model.actuator_ctrllimited[control]:
            drive = model.actuator_ctrlrange[control] * model.actuator_gainprm[index, 0]
            force = min(force, np.abs(drive).max())
        torque = force * abs(model.actuator_gear[model.actuator_outadr[index], 0])
        limits[joint] = float(min(limits.get(joint, 0) + torque, _joint_limit(model, joint)))
    return limits


def _joint_limit(model: mujoco.MjModel, joint: int) -> float:
    """A joint's own limit on its torque, such as a URDF's `effort`."""
    limited = model.jnt_actfrclimited[joint]
    return float(np.abs(model.jnt_actfrcrange[joint]).max()) if limited else np.inf


def _require_motors(model: mujoco.MjModel, leg: Leg, joints: list[int]) -> None:
    if len(joints) < 2:
        raise ConfigError(
            f"The foot {leg.foot!r} has {len(joints)} joints of its own, and a leg needs two. Name "
            f"one foot on each leg. {_possible_feet(model)}"
        )
    if len(leg.joints) < 2:
        raise ConfigError(
            f"The leg of {leg.foot!r} has no motors on its joints, or too few. Pass max_torque, in "
            "N m, to give every joint one, or give it by joint, as in "
            f"max_torque={{{model.joint(joints[0]).name!r}: 20.0, ...}}."
        )


def _named_motors(model: mujoco.MjModel, names: Sequence[str], driven: list[int]) -> list[int]:
    joints = {model.joint(joint).name: joint for joint in driven}
    if not names or len(set(names)) < len(names) or not joints.keys() >= set(names):
        raise ConfigError(
            f"motors is {list(names)}. It must name joints that have motors, once each. Choose "
            f"from: {', '.join(joints)}."
        )
    return [joints[name] for name in names]
