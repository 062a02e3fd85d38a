"""`GetUp`: any legged robot, getting back on its feet from a fall."""

from collections.abc import Mapping, Sequence
from typing import Any

import mujoco
import numpy as np

from surefoot import Array, Memory, Outcome, Sim, Start
from surefoot.robots import rewards as terms
from surefoot.robots.arguments import keeps_arguments
from surefoot.robots.files import Source
from surefoot.robots.legged import Legged
from surefoot.robots.reading import Reading, Term, squares
from surefoot.robots.robot import Robot
from surefoot.robots.simplify import collide_parts
from surefoot.robots.stance import Stance

_LIMP = 0.4
"""The seconds for which the robot falls, before its actions have any effect."""
_LEAD = 0.5
"""The radians by which a target may be ahead of its joint. That bounds torques and speeds."""
_DAMPER = 2.2
"""Estimated servos have this many times the damping that they have for walking."""
_FALLS, _TWIST = 2000, 1.2
"""How many poses it may fall from, and the radians by which their joints are off at most."""


def upright(robot: Reading) -> Array:
    """From 0 on its back to 1, with a slope all the way."""
    return 1 - robot.xp.arccos(robot.xp.clip(-robot.down[:, 2], -0.9999, 0.9999)) / np.pi


def level(robot: Reading) -> Array:
    return robot.xp.exp(-3 * (1 + robot.down[:, 2]))


def risen(robot: Reading) -> Array:
    return level(robot) * (1 - robot.xp.abs(robot.height / robot.task.height - 1))


def posed(robot: Reading) -> Array:
    """Near 1 in the standing pose, once it is level."""
    off = robot.xp.abs(robot.angles / robot.task.units).mean(1)
    return level(robot) * robot.xp.exp(-1.5 * off)


def joint_speed(robot: Reading) -> Array:
    return squares(robot.speeds / robot.task.units) / len(robot.task.units)


def spin(robot: Reading) -> Array:
    return squares(robot.spin) * robot.task.pace**2


class GetUp(Legged):
    """Starts from a random fall, and has 3 s to stand. Its whole body collides, and moves.

    An action of 1 stands for as far as the joint can go from its pose, times `action_scale`.

    Args:
        robot: The path of an MJCF or URDF file, an `MjSpec`, or another robot. The other arguments
            are those of `Legged` and of `Robot`.
    """

    episode, relative, whole_body, recipe = 3.0, True, True, "surefoot/Go1GetUp"

    @keeps_arguments
    def __init__(self, robot: Source | Robot, **options: Any) -> None:
        options.setdefault("action_scale", 1.0)
        super().__init__(robot, **options)

    def stand(self, *given: Any, **named: Any) -> Stance:
        stance = super().stand(*given, **named)
        stance.scales.damping *= _DAMPER
        return stance

    def grounded(self, posture: Stance) -> Sequence[int]:
        return range(posture.model.nbody)

    def edit(self, posture: Stance) -> None:
        super().edit(posture)
        if self.physics == "fast":
            collide_parts(posture, lambda *_: True)

    def build(self, posture: Stance) -> None:
        super().build(posture)
        model, joints = posture.model, posture.joints[posture.learnt]
        room = np.abs(model.jnt_range[joints].T - self.servos.pose).max(0)
        self._reach = np.where(model.jnt_limited[joints], room, np.pi).clip(0, np.pi * self.units)
        self._falls = self.drive.from_plain(_poses_in_the_air(posture))

    def reward_weights(self) -> Mapping[Term, float]:
        gains: dict[Term, float] = {terms.alive: 1.0, upright: 3.0, risen: 3.0, posed: 4.0}
        return gains | {
            terms.torque: -0.1,
            joint_speed: -0.01,
            spin: -0.01,
            terms.action_rate: -0.05,
        }

    def reset(self, sim: Sim) -> Start:
        start, row = super().reset(sim), sim.random.uniform(0, _FALLS - 1).astype(int)
        start.qpos = sim.xp.asarray(self._falls)[row]
        return self.holding(sim, start, self.drive.angles(start))

    def target(self, sim: Sim, memory: Memory, action: Array) -> Array:
        is_awake = (memory["step"] >= round(_LIMP / self.control_period))[:, None]
        wanted = self.servos.pose + self.standing + self.action_scale * self._reach * action
        lead = sim.xp.clip(wanted - memory["measured"], -_LEAD * self.units, _LEAD * self.units)
        return memory["measured"] + lead * is_awake

    def describe(self) -> dict[str, Any]:
        rule = {"action_scale": self.action_scale * self._reach, "standing": self.standing}
        return super().describe() | rule | {"max_lead": _LEAD * self.units}

    def has_fallen(self, robot: Reading) -> Array:
        return robot.xp.zeros(robot.sim.size, bool)

    def judge(self, robot: Reading) -> Outcome:
        xp, outcome = robot.xp, super().judge(robot)
        is_level = -robot.down[:, 2] > np.cos(np.radians(15))
        outcome.info = outcome.info | {
            "success": is_level & (xp.abs(robot.height / self.height - 1) < 0.15),
            "top_torque": xp.abs(robot.torques).max(1),
            "top_speed": xp.abs(robot.speeds).max(1),
        }
        return outcome


def _poses_in_the_air(stance: Stance) -> np.ndarray:
    """`[falls, nq]`: turned any way, just above the ground, and with no part within another."""
    model, data, random = stance.model, mujoco.MjData(stance.model), np.random.default_rng(0)
    trunk, found = data.joint(stance.free_joint).qpos, list[np.ndarray]()
    solid, rest = np.flatnonzero(stance.survey.touching), stance.data.qpos.copy()

    def overlaps() -> set[tuple[int, ...]]:
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        return set(map(tuple, data.contact.geom[data.contact.dist < -1e-3].tolist()))

    data.qpos = rest
    trunk[2] += 9 * stance.size
    allowed = overlaps()
    at = model.jnt_qposadr[stance.anatomy.joints]
    while len(found) < _FALLS:
        change = random.uniform(-_TWIST, _TWIST, len(stance.units)) * stance.units
        data.qpos = rest
        trunk[2], trunk[3:] = trunk[2] + 9 * stance.size, random.standard_normal(4)
        mujoco.mj_integratePos(model, data.qpos, stance.motion @ change, 1)
        stance.clip_to_ranges(data.qpos)
        while not overlaps() <= allowed:
            data.qpos[at] += 0.2 * (rest[at] - data.qpos[at])
        sizes, up = model.geom_aabb[solid], data.geom_xmat[solid, 6:]
        bottoms = data.geom_xpos[solid, 2] + (sizes[:, :3] * up - sizes[:, 3:] * abs(up)).sum(1)
        trunk[2] += stance.ground - bottoms.min()
        found.append(data.qpos.copy())
    return np.array(found)
