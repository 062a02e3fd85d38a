"""`Lift`: an arm with a two-fingered gripper, lifting a cube to a goal."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import mujoco
import numpy as np

from surefoot import Array, ConfigError, Memory, Outcome, Sim, Start, read_setting
from surefoot.robots import rewards as terms
from surefoot.robots.arguments import PerJoint, keeps_arguments
from surefoot.robots.files import RobotFile, Source
from surefoot.robots.gripper import Gripper
from surefoot.robots.ground import Survey, add_floor
from surefoot.robots.posture import Pose, Posture
from surefoot.robots.reading import Reading, Term, squares
from surefoot.robots.robot import Robot

SIDE, AREA, GOALS, NEAR = 0.04, 0.3, (0.1, 0.3), 0.05
"""In m: the cube, the square that it lies in, a goal's height, and how near to it is success."""
_CUBE, _GOAL, _GRASP = "cube to lift", "goal of the cube", "between the fingers"
_SQUEEZE = 8.0
"""The newtons with which a full action closes the fingers on the cube."""
_MASS, _LONGEST_STEP = 0.064, 0.004


def to_cube(robot: Reading) -> Array:
    """The way from between the fingers to the cube's centre, in m, in the world's axes."""
    return robot.sim.xpos[:, robot.task.cube] - robot.sim.site_xpos[:, robot.task.grasp]


def to_goal(robot: Reading) -> Array:
    """The way from the cube's centre to its goal, likewise."""
    return robot.memory["goal"] - robot.sim.xpos[:, robot.task.cube]


def pointing(robot: Reading) -> Array:
    """The unit vector along which the fingers point, likewise."""
    return robot.sim.site_xmat[:, robot.task.grasp].reshape(-1, 3, 3)[:, :, 2]


def twist(robot: Reading) -> Array:
    """The sine and the cosine of four times the cube's heading less that of the fingers' travel."""
    xp, across = robot.xp, robot.sim.site_xmat[:, robot.task.grasp].reshape(-1, 3, 3)[:, :, 1]
    axes = robot.sim.xmat[:, robot.task.cube].reshape(-1, 3, 3)
    edge = xp.where(xp.abs(axes[:, 2:, 0]) < 0.7, axes[:, :, 0], axes[:, :, 1])
    angle = xp.arctan2(edge[:, 1], edge[:, 0]) - xp.arctan2(across[:, 1], across[:, 0])
    return xp.stack([xp.sin(4 * angle), xp.cos(4 * angle)], 1)


def _closeness(robot: Reading, way: Array, scale: float) -> Array:
    return 1 - robot.xp.tanh(robot.xp.sqrt(squares(way) + 1e-9) / scale)


def reaching(robot: Reading) -> Array:
    return sum(_closeness(robot, to_cube(robot), scale) for scale in (0.3, 0.05)) / 2


def aligned(robot: Reading) -> Array:
    """Near 1 with the fingers pointing down, and square to the cube."""
    return -pointing(robot)[:, 2] + 0.15 * twist(robot)[:, 1]


def gripping(robot: Reading) -> Array:
    """Near 1 while it squeezes the cube. Away from the cube it pays to be open."""
    task, around = robot.task, robot.xp.exp(-squares(to_cube(robot)) / (SIDE / 2) ** 2)
    closing = robot.torques @ task.closing / _SQUEEZE
    width = task.gripper.width - 2 * robot.angles @ task.closing
    is_open = robot.xp.clip(width / (1.5 * SIDE), 0, 1)
    return around * robot.xp.clip(0.5 + closing, 0, 1) + 0.2 * (1 - around) * is_open


def carrying(robot: Reading) -> Array:
    """Rises as the cube leaves the table in the gripper, and then nears its goal."""
    height = robot.sim.xpos[:, robot.task.cube, 2] - robot.task.centre[2]
    lifted = robot.xp.clip(height / SIDE, 0, 1) * (squares(to_cube(robot)) < SIDE**2)
    return lifted * (1 + sum(_closeness(robot, to_goal(robot), x) for x in (0.3, 0.05))) / 3


def joint_speed(robot: Reading) -> Array:
    return squares(robot.speeds)


