"""`Imitate`: any legged robot, copying a motion clip."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from surefoot import Array, ConfigError, Control, Memory, Outcome, Sim, Start, Tree, read_setting
from surefoot.robots import rewards as terms
from surefoot.robots.anatomy import ancestors
from surefoot.robots.arguments import keeps_arguments
from surefoot.robots.clip import fit_clip
from surefoot.robots.files import Source
from surefoot.robots.ghost import add_ghost, visible_geoms
from surefoot.robots.legged import Legged
from surefoot.robots.legs import limb_ends
from surefoot.robots.motion import Motion, read_motion
from surefoot.robots.posture import GRAVITY
from surefoot.robots.reading import Reading, Term, squares
from surefoot.robots.robot import Robot
from surefoot.robots.shapes import gap
from surefoot.robots.simplify import collide_parts, waist_joints
from surefoot.robots.stance import Stance

_OFF_IN_HEIGHT, _OFF_IN_ANGLE = 0.25, 0.8
_RETRIES, _RUN_UP = 0.6, (0.4, 2.0)
"""The share of the failures that are tried again, from these seconds before."""
_NEAR, _NEAR_LEGS = 0.03, 0.08
"""In fast physics a part can touch only what it comes within these metres of in the clip. Legs
stray further from it, to keep their balance."""


def row(robot: Reading, table: np.ndarray) -> Array:
    """Each robot's row of one of the clip's tables."""
    return robot.xp.asarray(table)[robot.memory["frame"]]


def clip_error(robot: Reading) -> Array:
    """The angles of the joints clip.corrected, less their row of clip.angles, in rad."""
    measured = robot.angles + robot.task.servos.pose + robot.memory["offsets"]
    return (measured - row(robot, robot.task.clip.angles))[:, robot.task.corrected]


def corrected_speeds(robot: Reading) -> Array:
    """The speeds of those joints, in rad/s."""
    return robot.speeds[:, robot.task.corrected]


def turn(robot: Reading) -> Array:
    """The axis that would turn the trunk to the row of clip.axes, times the sine of the angle."""
    change = robot.axes.swapaxes(1, 2) @ row(robot, robot.task.clip.axes)
    return (change - change.swapaxes(1, 2))[:, [2, 0, 1], [1, 2, 0]] / 2


def cues(robot: Reading) -> Array:
    """The row of clip.cues."""
    return row(robot, robot.task.clip.cues)


def _misses(robot: Reading) -> Array:
    """`[size, parts, 3]`: from each rigid part to the clip's, both about their own trunk."""
    places = robot.sim.xpos[:, robot.task.parts]
    return row(robot, robot.task.places) - (places - places[:, :1])


def _alike(robot: Reading) -> Array:
    """The cosine of the angle between the trunk and the clip's."""
    return ((robot.axes * row(robot, robot.task.clip.axes)).sum((1, 2)) - 1) / 2


def _lag(robot: Reading) -> Array:
    return row(robot, robot.task.clip.velocity) - robot.task.trunk.velocity(robot.sim)


def _toppling(robot: Reading) -> Array:
    """How much further than in the clip the trunk would go past the standing feet, if unchecked."""
    clip, feet = robot.task.clip, robot.soles - robot.position[:, None]
    lean = (row(robot, clip.shares)[..., None] * (row(robot, clip.feet) - feet)).sum(1)
    return lean - _lag(robot) * np.sqrt(robot.task.height / GRAVITY)


def balance(robot: Reading) -> Array:
    return 1 / (1 + squares(_toppling(robot)) / (0.1 * robot.task.height) ** 2)


def bodies(robot: Reading) -> Array:
    return 1 / (1 + squares(_misses(robot)).mean(1) / (0.1 * robot.task.height) ** 2)


def joints(robot: Reading) -> Array:
    return robot.xp.exp(
        -((clip_error(robot) / robot.task.units[robot.task.corrected]) ** 2).mean(1) / 0.2**2
    )


def facing(robot: Reading) -> Array:
    return robot.xp.exp(-2 * (1 - _alike(robot)) / 0.3**2)


def velocity(robot: Reading) -> Array:
    return robot.xp.exp(-squares(_lag(robot)) / (0.5 * robot.task.pace) ** 2)


def spin(robot: Reading) -> Array:
    return robot.xp.exp(-squares(robot.spin - row(robot, robot.task.clip.spin)) / 2**2)


