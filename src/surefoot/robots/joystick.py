"""`Joystick`: any robot with two or four legs, following a commanded velocity."""

import copy
import pickle
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, Literal

import mujoco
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
from surefoot.robots import observations, symmetry
from surefoot.robots.anatomy import Anatomy, PerJoint, Source
from surefoot.robots.physics import STANDING, build_model, count_substeps, draw_fields, sole_site
from surefoot.robots.rewards import FALL, Reading, Rewards, select_terms, squares, weighted_terms
from surefoot.robots.stance import Forward, Pose, Stance
from surefoot.robots.terrain import Terrain, Uneven, make_ground
from surefoot.robots.tuning import DEAD_BAND, Gait, Scales, Servos, tune_servos

Motor = Callable[[Sim, Array, Array], Array]

_EPISODE, _COMMAND, _PUSH = 20.0, 3.0, 0.1
"""The seconds that each lasts. There is one push in the middle of each command."""
_STANDING_SHARE = 0.1
"""The share of the random commands that are to stand still."""
_COMMAND_UNITS = {"forward": "m/s", "sideways": "m/s", "yaw": "rad/s"}
_GAIT_ENTRIES = ("easing", "settling", "tilt", "clock", "standing", "targets")


class Joystick(Task):
    """Follows a forward speed, a sideways speed and a rate of turn. A fall ends the episode.

    All that is left as None is worked out from the model, and `print(task)` shows the result.

    Args:
        model: The path of an MJCF or URDF file, or an `MjSpec`.
        feet: The names of two or four geoms, sites or bodies.
        physics: `"fast"` is simplified for training. `"full"` has the file's own collisions,
            solver and time step.
        command: A fixed (forward, sideways, yaw), in place of a new one every three seconds.
        command_range: The lowest and the highest of the random commands, as two such rows.
        terrain: `"flat"`, `"rough"`, one kind of rough ground such as `"stairs_up"`, or your own
            heights `[y, x]` in m, as an array or the path of a .npy file.
        terrain_level: From 0 to 1, in place of the curriculum. It scales your own heights.
        terrain_seed: Seeds the bumps and the blocks.
        terrain_cell: The distance between your own heights, by default 0.05 m.
        rewards: Weights by name, and terms of your own: a function of a `Reading`, or a weight
            and such a function.
        trunk: The body that carries the legs. It is given a free joint if it has none.
        forward: The axis that the robot faces along in its file.
        pose: How it stands: the name of a keyframe, or angles by joint name.
        height: How high it should carry its trunk, in m.
        motors: The joints that actions move. The others are held in the standing pose.
        kp: The servos' stiffness: one value, or values by joint name.
        kd: Their damping, likewise. It comes on top of the joints' own.
        max_torque: Their limits, likewise. A joint without a motor is given one.
        motor: A function `(sim, torque, speed)` that gives the torque that the motors deliver,
            when the servos ask for `torque`. It runs at every substep.
        action_scale: The radians that an action of 1 adds to a servo's target.
        control_period: The seconds from one action to the next.
        stride: The seconds from one step of a foot to its next.
        step_height: How high a foot is lifted, in m.
        mirror: A `Mirror` in place of the derived one, or False for none.
        noise: Scales the sensors' noise.
        push: The hardest push of a randomized episode, in N.
        latency: The longest delay of a randomized episode's actions, in s.
        encoder_offset: The largest offset of a randomized episode's encoders, in rad.
    """

    scoring = MappingProxyType({"physics": "full"})
    flat_recipe = "surefoot/Go1"
    """The `recipe` of a quadruped on flat ground."""

    def __init__(
        self,
        model: Source,
        feet: Sequence[str],
        *,
        physics: Literal["fast", "full"] = "fast",
        command: Sequence[float] | None = None,
        command_range: Sequence[Sequence[float]] | None = None,
        terrain: Terrain = "flat",
        terrain_level: float | None = None,
        terrain_seed: int | None = None,
        terrain_cell: float | None = None,
        rewards: Rewards | None = None,
        trunk: str | None = None,
        forward: Forward | None = None,
        pose: Pose | None = None,
        height: float | None = None,
        motors: Sequence[str] | None = None,
        kp: PerJoint | None = None,
        kd: PerJoint | None = None,
        max_torque: PerJoint | None = None,
        motor: Motor | None = None,
        action_scale: float | None = None,
        control_period: float = 0.02,
        stride: float | None = None,
        step_height: float | None = None,
        mirror: Mirror | bool = True,
        noise: float = 1.0,
        push: float | None = None,
        latency: float = 0.01,
        encoder_offset: float = 0.02,
    ) -> None:
        self._arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}

        def number(name: str, default: float, **bounds: float) -> float:
            given = self._arguments[name]
            bounds = bounds or {"above": 0}
            return default if given is None else read_setting(name, given, float, **bounds)

        self._physics = read_setting("physics", physics, Literal["fast", "full"])
        self.feet = read_setting("feet", feet, tuple[str, ...])
        motors = read_setting("motors", motors, tuple[str, ...] | None)
        anatomy = Anatomy(model, self.feet, trunk, motors, max_torque)
        stance = Stance(anatomy, pose, read_setting("forward", forward, Forward | None))
        scales = Scales(stance, number("height", stance.height))
        self.robot, self.mass = anatomy.name, anatomy.mass
        self.height, self.pace = scales.height, scales.pace
        self.servos, self.held = tune_servos(stance, scales, kp, kd)
        self.sideways = np.abs(stance.data.xaxis[anatomy.learnt, 1]) < 0.6
        """A mask of the joints that do not swing a leg forward."""

        self.control_period = dt = number("control_period", 0.02, at_least=1e-4, at_most=_PUSH)
        self.action_scale = number("action_scale", scales.action_scale)
        self.step_height = number("step_height", scales.step_height)
        stride = number("stride", min(scales.stride, _EPISODE), above=0, at_most=_EPISODE)
        steps = 2 * max(2, round(stride / dt / 2))
        self.gait = Gait(stance, scales, self.servos, steps, self.step_height, dt)
        self.command = command
        self.command_range = scales.commands(command_range)
        self.noise = number("noise", 1.0, at_least=0)
        self.push = number("push", scales.push, at_least=0)
        self.latency = number("latency", 0.0, at_least=0, at_most=dt)
        self.encoder_offset = number("encoder_offset", 0.0, at_least=0)
        self.ground = ground = make_ground(
            terrain, terrain_level, terrain_seed, terrain_cell, stance, scales.terrain
        )
        flat = not isinstance(ground, Uneven)
        self.rewards, self.motor = select_terms(len(self.feet), flat, rewards), motor
        self.mirror = _choose_mirror(mirror, stance, self.servos, flat)
        if type(self).recipe is None:  # a subclass may name its own
            quadruped = self.flat_recipe if flat else "surefoot/Go1Rough"
            self.recipe = "surefoot/G1" if len(self.feet) == 2 else quadruped

        fast = self.physics == "fast"
        self.model = build_model(stance, self.servos, self.held, ground, fast, dt)
        self.substeps = count_substeps(self.model, dt)
        self.max_episode_steps = round(_EPISODE / dt)
        self.action_space = Box(-1, 1, self.servos.pose.shape, np.float32)
        self._index_model(stance)

    def _index_model(self, stance: Stance) -> None:
        """Find each part's indices in the compiled model."""
        model, count = self.model, len(self.servos.joints)
        self.trunk = observations.Trunk(model, stance)
        driven = model.actuator_trnid[:, 0]
        self._standing = model.key(STANDING).qpos.copy()
        self._qpos_ids = model.jnt_qposadr[driven[:count]]
        self._qvel_ids = model.jnt_dofadr[driven[:count]]
        self._held_targets = self._standing[model.jnt_qposadr[driven[count:]]]
        self._sole_sites = np.array([model.site(sole_site(foot)).id for foot in self.feet])
        _, across, self._sole_heights = stance.centres.T
        self.foot_sides = across - across.mean()
        """How far to the left of their middle the feet stand."""
        self._floor = int(np.argmax(model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE)))
        noise = {name: part.noise for name, part in observations.STATE.items()}
        self._noise_scales = observations.per_entry(count, **noise)
        self._down_ids = np.flatnonzero(observations.per_entry(count, down=1))
        is_angle = observations.per_entry(count, angles=1) > 0
        self._offsets_to_state = np.eye(len(is_angle))[is_angle]

    @property
    def command(self) -> Array | None:
        """The fixed (forward, sideways, yaw), or None for random ones."""
        return self._command

    @command.setter
    def command(self, value: Array | None) -> None:
        traced = getattr(value, "shape", None) == (3,) and not isinstance(value, np.ndarray)
        if not traced:
            value = read_setting("command", value, tuple[float, ...] | None)
        if value is not None and len(value) != 3:
            raise ConfigError(f"command must be (forward, sideways, yaw), not {value}.")
        self._command = value

    @property
    def deployment(self) -> dict[str, Any]:  # type: ignore[override]
        """docs/deploying.md describes each entry."""
        sizes = observations.sizes(len(self.servos.joints))
        return {
            "robot": self.robot,
            "control_period": self.control_period,
            "height": self.height,
            "action_scale": self.action_scale,
            "command_range": self.command_range.tolist(),
            "trunk": self.trunk.name,
            "trunk_frame": self.trunk.frame.tolist(),
            **self.servos.as_json(),
            "held": self.held.as_json(),
            "dead_band": DEAD_BAND,
            "gait": {name: np.asarray(getattr(self.gait, name)).tolist() for name in _GAIT_ENTRIES},
            "observation": [
                {"name": name, "size": sizes[name], "meaning": part.meaning}
                for name, part in observations.STATE.items()
            ],
        }

    @property
    def substep_control(self) -> Callable[[Sim, Memory, Array], Array] | None:  # type: ignore[override]
        return self._apply_motor_model if self.motor else None

    @property
    def physics(self) -> Literal["fast", "full"]:
        return self._physics

    @property
    def terrain(self) -> Terrain:
        return self._arguments["terrain"]

    def with_options(self, **options: Any) -> "Joystick":
        """The same robot, with other arguments. Data that was assigned to it is kept."""
        plain, other = copy.copy(self), copy.copy(self)
        if options == {"physics": self.physics}:
            return other
        arguments: dict[str, Any] = self._arguments | {"command": self.command}
        Joystick.__init__(plain, **arguments)
        if pickle.dumps(plain.model) != pickle.dumps(self.model):
            raise ConfigError(
                f"This Joystick's model was edited after it was built, so with {options} the edit "
                f"would be lost. Edit its file or MjSpec, or keep physics={self.physics!r}."
            )
        Joystick.__init__(other, **arguments | options)
        for name, value in vars(self).items():
            given = name in options or name.startswith("_")
            is_data = isinstance(value, int | float | dict | np.ndarray)
            if is_data and not given and not np.array_equal(value, vars(plain)[name]):
                setattr(other, name, value)
        return other

    def __str__(self) -> str:
        axes = zip(_COMMAND_UNITS.items(), *self.command_range, strict=True)
        stride, timestep = len(self.gait.clock) * self.control_period, self.model.opt.timestep
        facts = {
            "Robot": f"{self.robot}, {self.mass:.3g} kg, on {', '.join(self.feet)}",
            "Trunk": f"{self.trunk.name}, {self.height:.3f} m high",
            "Physics": f"{self.physics}, {self.substeps} substeps of {1000 * timestep:.3g} ms",
            "Ground": self.ground.summary,
            "Gait": f"a stride of {stride:.2f} s, with the feet lifted {self.step_height:.3f} m",
            "Commands": ", ".join(f"{name} {a:.2g} to {b:.2g} {u}" for (name, u), a, b in axes),
            "Pushes": f"up to {self.push:.3g} N, if randomized",
            "Mirror": f"none: {self.mirror}" if isinstance(self.mirror, str) else "left and right",
            "Rewards": ", ".join(f"{name} {x:g}" for name, (x, _) in self.rewards.items()),
            "Held": ", ".join(self.held.joints) or "nothing",
        }
        lines = [f"{name + ':':10}{fact}" for name, fact in facts.items()]
        width = max(map(len, ["Learnt", *self.servos.joints]))
        lines.append("Learnt".ljust(width) + "".join(f"{x:>11}" for x in Servos._fields[1:]))
        for joint, *values in zip(*self.servos, strict=True):
            lines.append(joint.ljust(width) + "".join(f"{x:11.2f}" for x in values))
        return "\n".join(lines)

    def randomization(self, sim: Sim) -> dict[str, Array]:
        """Draws the friction, the masses and the servos' gains. Override it for other ranges."""
        return draw_fields(sim, self.trunk.body, self.height)

    def reset(self, sim: Sim) -> Start:
        xp, size, count = sim.xp, sim.size, len(self._qpos_ids)
        draws = sim.random.uniform(-1, 1, (2 * count + 3,))
        jitter, offsets = draws[:, :count], draws[:, count:-3]
        heading, side, delay = draws[:, -3:].T
        qpos = self._standing + 0.05 * jitter @ np.eye(sim.model.nq)[self._qpos_ids]
        pose = xp.tile(xp.asarray(self.servos.pose + self.gait.standing), (size, 1))
        memory = self.gait.initial_memory(xp, side > 0) | {
            "step": xp.zeros(size, int),
            "command": xp.zeros((size, 3)),
            "action": xp.zeros((size, count)),
            "target": pose,
            "soles": xp.zeros((size, len(self.feet), 3)),
            "push": xp.zeros((size, 3)),
            "noise": xp.zeros((size, len(self._noise_scales))),
            "offsets": offsets * self.encoder_offset * sim.randomized,
            "delay": (delay + 1) / 2 * self.latency / sim.dt * sim.randomized,
        }
        place, progress = self.ground.start(sim)
        qpos = self.trunk.placed(xp, qpos, place, np.pi * heading)
        return Start(qpos, memory=memory | progress, ctrl=self._with_held_targets(sim, pose))

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        """A late action shares its step with the one before, in proportion to its delay."""
        target, delay = self._target(sim, memory, action), memory["delay"][:, None]
        target = target + delay * (memory["target"] - target) - memory["offsets"]
        ctrl = self._with_held_targets(sim, target)
        return Control(ctrl, self.trunk.wrench(sim, self._current_push(memory)))

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        xp, robot = sim.xp, self.reading(sim, memory, action)
        terms = weighted_terms(self.rewards, robot)
        fell = (robot.down[:, 2] > -0.5) | (robot.height < 0.5 * self.height)
        total = xp.where(fell, FALL, xp.maximum(sum(terms.values()), 0))
        progress, level = self.ground.track_progress(memory, robot, fell)
        info = {"velocity_error": robot.velocity_error, "yaw_error": robot.yaw_error}
        memory = memory | {
            **progress,
            "step": memory["step"] + 1,
            "phase": self.gait.next_phase(memory),
            "action": action,
            "target": self._target(sim, memory, action),
        }
        return Outcome(total, fell, info | level | terms, memory)

    def reading(self, sim: Sim, memory: Memory, action: Array) -> Reading:
        """What the reward terms are given."""
        xp, command = sim.xp, memory["command"]
        velocity, spin, down, axes = self.trunk.motion(sim)
        position, soles = self.trunk.position(sim), sim.site_xpos[:, self._sole_sites]
        beneath = self.ground.beneath(xp, position, axes, soles)
        return Reading(
            task=self,
            sim=sim,
            xp=xp,
            command=command,
            moving=memory["moving"],
            velocity=velocity,
            spin=spin,
            down=down,
            ground_normal=beneath.normal,
            height=self.trunk.height(sim) - beneath.trunk,
            velocity_error=xp.sqrt(squares(command[:, :2] - velocity[:, :2]) + 1e-12),
            yaw_error=xp.abs(command[:, 2] - spin[:, 2]),
            angles=sim.qpos[:, self._qpos_ids] - self.servos.pose,
            speeds=sim.qvel[:, self._qvel_ids],
            torques=sim.actuator_force[:, : len(self._qpos_ids)],
            action=action,
            last_action=memory["action"],
            foot_places=(soles - position[:, None]) @ axes,
            foot_heights=soles[..., 2] - self._sole_heights - beneath.feet,
            wanted_foot_heights=self.gait.current_row(xp, self.gait.heights, memory),
            foot_velocities=(soles - memory["soles"]) / sim.dt,
        )

    def remember(self, sim: Sim, memory: Memory) -> Memory:
        xp, (low, high) = sim.xp, self.command_range
        draws = sim.random.uniform(0, 1, (6 + len(self._noise_scales),))  # one draw is quicker
        joystick, (rest, bearing, force), noise = draws[:, :3], draws[:, 3:6].T, draws[:, 6:]
        due = (memory["step"] % round(_COMMAND / sim.dt) == 0)[:, None]
        fresh = (low + joystick * (high - low)) * (rest > _STANDING_SHARE)[:, None]
        command = xp.where(due, fresh, memory["command"])
        if self.command is not None:
            command = 0 * command + xp.asarray(self.command)
        bearing, force = 2 * np.pi * bearing, (1 + 2 * force) / 3 * self.push * sim.randomized
        push = xp.stack([force * xp.cos(bearing), force * xp.sin(bearing), 0 * force], 1)
        noise = (2 * noise - 1) * self.noise * self._noise_scales
        noise = noise + memory["offsets"] @ self._offsets_to_state
        lean = self.trunk.down(sim)[:, :2] + noise[:, self._down_ids][:, :2]
        return memory | {
            **self.gait.update(xp, memory, command, lean),
            "command": command,
            "soles": sim.site_xpos[:, self._sole_sites],
            "push": xp.where(due, push, memory["push"]),
            "noise": noise,
        }

    def observe(self, sim: Sim, memory: Memory) -> Tree:
        xp = sim.xp
        velocity, spin, down, axes = self.trunk.motion(sim)
        position, soles = self.trunk.position(sim), memory["soles"]
        beneath = self.ground.beneath(xp, position, axes, soles)
        parts = {
            "command": memory["command"],
            "gait_command": memory["gait_command"],
            "clock": self.gait.current_row(xp, self.gait.clock, memory),
            "spin": spin,
            "down": down,
            "angles": sim.qpos[:, self._qpos_ids] - self.servos.pose,
            "speeds": sim.qvel[:, self._qvel_ids],
            "last_action": memory["action"],
            "velocity": velocity,
            "height": (self.trunk.height(sim) - beneath.trunk)[:, None],
            "foot_heights": soles[..., 2] - self._sole_heights - beneath.feet,
            "push": (self._current_push(memory)[:, None] @ axes)[:, 0],
            "friction": sim.parameter("geom_friction")[:, self._floor, :1],
            "mass": sim.parameter("body_mass")[:, self.trunk.body, None],
        }
        privileged = xp.concatenate([parts[name] for name in observations.PRIVILEGED], 1)
        state = privileged[:, : len(self._noise_scales)] + memory["noise"]
        obs = {"state": state, "privileged": privileged}
        if isinstance(self.ground, Uneven):
            up = np.array([0, 0, 1.0])  # from the trunk and the soles to the ground that they need
            trunk = position - (self.trunk.ground + self.height) * up
            feet = soles - np.outer(self._sole_heights, up)
            obs["heights"] = self.ground.scan(xp, trunk, axes, feet)
        return obs

    def _target(self, sim: Sim, memory: Memory, action: Array) -> Array:
        return self.servos.pose + self.gait.offsets(sim.xp, memory) + self.action_scale * action

    def _with_held_targets(self, sim: Sim, targets: Array) -> Array:
        held = sim.xp.broadcast_to(self._held_targets, (sim.size, len(self._held_targets)))
        return sim.xp.concatenate([targets, held], 1)

    def _current_push(self, memory: Memory) -> Array:
        period, length = (round(seconds / self.control_period) for seconds in (_COMMAND, _PUSH))
        return memory["push"] * ((memory["step"] + period // 2) % period < length)[:, None]

    def _apply_motor_model(self, sim: Sim, memory: Memory, ctrl: Array) -> Array:
        """The targets at which the servos give the torque that `motor` allows them."""
        assert self.motor is not None
        count = len(self._qpos_ids)
        angle, speed = sim.qpos[:, self._qpos_ids], sim.qvel[:, self._qvel_ids]
        kp = sim.parameter("actuator_gainprm")[:, :count, 0]
        kd = -sim.parameter("actuator_biasprm")[:, :count, 2]
        torque = self.motor(sim, kp * (ctrl[:, :count] - angle) - kd * speed, speed)
        return self._with_held_targets(sim, angle + (torque + kd * speed) / kp)


def _choose_mirror(
    given: Mirror | bool, stance: Stance, learnt: Servos, flat: bool
) -> Mirror | str:
    if isinstance(given, Mirror):
        return given
    if not read_setting("mirror", given, bool):
        return "it was made with mirror=False"
    found = symmetry.find(stance, learnt)
    if isinstance(found, str):
        return f"it is not symmetric, as {found}"
    return observations.mirror(found, scans=not flat)
