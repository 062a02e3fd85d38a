"""`Joystick`: any legged robot, following a commanded velocity."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from surefoot import Array, ConfigError, Memory, Outcome, Sim, Start, Tree, read_setting
from surefoot.robots import rewards as terms
from surefoot.robots.arguments import is_traced, keeps_arguments, positive
from surefoot.robots.files import Source
from surefoot.robots.gait import Gait, slowing
from surefoot.robots.legged import Legged
from surefoot.robots.reading import Reading, Term
from surefoot.robots.robot import EPISODE, Robot
from surefoot.robots.stance import Stance
from surefoot.robots.symmetry import Permutation, Symmetry
from surefoot.robots.terrain import Terrain, Uneven, make_ground, scan_mirror

_STANDING_SHARE = 0.1
"""The share of the random commands that are to stand still."""
_SPLAY = 0.3
"""On rough ground a quadruped stands wider, by these radians, so that it does not roll over."""
_COMMAND_UNITS = {"forward": "m/s", "sideways": "m/s", "yaw": "rad/s"}


class Joystick(Legged):
    """Follows a forward speed, a sideways speed and a rate of turn. A fall ends the episode.

    It takes the arguments of `Legged` and of `Robot` too. All that is left as None is worked out
    from the file, and `print(task)` shows the result.

    Args:
        model: The path of an MJCF or URDF file, an `MjSpec`, or another robot.
        feet: The names of two, four or six geoms, sites or bodies.
        command: A fixed (forward, sideways, yaw), in place of a new one every three seconds.
        command_range: The lowest and the highest of the random commands, as two such rows.
        stride: The seconds from one step of a foot to its next.
        step_height: How high a foot is lifted, in m.
        gait: That entry of an export's description, in place of the motion that is worked out.
        terrain: `"flat"`, `"rough"`, one kind of rough ground such as `"stairs_up"`, or your own
            heights `[y, x]` in m, as an array or the path of a .npy file.
        terrain_level: From 0 to 1, in place of the curriculum. It scales your own heights.
        terrain_seed: Seeds the bumps and the blocks.
        terrain_cell: The distance between your own heights, by default 0.05 m.
    """

    sensed = ("command", "gait_command", "clock", *Legged.sensed)
    flat_recipe: str | None = None
    """The `recipe` on flat ground, for a robot that has its own."""

    @keeps_arguments
    def __init__(
        self,
        model: Source | Robot,
        feet: Sequence[str] | None = None,
        *,
        command: Sequence[float] | None = None,
        command_range: Sequence[Sequence[float]] | None = None,
        stride: float | None = None,
        step_height: float | None = None,
        gait: Mapping[str, Any] | None = None,
        terrain: Terrain = "flat",
        terrain_level: float | None = None,
        terrain_seed: int | None = None,
        terrain_cell: float | None = None,
        **options: Any,
    ) -> None:
        self.command = command
        self._gait = _read_commands(command_range), stride, step_height, gait
        self._terrain = terrain, terrain_level, terrain_seed, terrain_cell
        self.splay = 0.0 if isinstance(terrain, str) and terrain == "flat" else _SPLAY
        super().__init__(model, feet, **options)
        self._lean_noise = self.selector("down")[:, :2]
        if type(self).recipe is None:  # a subclass may name its own
            is_biped = len(self.feet) == 2
            flat = self.flat_recipe or ("any biped" if is_biped else "any quadruped")
            is_rough = isinstance(self.ground, Uneven) and not is_biped
            self.recipe = "surefoot/Go1Rough" if is_rough else flat

    def build(self, posture: Stance) -> None:
        scales, dt = posture.scales, self.control_period
        commands, stride, lift, given = self._gait
        self.ground = make_ground(*self._terrain, posture, self.ground)
        slow = slowing(posture, self.servos, dt)
        usual = scales.commands / slow * [1, posture.can_sidestep(), 1] + 0.0  # no negative zero
        self.command_range = usual if commands is None else commands
        usual_stride, usual_lift = scales.stride * slow, scales.step_height / slow
        if isinstance(self.ground, Uneven) and len(self.feet) > 2:
            usual_stride, usual_lift = max(usual_stride, scales.rough_stride), scales.rough_lift
        self.step_height = positive("step_height", lift, usual_lift)
        stride = positive("stride", stride, usual_stride, above=0, at_most=EPISODE)
        stride = len(given["clock"]) * dt if given else min(stride, EPISODE)
        self.gait = Gait(posture, self.servos, stride, self.step_height, dt)
        self.gait.tilt += self.ground.slope
        if given:
            self.standing = self.gait.adopt(given)
        axes = posture.data.xaxis[posture.joints[posture.learnt]]
        self.sideways = (np.abs(axes[:, 1]) < 0.6) & (self.units == 1) & (not posture.is_sprawled)
        """A mask of the joints that do not swing a leg forward."""
        super().build(posture)

    def reward_weights(self) -> Mapping[Term, float]:
        many = len(self.feet) > 2
        weights = {term: both[many] for term, both in terms.WALKING.items()}
        return weights | (terms.ON_TERRAIN if many and isinstance(self.ground, Uneven) else {})

    @property
    def command(self) -> Array | None:
        """The fixed (forward, sideways, yaw), or None for random ones."""
        return self._command

    @command.setter
    def command(self, value: Array | None) -> None:
        if not is_traced(value):
            value = read_setting("command", value, tuple[float, ...] | None)
        if value is not None and np.shape(value) != (3,):
            raise ConfigError(f"command must be (forward, sideways, yaw), not {value}.")
        self._command = value

    @property
    def terrain(self) -> Terrain:
        return self._terrain[0]

    def known_mirrors(self, sides: Symmetry) -> dict[str, Permutation]:
        return {"heights": scan_mirror(sides.feet)}

    def describe(self) -> dict[str, Any]:
        commands = self.command_range if self.command is None else [self.command] * 2
        return super().describe() | {"command_range": commands}

    def facts(self) -> dict[str, str]:
        axes = zip(_COMMAND_UNITS.items(), *self.command_range, strict=True)
        stride = len(self.gait.clock) * self.control_period
        return super().facts() | {
            "Gait": f"a stride of {stride:.2f} s, with the feet lifted {self.step_height:.3f} m",
            "Commands": ", ".join(f"{name} {a:.2g} to {b:.2g} {u}" for (name, u), a, b in axes),
        }

    def reset(self, sim: Sim) -> Start:
        start = super().reset(sim)
        start.memory |= self.gait.initial_memory(sim.xp, sim.random.uniform() > 0.5)
        start.memory["command"] = sim.xp.zeros((sim.size, 3))
        return start

    def target(self, sim: Sim, memory: Memory, action: Array) -> Array:
        return super().target(sim, memory, action) + self.gait.offsets(sim.xp, memory)

    def judge(self, robot: Reading) -> Outcome:
        outcome, memory = super().judge(robot), robot.memory
        progress, level = self.ground.track_progress(memory, robot, outcome.terminated)
        errors = {"velocity_error": robot.velocity_error, "yaw_error": robot.yaw_error}
        outcome.info = errors | level | outcome.info
        outcome.memory = memory | progress | {"phase": self.gait.next_phase(memory)}
        return outcome

    def update(self, sim: Sim, memory: Memory) -> Memory:
        xp, (low, high), draws = sim.xp, self.command_range, sim.random.uniform(0, 1, (4,))
        fresh = (low + draws[:, :3] * (high - low)) * (draws[:, 3:] > _STANDING_SHARE)
        command = xp.where(self.begins_bout(memory), fresh, memory["command"])
        if self.command is not None:
            command = 0 * command + xp.asarray(self.command)
        memory = super().update(sim, memory) | {"command": command}
        lean = Reading(self, sim, memory).down[:, :2] + memory["noise"] @ self._lean_noise
        return memory | self.gait.update(xp, memory, command, lean)

    def observe(self, sim: Sim, memory: Memory) -> Tree:
        obs, robot = super().observe(sim, memory), Reading(self, sim, memory)
        if isinstance(self.ground, Uneven):
            up = np.array([0, 0, 1.0])  # from the trunk and the soles to the ground that they need
            trunk = robot.position - (self.trunk.ground + self.height) * up
            feet = robot.soles - np.outer(self.sole_heights, up)
            obs["heights"] = self.ground.scan(sim.xp, trunk, robot.axes, feet)
        return obs


def _read_commands(given: Sequence[Sequence[float]] | None) -> np.ndarray | None:
    if given is None:
        return None
    rows = given if isinstance(given, (Sequence, np.ndarray)) else [given]
    rows = [read_setting("command_range", row, tuple[float, ...]) for row in rows]
    if list(map(len, rows)) != [3, 3] or np.greater(*rows).any():
        raise ConfigError(
            "command_range must be the lowest (forward, sideways, yaw) and then the highest, "
            f"such as [[-0.5, -0.4, -0.7], [1.0, 0.4, 0.7]], not {given}."
        )
    return np.array(rows)
