"""`Robot`: a robot as its file describes it, with servos, noise, delays and randomization."""

import copy
import json
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self

import numpy as np
from gymnasium.spaces import Box

from surefoot import (
    Array,
    ConfigError,
    Control,
    Memory,
    Mirror,
    Outcome,
    Sim,
    Start,
    Task,
    Tree,
    read_setting,
)
from surefoot.robots import rewards as terms
from surefoot.robots import symmetry
from surefoot.robots.anatomy import Anatomy, main_root
from surefoot.robots.arguments import (
    PerJoint,
    Range,
    is_traced,
    keeps_arguments,
    positive,
    read_range,
)
from surefoot.robots.deployment import describe_loop
from surefoot.robots.drive import MotorModel
from surefoot.robots.files import RobotFile, Source, read
from surefoot.robots.meshes import Packages
from surefoot.robots.observations import MIRRORS, PARTS, Observations, columns, own_parts
from surefoot.robots.physics import build_model
from surefoot.robots.posture import Pose, Posture
from surefoot.robots.probe import find_mirror
from surefoot.robots.randomization import FRICTION, STRENGTH, Cargo, draw_fields
from surefoot.robots.reading import Reading, Term
from surefoot.robots.servos import Stiffness, action_scale_for, tune

EPISODE, LONGEST_PERIOD = 20.0, 0.1
"""In seconds."""
_MOST_DELAYED_STEPS = 500


