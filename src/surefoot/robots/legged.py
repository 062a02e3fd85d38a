"""`Legged`: a robot that stands on two, four or six feet, and can be pushed and fall."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from surefoot import Array, ConfigError, Control, Memory, Outcome, Sim, Start, read_setting
from surefoot.robots import rewards as terms
from surefoot.robots.anatomy import Anatomy
from surefoot.robots.arguments import PerJoint, Range, keeps_arguments, positive, read_range
from surefoot.robots.files import RobotFile, Source
from surefoot.robots.ground import Ground, lay_floor
from surefoot.robots.legs import free_trunk
from surefoot.robots.posture import Pose
from surefoot.robots.randomization import CENTRE_OF_MASS, PAYLOAD, Cargo
from surefoot.robots.reading import Reading, Term
from surefoot.robots.robot import Robot
from surefoot.robots.simplify import simplify
from surefoot.robots.stance import Forward, Stance
from surefoot.robots.trunk import Trunk

BOUT, _PUSH = 3.0, 0.1
"""An episode is made of bouts of these seconds, each with one push of these in its middle."""
_LIGHTEST = 0.4
"""The share of its own mass that a trunk can lose."""


class Legged(Robot):
    """A robot on its feet. By itself it learns to keep standing, and a fall ends the episode.

    Args:
        model: As `Robot` takes it, with all of that class's other arguments.
        feet: The names of two, four or six geoms, sites or bodies.
        trunk: The body that carries the legs. It is given a free joint if it has none.
        forward: The axis that the robot faces along in its file.
        height: How high it should carry its trunk, in m.
        push: The hardest push of a randomized episode, in N.
        payload: The least and the most that such an episode adds to the trunk, as shares of the
            robot's mass.
    """

    sensed = ("spin", "down", *Robot.sensed)
    privileged = ("velocity", "height", "foot_heights", "push", "friction", "mass")
    whole_body: ClassVar[bool] = False
    """Whether actions move all motors by default, and not just those of the legs."""
    splay = 0.0
    """The radians by which a quadruped's legs are spread, unless it is given a pose."""
    ground: Ground

    @keeps_arguments
    def __init__(
        self,
        model: Source | Robot,
        feet: Sequence[str] | None = None,
        *,
        trunk: str | None = None,
        forward: Forward | None = None,
        height: float | None = None,
        push: float | None = None,
        payload: Range = PAYLOAD,
        **options: Any,
    ) -> None:
        feet = read_setting("feet", feet, tuple[str, ...] | None)
        forward = read_setting("forward", forward, Forward | None)
        self._given = (
            feet,
            trunk,
            forward,
            read_setting("height", height, float | None, above=0),
            push,
        )
        self._payload = read_range("payload", payload, above=-1)
        super().__init__(model, **options)

    def stand(
        self,
        file: RobotFile,
        pose: Pose | None,
        motors: Sequence[str] | None,
        max_torque: PerJoint | None,
    ) -> Stance:
        feet, trunk, forward, height, push = self._given
        lay_floor(file, root := free_trunk(file, feet, trunk))
        anatomy = Anatomy(file, root, max_torque)
        if motors is None and self.whole_body:
            motors = [motor.name for motor in anatomy.motors] or None
        stance = Stance(anatomy, pose, motors, feet, forward, height, self.splay)
        self.feet = tuple(leg.foot for leg in stance.legs)
        self.height, self.pace = height or stance.height, stance.scales.pace
        self.push = positive("push", push, stance.scales.push, at_least=0)
        _, across, self.sole_heights = stance.centres.T
        self.foot_sides = across - across.mean()
        """How far to the left of their middle the feet stand."""
        self.ground = stance.survey.ground(stance.ground, self.sole_heights)
        return stance

    def build(self, posture: Stance) -> None:
        spec, sites = posture.anatomy.spec, []
        floor = spec.geoms[posture.survey.floor]
        for foot, (body, centre) in posture.tips().items():
            place = posture.in_body(body, centre)
            sites.append(spec.bodies[body].add_site(name=f"sole of {foot}", pos=place, group=5))
            sites[-1].fromto[0] = np.nan  # which a default of the file's may have
        super().build(posture)
        self.ground.fill_model(self.model)
        self.trunk, self.floor = Trunk(self.model, posture), floor.id
        self.sole_sites = np.array([site.id for site in sites])
        least = -_LIGHTEST * self.model.body_mass[self.trunk.heaviest]
        if (payload := self._payload * self.mass)[1] < least:
            raise ConfigError(f"payload must be at least {least / self.mass:.2g} for this trunk.")
        self.cargo = Cargo(self.trunk.heaviest, payload.clip(least), CENTRE_OF_MASS * self.height)

    def edit(self, posture: Stance) -> None:
        if self.physics == "fast":
            simplify(posture, self.ground, self.grounded(posture))
        self.ground.add_to_spec(posture)

    def grounded(self, posture: Stance) -> Sequence[int]:
        """The bodies besides the feet that can touch the ground in fast physics."""
        return ()

    def reward_weights(self) -> Mapping[Term, float]:
        kept = (terms.alive, terms.height, terms.tilt, terms.action_rate, terms.torque)
        return {term: terms.WALKING[term][len(self.feet) > 2] for term in kept}

    def describe(self) -> dict[str, Any]:
        described = super().describe()
        described["trained_on"] |= {"payload": self._payload, "push": self.push}
        frame = {"trunk": self.trunk.name, "trunk_frame": self.trunk.frame.round(12) + 0}
        return described | frame | {"height": self.height}

    def facts(self) -> dict[str, str]:
        return super().facts() | {
            "Trunk": f"{self.trunk.name}, {self.height:.3f} m high",
            "Feet": ", ".join(self.feet),
            "Ground": self.ground.summary,
            "Pushes": f"up to {self.push:.3g} N, if randomized",
        }

    def reset(self, sim: Sim) -> Start:
        xp, start = sim.xp, super().reset(sim)
        heading, (place, progress) = sim.random.uniform(-np.pi, np.pi), self.ground.start(sim)
        start.qpos = self.trunk.placed(xp, start.qpos, place, heading * self.ground.any_heading)
        start.memory |= progress | {"push": xp.zeros((sim.size, 3))}
        start.memory["soles"] = xp.zeros((sim.size, len(self.feet), 3))
        return start

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        ctrl = super().control(sim, memory, action).ctrl
        return Control(ctrl, self.trunk.wrench(sim, self.current_push(memory)))

    def judge(self, robot: Reading) -> Outcome:
        xp, outcome = robot.xp, super().judge(robot)
        outcome.terminated = fell = self.has_fallen(robot)
        outcome.reward = xp.where(fell, terms.FALL, xp.maximum(outcome.reward, 0))
        return outcome

    def has_fallen(self, robot: Reading) -> Array:
        """The trunk has tilted by 60 degrees, or sunk to half its height."""
        return (robot.down[:, 2] > -0.5) | (robot.height < 0.5 * self.height)

    def update(self, sim: Sim, memory: Memory) -> Memory:
        xp, (bearing, force) = sim.xp, sim.random.uniform(0, 1, (2,)).T
        bearing, force = 2 * np.pi * bearing, (1 + 2 * force) / 3 * self.push * sim.randomized
        push = xp.stack([force * xp.cos(bearing), force * xp.sin(bearing), 0 * force], 1)
        return super().update(sim, memory) | {
            "soles": sim.site_xpos[:, self.sole_sites],
            "push": xp.where(self.begins_bout(memory), push, memory["push"]),
        }

    def begins_bout(self, memory: Memory) -> Array:
        """`[size, 1]`"""
        return (memory["step"] % round(BOUT / self.control_period) == 0)[:, None]

    def current_push(self, memory: Memory) -> Array:
        """`[size, 3]`: the force on the trunk during this step, in the world's axes."""
        period, length = (round(seconds / self.control_period) for seconds in (BOUT, _PUSH))
        return memory["push"] * ((memory["step"] + period // 2) % period < length)[:, None]
