"""`Reading`: all that a term of a reward or of an observation can know of a batch of robots."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from surefoot import Array, Memory, Sim
from surefoot.robots.ground import GroundBeneath


def squares(x: Array) -> Array:
    return (x * x).sum(-1)


class Reading:
    """The robots as they truly are. Arrays are `[size, ...]`, in SI units.

    Vectors are in the trunk's frame, with x forward, y to the left and z up. Joints are in the
    order of the actions, and feet in that of `task.feet`. What concerns a trunk or feet needs a
    `Legged` task, and what concerns a command or a gait needs a `Joystick`.

    Attributes:
        task: The `Robot` itself.
        xp: NumPy, or `jax.numpy`.
        action: The one that led to this state.
        last_action: For a reward, the one before that. For an observation, that same one.
    """

    def __init__(
        self,
        task: Any,
        sim: Sim,
        memory: Memory,
        action: Array = None,
        before: Memory | None = None,
    ) -> None:
        self.task, self.sim, self.xp, self.memory = task, sim, sim.xp, memory
        self.last_action, self._before = memory["action"], before or memory
        self.action = self.last_action if action is None else action

    @cached_property
    def angles(self) -> Array:
        """The joints' angles, less those of the standing pose."""
        return self.task.drive.angles(self.sim) - self.task.servos.pose

    @cached_property
    def speeds(self) -> Array:
        return self.task.drive.speeds(self.sim)

    @cached_property
    def torques(self) -> Array:
        return self.task.drive.torques(self.sim)

    @cached_property
    def position(self) -> Array:
        """The trunk's, in the world."""
        return self.task.trunk.position(self.sim)

    @cached_property
    def axes(self) -> Array:
        """`[size, 3, 3]`: the trunk's, as columns."""
        return self.task.trunk.axes(self.sim)

    @cached_property
    def velocity(self) -> Array:
        return (self.task.trunk.velocity(self.sim)[:, None] @ self.axes)[:, 0]

    @cached_property
    def spin(self) -> Array:
        """The trunk's angular velocity."""
        return self.task.trunk.spin(self.sim)

    @cached_property
    def down(self) -> Array:
        """The direction of gravity."""
        return -self.axes[:, 2]

    @property
    def ground_normal(self) -> Array:
        """The normal of the plane that best fits the ground beneath the trunk."""
        return self._beneath.normal

    @cached_property
    def height(self) -> Array:
        """The trunk's height above that plane."""
        return self.task.trunk.height(self.sim) - self._beneath.trunk

    @property
    def mass(self) -> Array:
        """The trunk's, with its payload."""
        return self.sim.parameter("body_mass")[:, self.task.trunk.heaviest]

    @property
    def push(self) -> Array:
        """The force that shoves the trunk."""
        return (self.task.current_push(self.memory)[:, None] @ self.axes)[:, 0]

    @property
    def friction(self) -> Array:
        return self.sim.parameter("geom_friction")[:, self.task.floor, 0]

    @cached_property
    def soles(self) -> Array:
        """`[size, feet, 3]`: the middle of each, in the world."""
        return self.sim.site_xpos[:, self.task.sole_sites]

    @cached_property
    def foot_places(self) -> Array:
        """`[size, feet, 3]`, from the trunk."""
        return (self.soles - self.position[:, None]) @ self.axes

    @cached_property
    def foot_heights(self) -> Array:
        """Each foot's height above the ground beneath it."""
        return self.soles[..., 2] - self.task.sole_heights - self._beneath.feet

    @cached_property
    def foot_velocities(self) -> Array:
        """`[size, feet, 3]`: over the last step, in the world's frame."""
        before = self._before["soles"]  # which is zero before an episode's first step
        return (self.soles - before) * (before != 0) / self.sim.dt

    @property
    def command(self) -> Array:
        """Forward speed, sideways speed and rate of turn."""
        return self.memory["command"]

    @cached_property
    def velocity_error(self) -> Array:
        return self.xp.sqrt(squares(self.command[:, :2] - self.velocity[:, :2]) + 1e-12)

    @cached_property
    def yaw_error(self) -> Array:
        return self.xp.abs(self.command[:, 2] - self.spin[:, 2])

    @property
    def gait_command(self) -> Array:
        return self.memory["gait_command"]

    @property
    def moving(self) -> Array:
        """1, or 0 where the legs are to stand still."""
        return self.memory["moving"]

    @property
    def clock(self) -> Array:
        return self.task.gait.current_row(self.xp, self.task.gait.clock, self.memory)

    @property
    def wanted_foot_heights(self) -> Array:
        """The heights that the gait asks of the feet."""
        return self.task.gait.current_row(self.xp, self.task.gait.heights, self.memory)

    @cached_property
    def _beneath(self) -> GroundBeneath:
        return self.task.ground.beneath(self.xp, self.position, self.axes, self.soles)


Term = Callable[[Reading], Array]