class Imitate(Legged):
    """Copies a clip with all its joints. The episode ends with the clip, or when it strays.

    Args:
        robot: The path of an MJCF or URDF file, an `MjSpec`, or another robot. The other arguments
            are those of `Legged` and of `Robot`.
        motion: The path of a CSV or `.npz` file, or an array with the robot's `qpos` in each row.
        fps: The frames a second, unless the file says.
        start: The seconds into the clip at which every episode begins. By default that is drawn,
            and more often just before a failure.
    """

    scoring = MappingProxyType({**Legged.scoring, "start": 0})
    sensed = ("spin", "down", "last_action")
    whole_body, recipe = True, "surefoot/G1Imitate"

    @keeps_arguments
    def __init__(
        self,
        robot: Source | Robot,
        motion: Motion,
        fps: float | None = None,
        *,
        start: float | None = None,
        **options: Any,
    ) -> None:
        self._motion = motion, fps
        self.start = read_setting("start", start, float | None, at_least=0)
        if options.get("motors") or options.get("mirror"):
            raise ConfigError("A clip moves every motor, and has no mirror. Leave those out.")
        seen = {"clip_error": (0.01, clip_error), "corrected_speeds": (1.0, corrected_speeds)}
        seen |= {"turn": (0.03, turn), "cues": (0.0, cues)}
        options["observations"] = seen | (options.get("observations") or {})
        options["mirror"] = False
        super().__init__(robot, **options)
        self.max_episode_steps = self._last = len(self._qpos) - 1
        if (self.start or 0) >= (seconds := self._last * self.control_period):
            raise ConfigError(f"start is in seconds, and the clip lasts only {seconds:.3g}.")

    def build(self, posture: Stance) -> None:
        plain, root = posture.model, posture.anatomy.root
        frames = read_motion(*self._motion, [plain.joint(x).name for x in posture.anatomy.joints])
        self.clip = clip = fit_clip(frames, posture, self.servos, self.control_period)
        self._parts = np.unique(plain.body_weldid[plain.body_rootid == root])
        self._ends = np.flatnonzero(np.isin(self._parts, [root, *limb_ends(plain)]))
        bearing = [leg.body for leg in posture.legs] + list(self.grounded(posture))
        bearing += plain.jnt_bodyid[waist_joints(posture)].tolist()
        carrying = [x for body in bearing for x in ancestors(plain, body)]
        moves = posture.motion[np.isin(plain.dof_bodyid, carrying)][:, posture.learnt]
        self.corrected = np.flatnonzero(moves.any(0))
        """The motors that bear weight, and so get an action. The others just play the clip."""
        self.action_space = Box(-1, 1, self.corrected.shape, np.float32)
        super().build(posture)
        self.parts = np.array([self.model.body(plain.body(x).name).id for x in self._parts])
        self._qpos, self._qvel = self.drive.from_plain(clip.qpos), clip.qvel[:, self.drive.dofs]
        self._ghost = np.concatenate([x[:, self._parts] for x in (clip.xpos, clip.xquat)], 2)
        places = self._ghost[..., :3] - self._ghost[:, :1, :3]
        # A simulation's bodies are one substep behind it.
        self.places = places - np.diff(places, axis=0, prepend=places[:1]) / self.substeps
        """`[rows, parts, 3]`: where the clip has the bodies `parts`, from the trunk."""
        for table in (*clip[:-1], self._qpos, self._qvel, self._ghost, self.places):
            table.flags.writeable = False  # so that no engine has to watch it for changes

    def grounded(self, posture: Stance) -> Sequence[int]:
        return [x for x, y in self.clip.parts.items() if y.bottoms.min() < posture.ground + _NEAR]

    def edit(self, posture: Stance) -> None:
        seen, parts, model = visible_geoms(posture), self.clip.parts, posture.model
        legs = {x for leg in posture.legs for x in model.jnt_bodyid[leg.joints]}

        def may_meet(a: int, b: int) -> bool:
            near = _NEAR_LEGS if {a, b} <= legs else _NEAR
            return a not in ancestors(model, b) and gap(parts[a], parts[b]) < near

        super().edit(posture)
        if self.physics == "fast":
            collide_parts(posture, may_meet)
        add_ghost(posture, self._parts.tolist(), seen)

    def reward_weights(self) -> Mapping[Term, float]:
        alike = {bodies: 1.5, balance: 0.75, joints: 0.25, facing: 0.5, velocity: 0.5, spin: 0.25}
        return {terms.alive: 3.0} | alike | {terms.action_rate: -0.2, terms.torque: -0.02}

    def facts(self) -> dict[str, str]:
        return super().facts() | {"Clip": f"{self._last * self.control_period:.2f} s"}

    def describe(self) -> dict[str, Any]:
        names = ("angles", "targets", "axes", "cues")
        clip = {name: getattr(self.clip, name) for name in names}
        scale, clip["corrected"] = self.action_scale * self.units[self.corrected], self.corrected
        clip["height"] = self.trunk.position(Start(self._qpos))[0, 2] - self.trunk.ground
        return super().describe() | {"action_scale": scale, "clip": clip}

    def reset(self, sim: Sim) -> Start:
        xp, start, (luck, when) = sim.xp, super().reset(sim), sim.random.uniform(0, 1, (2,)).T
        if self.start is None:
            again = sim.previous["frame"] - (_RUN_UP[0] + when * np.ptp(_RUN_UP)) / sim.dt
            retries = (sim.previous["failed"] > 0) & (luck < _RETRIES)
            frame = xp.where(retries, again, (1.05 * when - 0.05) * self._last)
        else:
            frame = 0 * when + self.start / sim.dt
        frame = xp.clip(frame, 0, self._last - 1).astype(int)
        jitter = sim.random.uniform(-0.02, 0.02, self.units.shape) * self.units
        start.qpos = self.drive.turned(xp.asarray(self._qpos)[frame], jitter)
        start.qvel = xp.asarray(self._qvel)[frame]
        start.memory |= {"frame": frame, "failed": 0 * when}
        start.mocap_pos, start.mocap_quat = self._beside(sim, frame, start)
        return self.holding(sim, start, xp.asarray(self.clip.targets)[frame])

    def target(self, sim: Sim, memory: Memory, action: Array) -> Array:
        played = sim.xp.asarray(self.clip.targets)[memory["frame"]]
        return played + self.action_scale * action @ np.diag(self.units)[self.corrected]

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        control = super().control(sim, memory, action)
        control.mocap_pos, control.mocap_quat = self._beside(sim, self._next(sim, memory), sim)
        return control

    def judge(self, robot: Reading) -> Outcome:
        xp, frame = robot.xp, self._next(robot.sim, robot.memory)
        robot.memory = robot.memory | {"frame": frame}
        outcome = super().judge(robot)
        failed = self.has_fallen(robot)
        outcome.truncated = (frame == self._last) & ~failed
        error = xp.sqrt(squares(_misses(robot)[:, 1:]) + 1e-12).mean(1)
        outcome.info = {"body_error": error, "success": outcome.truncated} | outcome.info
        outcome.memory = robot.memory | {"failed": 1.0 * failed}
        return outcome

    def has_fallen(self, robot: Reading) -> Array:
        heights = robot.sim.xpos[:, self.parts, 2] - row(robot, self._ghost)[..., 2]
        is_off = robot.xp.abs(heights[:, self._ends]).max(1) > _OFF_IN_HEIGHT
        return is_off | (_alike(robot) < np.cos(_OFF_IN_ANGLE))

    def observe(self, sim: Sim, memory: Memory) -> Tree:
        """A critic also knows how far the ends of the limbs and the velocity are off."""
        obs, robot = super().observe(sim, memory), Reading(self, sim, memory)
        trunk = sim.xp.stack([_lag(robot), _toppling(robot)], 1)
        off = sim.xp.concatenate([trunk, _misses(robot)[:, self._ends[1:]]], 1)
        more = [obs["privileged"], (off @ robot.axes).reshape(sim.size, -1)]
        return obs | {"privileged": sim.xp.concatenate(more, 1)}

    def _next(self, sim: Sim, memory: Memory) -> Array:
        return sim.xp.minimum(memory["frame"] + 1, self._last)

    def _beside(self, sim: Sim, frame: Array, state: Any) -> tuple[Array, Array]:
        """The poses of the mocap bodies, with the ghost beside a robot that has `state.qpos`."""
        xp, ghost, count = sim.xp, sim.xp.asarray(self._ghost)[frame], len(self.parts)
        shift = (self.trunk.position(state) - ghost[:, 0, :3]) * np.array([1, 1, 0])
        places = ghost[..., :3] + shift[:, None] + np.array([self.height, 0, 0])
        poses = (sim.mocap_pos, places), (sim.mocap_quat, ghost[..., 3:])
        pos, quat = (xp.concatenate([own[:, :-count], x], 1) for own, x in poses)
        return pos, quat