class Lift(Robot):
    """A 4 cm cube lies anywhere in 30 by 30 cm. After 4 s it should be held at a random goal.

    Args:
        robot: The path of an MJCF or URDF file, an `MjSpec`, or another robot. The other arguments
            are those of `Robot`.
        fingers: The names of the two bodies that close on the cube.
        centre: The (x, y) of the middle of that square. By default it is beneath the gripper.
        practice: The share of the training's episodes that start with the cube in the gripper.
    """

    episode, relative, recipe = 4.0, True, "surefoot/PandaLift"
    scoring = MappingProxyType({**Robot.scoring, "practice": 0})

    @keeps_arguments
    def __init__(
        self,
        robot: Source | Robot,
        fingers: Sequence[str] | None = None,
        *,
        centre: Sequence[float] | None = None,
        practice: float = 0.25,
        **options: Any,
    ) -> None:
        self.practice = read_setting("practice", practice, float, at_least=0, at_most=1)
        self._fingers = read_setting("fingers", fingers, tuple[str, ...] | None)
        self._centre = read_setting("centre", centre, tuple[float, ...] | None)
        if self._centre is not None and len(self._centre) != 2:
            raise ConfigError(f"centre must be (x, y) in metres, not {centre}.")
        seen = {"to_cube": (0.003, to_cube), "to_goal": (0.003, to_goal)}
        seen |= {"pointing": (0.02, pointing), "twist": (0.05, twist)}
        options["observations"] = seen | (options.get("observations") or {})
        options = {"control_period": 0.04, "action_scale": 0.12, "mirror": False} | options
        super().__init__(robot, **options)

    def stand(
        self,
        file: RobotFile,
        pose: Pose | None,
        motors: Sequence[str] | None,
        max_torque: PerJoint | None,
    ) -> Posture:
        cube = file.spec.worldbody.add_body(name=_CUBE, pos=[0, 0, 100])
        cube.add_freejoint(name=_CUBE)
        cube.mass, cube.inertia = _MASS, [_MASS * SIDE**2 / 6] * 3
        cube.ipos, cube.explicitinertial = [0, 0, 0], True  # as a URDF takes none from a shape
        solid = {"contype": -1, "conaffinity": -1, "group": 0}
        shape = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [SIDE / 2] * 3}
        cube.add_geom(name=_CUBE, rgba=[0.84, 0.37, 0, 1], **shape, **solid)
        alone = super().stand(file, pose, motors, max_torque)  # to find where the cube should lie
        x, y = self._centre or Gripper(alone, self._fingers, SIDE).point[:2]
        corners = [x, y] + AREA / 2 * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
        heights = Survey(alone.model, alone.anatomy.root).heights(corners)
        if np.isnan(heights).all():
            heights[:] = alone.data.xpos[alone.anatomy.root, 2]
            add_floor(file.spec, heights[0])
            file.repairs.append("laid a table")
        if not np.ptp(heights) < 1e-3:
            raise ConfigError(
                f"There is no level table in the 30 cm square about ({x:.2f}, {y:.2f}). Pass the "
                "middle of one as centre, or a pose in which the gripper is above it."
            )
        cube.pos = self.centre = np.array([x, y, heights[0] + SIDE / 2])
        for key in file.spec.keys:
            key.qpos = [*list(key.qpos)[:-7], *self.centre, 1, 0, 0, 0] if len(key.qpos) else []
        return super().stand(file, pose, motors, max_torque)

    def build(self, posture: Posture) -> None:
        self.gripper = Gripper(posture, self._fingers, SIDE)
        self.closing = self.gripper.closing[posture.learnt]
        """The metres by which each finger closes, as each motor turns by one."""
        needed = _SQUEEZE * abs(self.closing) / (self.servos.kp * self.action_scale * self.units)
        self._boost = np.maximum(1, needed)
        super().build(posture)
        self.cube, self.grasp = self.model.body(_CUBE).id, self.model.site(_GRASP).id
        self._at, self._marker = self.model.joint(_CUBE).qposadr[0], self.model.body(_GOAL).mocapid
        shutting = self.gripper.shutting[posture.learnt]
        self._in_hand = self.drive.turned(self.model.key_qpos[0], shutting)
        self._in_hand[self._at :][:7] = [*self.gripper.point, *self.gripper.quat]

    def edit(self, posture: Posture) -> None:
        spec = posture.anatomy.spec
        self.gripper.mark(posture, _GRASP)
        if self.physics == "fast":
            self.gripper.simplify(posture, spec.geom(_CUBE))
            table = spec.worldbody.add_geom(
                type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], group=3
            )
            table.pos[2], table.contype, table.conaffinity = self.centre[2] - SIDE / 2, 1, 1
            spec.option.timestep /= np.ceil(spec.option.timestep / _LONGEST_STEP - 1e-6)
        ghost = {"rgba": [0, 0.62, 0.45, 0.35], "contype": 0, "conaffinity": 0, "group": 0}
        marker = spec.worldbody.add_body(name=_GOAL, mocap=True)
        marker.add_geom(type=mujoco.mjtGeom.mjGEOM_SPHERE, size=[NEAR, 0, 0], **ghost)

    def reward_weights(self) -> Mapping[Term, float]:
        gentle: dict[Term, float] = {
            terms.action_rate: -0.05,
            joint_speed: -0.02,
            terms.torque: -0.05,
        }
        return {reaching: 2.0, aligned: 1.0, gripping: 1.0, carrying: 6.0, **gentle}

    def reset(self, sim: Sim) -> Start:
        xp, start, draws = sim.xp, super().reset(sim), sim.random.uniform(-0.5, 0.5, (7,))
        place = self.centre + draws[:, :3] * np.array([AREA, AREA, 0])
        turn = xp.stack([xp.cos(np.pi * draws[:, 2]), xp.sin(np.pi * draws[:, 2])], 1)
        before, after = start.qpos[:, : self._at], start.qpos[:, self._at + 7 :]
        start.qpos = xp.concatenate([before, place, turn @ np.eye(4)[::3], after], 1)
        start.qpos = xp.where(draws[:, 6:] + 0.5 < self.practice, self._in_hand, start.qpos)
        middle = self.centre + np.array([0, 0, np.mean(GOALS)])
        start.memory["goal"] = goal = middle + draws[:, 3:6] * np.array([AREA, AREA, np.ptp(GOALS)])
        is_marker = (np.arange(sim.model.nmocap) == self._marker)[:, None]
        start.mocap_pos = xp.where(is_marker, goal[:, None], sim.mocap_pos)
        return self.holding(sim, start, self.drive.angles(start))

    def target(self, sim: Sim, memory: Memory, action: Array) -> Array:
        return super().target(sim, memory, action * self._boost)

    def judge(self, robot: Reading) -> Outcome:
        outcome, miss = super().judge(robot), robot.xp.sqrt(squares(to_goal(robot)) + 1e-12)
        is_held = squares(to_cube(robot)) < SIDE**2
        outcome.info = outcome.info | {"goal_error": miss, "success": is_held & (miss < NEAR)}
        return outcome