class Robot(Task):
    """A robot whose actions move its servos' targets about a pose. Every robot's task is one.

    Give it `rewards` and `observations` to make a task of your own, or subclass it. All that is
    left as None is worked out from the file, and `print(task)` shows the result.

    Args:
        model: The path of an MJCF or URDF file, an `MjSpec`, or another robot.
        packages: Folders by ROS package name, for meshes that are not found from the file's place.
        physics: `"fast"` is simplified for training. `"full"` has the file's own collisions,
            solver and time step.
        pose: How it rests: the name of a keyframe, or angles by joint name.
        motors: The joints that actions move. The others hold the pose.
        kp: The servos' stiffness: one value, or values by joint name. `"estimate"` sets aside the
            gains of the file's own position servos.
        kd: Their damping, likewise. It comes on top of the joints' own.
        max_torque: Their limits, likewise. A joint without a motor is given one.
        armature: The inertia of their rotors, likewise, in kg m².
        motor: A function `(sim, torque, speed)` that gives the torque that the motors deliver,
            when the servos ask for `torque`. It runs at every substep.
        action_scale: The radians that an action of 1 adds to a servo's target.
        control_period: The seconds from one action to the next.
        rewards: Weights by name, and terms of your own: a function of a `Reading`, or a weight
            and such a function.
        observations: More parts for `state`, by name: a function of a `Reading`, or its largest
            noise and such a function.
        mirror: A `Mirror` in place of the derived one, or False for none.
        noise: Scales the sensors' noise.
        latency: The longest delay of a randomized episode's actions in s, or the shortest and the
            longest. Any other episode has the shortest.
        encoder_offset: The largest offset of a randomized episode's encoders, in rad.
        friction: The lowest and the highest that a randomized episode has.
        strength: Likewise, as factors on each motor's torque.
    """

    scoring: Mapping[str, Any] = MappingProxyType({"physics": "full"})
    episode: ClassVar[float] = EPISODE
    """The seconds that an episode may last."""
    sensed: ClassVar[tuple[str, ...]] = ("angles", "speeds", "last_action")
    """The parts of `state`, which is all that the real robot knows."""
    privileged: ClassVar[tuple[str, ...]] = ()
    """What a critic knows besides."""
    relative: ClassVar[bool] = False
    """Whether actions move the targets about the joints' present angles, and not about the pose."""
    action_space: Box
    cargo: Cargo | None = None
    arguments: dict[str, Any]
    builder: Callable[..., None]

    @keeps_arguments
    def __init__(
        self,
        model: "Source | Robot",
        *,
        packages: Packages | None = None,
        physics: Literal["fast", "full"] = "fast",
        pose: Pose | None = None,
        motors: Sequence[str] | None = None,
        kp: Stiffness | None = None,
        kd: PerJoint | None = None,
        max_torque: PerJoint | None = None,
        armature: PerJoint | None = None,
        motor: MotorModel | None = None,
        action_scale: float | None = None,
        control_period: float = 0.02,
        rewards: terms.Rewards | None = None,
        observations: Observations | None = None,
        mirror: Mirror | bool = True,
        noise: float = 1.0,
        latency: Range = 0.02,
        encoder_offset: float = 0.02,
        friction: Range = FRICTION,
        strength: Range = STRENGTH,
    ) -> None:
        self._physics = read_setting("physics", physics, Literal["fast", "full"])
        dt = positive("control_period", control_period, 0.02, at_least=1e-4, at_most=LONGEST_PERIOD)
        self.control_period, self.max_episode_steps = dt, round(self.episode / dt)
        longest = read_range("latency", latency, 0, at_least=0, at_most=_MOST_DELAYED_STEPS * dt)[1]
        self._queue = max(1, math.ceil(longest / dt - 1e-6))
        self.latency, self.motor = latency, motor
        self.noise = positive("noise", noise, 1.0, at_least=0)
        self.encoder_offset = positive("encoder_offset", encoder_offset, 0.0, at_least=0)
        self._friction = read_range("friction", friction, above=0)
        self._strength = read_range("strength", strength, above=0)
        self.observations = own_parts(observations, self.sensed)
        self._mirror = (
            mirror if isinstance(mirror, Mirror) else read_setting("mirror", mirror, bool)
        )

        motors = read_setting("motors", motors, tuple[str, ...] | None)
        posture = self.stand(read(model, packages), pose, motors, max_torque)
        self.robot, self.mass = posture.anatomy.name, posture.anatomy.mass
        self.servos, self.held = tune(posture, kp, kd, armature)
        self.units = posture.units[posture.learnt]
        """1 for a hinge, and for a slide the metres that count as a radian."""
        self.standing = posture.load()[posture.learnt] / self.servos.kp
        """Offsets of the servos' targets that carry the weight, so that none sags."""
        self.action_scale = positive("action_scale", action_scale, action_scale_for(posture, kp))
        self.action_space = Box(-1, 1, self.units.shape, np.float32)
        self.build(posture)
        self.repairs = posture.anatomy.repairs
        self.rewards = terms.select_terms(self.reward_weights(), rewards)
        self._sides = symmetry.find(posture, self.servos)
        self._noise_scales = np.concatenate([PARTS[x].noise * self.entries(x) for x in self.sensed])
        self._angles_in_state = self.selector("angles")

    # What a subclass may change of how it is built.

    def stand(
        self,
        file: RobotFile,
        pose: Pose | None,
        motors: Sequence[str] | None,
        max_torque: PerJoint | None,
    ) -> Posture:
        """Find the robot in its file, and put it in its pose."""
        posture = Posture(Anatomy(file, main_root(file.spec.compile()), max_torque), pose)
        posture.choose_motors(motors)
        posture.anatomy.ask()
        return posture

    def build(self, posture: Any) -> None:
        """Make `model`, once the servos are tuned."""
        dt, fast = self.control_period, self.physics == "fast"
        self.model, self.drive = build_model(
            posture, self.servos, self.held, dt, fast, lambda: self.edit(posture)
        )
        self.substeps = round(dt / self.model.opt.timestep)

    def edit(self, posture: Any) -> None:
        """Change `posture.anatomy.spec` before it is compiled, as by adding scenery."""

    def reward_weights(self) -> Mapping[Term, float]:
        """The terms of the reward, with their weights, before the argument `rewards`."""
        return {terms.action_rate: -0.05, terms.torque: -0.05}

    # What it says of itself.

    @property
    def physics(self) -> Literal["fast", "full"]:
        return self._physics

    @property
    def latency(self) -> Array:
        return self._latency

    @latency.setter
    def latency(self, value: Array) -> None:
        if not is_traced(value):
            most = self._queue * self.control_period * (1 + 1e-6)
            ends = read_range("latency", value, 0, at_least=0)
            if ends[1] > most:
                raise ConfigError(
                    f"This env can delay by {most:.3g} s. Make one with more latency."
                )
            value = tuple(ends.tolist())
        self._latency = value

    @property
    def mirror(self) -> Mirror | str | None:
        if not isinstance(self._mirror, bool):
            return self._mirror
        if not self._mirror:
            return "it was made with mirror=False"
        if isinstance(self._sides, str):
            return f"it is not symmetric, as {self._sides}"
        return find_mirror(self, self._sides, self.known_mirrors(self._sides))

    @mirror.setter
    def mirror(self, value: Any) -> None:
        self._mirror = value

    def known_mirrors(self, sides: symmetry.Symmetry) -> dict[str, symmetry.Permutation]:
        """The mirrors of those entries of the observation that cannot be found by trying."""
        return {}

    @property
    def deployment(self) -> dict[str, Any]:  # type: ignore[override]
        """docs/deploying.md describes each entry."""
        described = self.describe() | describe_loop(self)
        return json.loads(json.dumps(described, default=lambda array: array.tolist()))

    def describe(self) -> dict[str, Any]:
        """The entries of an export's description that cannot be found by trying the task."""
        ranges = {"latency": self.latency, "friction": self._friction, "strength": self._strength}
        return {
            "robot": self.robot,
            "control_period": self.control_period,
            **self.servos.as_json(),
            "held": self.held.as_json(),
            "trained_on": ranges,
        }

    def facts(self) -> dict[str, str]:
        """The lines of the summary."""
        timestep, (shortest, longest) = self.model.opt.timestep, 1000 * np.array(self.latency)
        return {
            "Robot": f"{self.robot}, {self.mass:.3g} kg",
            "Physics": f"{self.physics}, {self.substeps} substeps of {1000 * timestep:.3g} ms",
            "Latency": f"{shortest:.3g} ms, and up to {longest:.3g} if randomized",
        }

    def __str__(self) -> str:
        mirror = self.mirror
        facts = self.facts() | {
            "Mirror": "left and right" if isinstance(mirror, Mirror) else f"none: {mirror}",
            "Rewards": ", ".join(f"{name} {x:g}" for name, (x, _) in self.rewards.items()),
            "Repairs": f"\n{'':10}".join(self.repairs) or "none",
            "Held": ", ".join(self.held.joints) or "nothing",
        }
        lines = [f"{name + ':':10}{fact}" for name, fact in facts.items()]
        return "\n".join(lines + self.servos.as_table())

    def with_options(self, **options: Any) -> Self:
        """The same robot, with other arguments. Data that was assigned to it is kept."""
        plain, other = copy.copy(self), copy.copy(self)
        if options == {"physics": self.physics}:
            return other
        self.builder(plain, **self.arguments)
        if pickle.dumps(plain.model) != pickle.dumps(self.model):
            raise ConfigError(
                f"This robot's model was edited after it was built, so with {options} the edit "
                f"would be lost. Edit its file or MjSpec, or keep physics={self.physics!r}."
            )
        self.builder(other, **self.arguments | options)
        for stored, value in vars(self).items():
            name = stored[1:] if stored in ("_command", "_latency", "_mirror") else stored
            is_data = name != stored or isinstance(value, int | float | dict | np.ndarray)
            is_free = name[0] != "_" and name not in (*options, "arguments")
            if is_data and is_free and not np.array_equal(value, vars(plain)[stored]):
                setattr(other, name, value)
        return other

    # An episode.

    def randomization(self, sim: Sim) -> dict[str, Array]:
        """Draws the friction, the masses and the servos' gains. Override it for other draws."""
        return draw_fields(sim, self._friction, self._strength, self.cargo)

    def reset(self, sim: Sim) -> Start:
        xp, size, count = sim.xp, sim.size, len(self.units)
        draws = sim.random.uniform(-1, 1, (2 * count + 1,))
        jitter, offsets = draws[:, :count] * self.units, draws[:, count:-1] * self.units
        shortest, longest = self.latency if np.ndim(self.latency) else (0, self.latency)
        delay = shortest + (longest - shortest) * (draws[:, -1] + 1) / 2 * sim.randomized
        memory = {
            "step": xp.zeros(size, int),
            "action": xp.zeros((size, *self.action_space.shape)),
            "noise": xp.zeros((size, len(self._noise_scales))),
            "offsets": offsets * self.encoder_offset * sim.randomized,
            "delay": delay / sim.dt,
        }
        qpos = self.drive.turned(sim.model.key_qpos[0], 0.05 * jitter)
        act = xp.tile(xp.asarray(sim.model.key_act[0]), (size, 1)) if sim.model.na else None
        pose = xp.tile(xp.asarray(self.servos.pose + self.standing), (size, 1))
        return self.holding(sim, Start(qpos, memory=memory, act=act), pose)

    def holding(self, sim: Sim, start: Start, targets: Array) -> Start:
        """The start, with servos that have had these targets for as long as any delay."""
        start.ctrl, start.memory["target"] = self.drive.ctrl(targets), targets
        if self._queue > 1:
            start.memory["older"] = sim.xp.stack([targets] * (self._queue - 1), 1)
        return start

    def target(self, sim: Sim, memory: Memory, action: Array) -> Array:
        """What the servos are sent for an action."""
        rest = memory["measured"] if self.relative else self.servos.pose
        return rest + self.standing + self.action_scale * self.units * action

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        """A target that arrives within a step shares it with the one before, in proportion."""
        sent = self._sent(sim, memory, action)
        shares = sim.xp.maximum(
            1 - sim.xp.abs(memory["delay"][:, None] - np.arange(sent.shape[1])), 0
        )
        return Control(self.drive.ctrl((shares[..., None] * sent).sum(1) - memory["offsets"]))

    @property
    def substep_control(self) -> Callable[[Sim, Memory, Array], Array] | None:  # type: ignore[override]
        return self._deliver if self.motor or self.drive.limits_speed else None

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        outcome = self.judge(Reading(self, sim, memory, action))
        sent = self._sent(sim, memory, action)
        changes = {"step": memory["step"] + 1, "action": action, "target": sent[:, 0]}
        older = {"older": sent[:, 1:-1]} if self._queue > 1 else {}
        outcome.memory = (outcome.memory or memory) | changes | older
        return outcome

    def judge(self, robot: Reading) -> Outcome:
        """The sum of the rewards, each of which is also in `info`."""
        info = terms.weighted_terms(self.rewards, robot)
        return Outcome(sum(info.values(), robot.xp.zeros(robot.sim.size)), None, info, robot.memory)

    def update(self, sim: Sim, memory: Memory) -> Memory:
        """Bring the memory up to date, before the terms of `observations` read it."""
        scales, angles = self.noise * self._noise_scales, self._angles_in_state
        noise = sim.random.uniform(-1, 1, self._noise_scales.shape) * scales
        noise = noise + memory["offsets"] @ angles.T if angles.size else noise
        measured = {"measured": self.drive.angles(sim) + noise @ angles} if self.relative else {}
        return memory | measured | {"noise": noise}

    def remember(self, sim: Sim, memory: Memory) -> Memory:
        now = self.update(sim, memory)
        if not self.observations:
            return now
        robot, parts = Reading(self, sim, now, before=memory), self.observations
        own = {name: columns(name, robot, part.term) for name, part in parts.items()}
        scales = np.concatenate([np.full(own[x].shape[1], parts[x].noise) for x in parts])
        noise = sim.random.uniform(-1, 1, scales.shape) * self.noise * scales
        return now | {"own": own, "own_noise": noise}

    def observe(self, sim: Sim, memory: Memory) -> Tree:
        """`state`, and for a critic the same without noise, and more."""
        xp, robot = sim.xp, Reading(self, sim, memory)
        known = [columns(name, robot) for name in self.sensed]
        known += [memory["own"][name] for name in self.observations]
        noise = [memory[name] for name in ("noise", "own_noise") if name in memory]
        more = [columns(name, robot) for name in self.privileged]
        return {
            "state": xp.concatenate(known, 1) + xp.concatenate(noise, 1),
            "privileged": xp.concatenate(known + more, 1),
        }

    def entries(self, part: str) -> np.ndarray:
        """For each entry of a part of `state`, its unit."""
        if part == "last_action":
            return np.ones(self.action_space.shape)
        kind = str(PARTS[part].kind)
        return self.units if kind == "joints" else np.ones(len(MIRRORS[kind].sign))

    def selector(self, part: str) -> np.ndarray:
        """The matrix that picks one part out of `memory["noise"]`."""
        names = np.repeat(self.sensed, [len(self.entries(name)) for name in self.sensed])
        return np.eye(len(names))[:, names == part]

    def _sent(self, sim: Sim, memory: Memory, action: Array) -> Array:
        """`[size, steps, joints]`: this action's target, and then those before it."""
        newest = sim.xp.stack([self.target(sim, memory, action), memory["target"]], 1)
        return sim.xp.concatenate([newest, memory["older"]], 1) if self._queue > 1 else newest

    def _deliver(self, sim: Sim, memory: Memory, ctrl: Array) -> Array:
        return self.drive.delivered(sim, ctrl, self.motor)
