"""Google's Barkour v0 quadruped, following a joystick or walking to a goal.

The commands, gains and reward weights are those of MuJoCo's MJX tutorial.
"""

import importlib.util
import os
from pathlib import Path
from typing import Any, Literal

import mujoco
import numpy as np
from gymnasium.spaces import Box

from surefoot import (
    Array,
    ConfigError,
    Control,
    DependencyError,
    Memory,
    Outcome,
    Sim,
    Start,
    Task,
    read_setting,
)
from surefoot.robots.rewards import squares

COMMAND_LOW, COMMAND_HIGH = np.array([-0.6, -0.8, -0.7]), np.array([1.5, 0.8, 0.7])
"""Forward and sideways speed in m/s, and the rate of turn in rad/s."""
WEIGHTS = {
    "linear_tracking": 1.5,
    "yaw_tracking": 0.8,
    "vertical_speed": -2.0,
    "roll_pitch_rate": -0.05,
    "tilt": -5.0,
    "torque": -2e-4,
    "action_rate": -0.01,
    "air_time": 0.2,
    "foot_slip": -0.1,
    "motion_at_rest": -0.5,
    "fall": -1.0,
}
"""Each is paid for each second, except the fall, which is paid once."""
_ACTION_SCALE = 0.3
_NOISE = np.repeat([0.2, 0.05, 0.03, 1.0], [3, 3, 12, 12])
"""The largest errors of the gyroscope, the gravity vector, joint angles and joint speeds."""
_COMMAND_STEPS, _PUSH_STEPS, _PUSH_LENGTH = 500, 150, 5
_GOAL_RADIUS = 0.25


class Barkour(Task):
    """Actions are offsets from the standing pose, for position motors, at 50 Hz.

    Args:
        mode: `"joystick"` draws a command every ten seconds. `"goal"` starts at a random place
            and steers to the origin, by the same commands.
        curriculum_level: From 0 to 1. Scales commands, pushes and the distance to the goal.
        history: How many sensor readings the `state` observation holds.
        noise: Scales the sensors' noise.
        push: The force, in newtons, of a brief shove every three seconds.
        model_path: Barkour v0's MJCF. By default the copy in the mujoco-mjx package.
    """

    substeps = 5
    recipe = "surefoot/Barkour"
    action_space = Box(-1, 1, (12,), np.float32)

    def __init__(
        self,
        mode: Literal["joystick", "goal"] = "joystick",
        curriculum_level: float = 1.0,
        history: int = 3,
        noise: float = 1.0,
        push: float = 15.0,
        model_path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.mode = read_setting("mode", mode, Literal["joystick", "goal"])
        self.curriculum_level = read_setting(
            "curriculum_level", curriculum_level, float, at_least=0, at_most=1
        )
        self.history = read_setting("history", history, int, at_least=1, at_most=1000)
        self.noise = read_setting("noise", noise, float)
        self.push = read_setting("push", push, float)
        self.model = model = _load(Path(os.path.expanduser(model_path or _packaged_model())))
        self._chassis = model.body("chassis").id
        self._floor = model.geom("floor").id
        self._feet = np.flatnonzero((model.geom_contype != 0) & (model.geom_bodyid != 0))
        self._standing = model.key("standing").qpos.copy()
        # The motors are not in the joints' order. Readings here are in the motors'.
        joints = model.actuator_trnid[:, 0]
        self._qpos_ids, self._qvel_ids = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
        self._pose = self._standing[self._qpos_ids]

    def randomization(self, sim: Sim) -> dict[str, Array]:
        """Sliding friction from 0.6 to 1.4, and the motors' gain ±5, which their bias follows."""
        friction = sim.random.uniform(0.6, 1.4, (1, 1))
        change = sim.random.uniform(-5, 5, (1, 1))
        column = np.eye(mujoco.mjNGAIN)
        return {
            "geom_friction": sim.xp.where(
                np.arange(3) == 0, friction, sim.parameter("geom_friction")
            ),
            "actuator_gainprm": sim.parameter("actuator_gainprm") + change * column[0],
            "actuator_biasprm": sim.parameter("actuator_biasprm") - change * column[1],
        }

    def reset(self, sim: Sim) -> Start:
        xp, size = sim.xp, sim.size
        yaw, bearing = sim.random.uniform(-np.pi, np.pi, (2,)).T
        distance = (1 + 3 * self.curriculum_level * sim.random.uniform()) * (self.mode == "goal")
        zero = xp.zeros(size)
        place = [distance * xp.cos(bearing), distance * xp.sin(bearing), zero + self._standing[2]]
        facing = [xp.cos(yaw / 2), zero, zero, xp.sin(yaw / 2)]
        joints = self._standing[7:] + sim.random.uniform(-0.05, 0.05, (12,))
        memory = {
            "step": xp.zeros(size, int),
            "command": xp.zeros((size, 3)),
            "action": xp.zeros((size, 12)),
            "air_time": xp.zeros((size, 4)),
            "feet": xp.zeros((size, 4, 2)),
            "readings": xp.zeros((size, self.history, 42)),
            "push": xp.zeros((size, 2)),
        }
        return Start(xp.concatenate([xp.stack(place + facing, 1), joints], 1), memory=memory)

    def control(self, sim: Sim, memory: Memory, action: Array) -> Control:
        wrench = sim.xp.concatenate([self._current_push(memory), sim.xp.zeros((sim.size, 4))], 1)
        on_chassis = np.arange(sim.model.nbody)[:, None] == self._chassis
        return Control(self._pose + _ACTION_SCALE * action, wrench[:, None] * on_chassis)

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        xp, command, air_time = sim.xp, memory["command"], memory["air_time"]
        velocity, spin, down = self._chassis_motion(sim)
        miss = squares(command[:, :2] - velocity[:, :2])
        moving = squares(command) > 0.05**2
        contact, torque = self._contact(sim), sim.actuator_force
        slide = (sim.geom_xpos[:, self._feet, :2] - memory["feet"]) / sim.dt
        fell = (down[:, 2] > -0.5) | (sim.qpos[:, 2] < 0.12)
        terms = {
            "linear_tracking": xp.exp(-miss / 0.25),
            "yaw_tracking": xp.exp(-((command[:, 2] - spin[:, 2]) ** 2) / 0.25),
            "vertical_speed": sim.qvel[:, 2] ** 2,
            "roll_pitch_rate": squares(spin[:, :2]),
            "tilt": squares(down[:, :2]),
            "torque": xp.sqrt(squares(torque) + 1e-9) + xp.abs(torque).sum(1),
            "action_rate": squares(action - memory["action"]),
            "air_time": ((air_time - 0.1) * (contact & (air_time > 0))).sum(1) * moving,
            "foot_slip": (squares(slide) * (contact & (air_time == 0))).sum(1),
            "motion_at_rest": xp.abs(sim.qpos[:, self._qpos_ids] - self._pose).sum(1) * ~moving,
        }
        # Never below 0 but for a fall, so that falling is no way to escape the costs.
        total = xp.maximum(sum(WEIGHTS[name] * term for name, term in terms.items()), 0)
        info = {"velocity_error": xp.sqrt(miss + 1e-12), "fell": fell}
        if self.mode == "goal":
            info["goal_distance"] = xp.sqrt(squares(sim.qpos[:, :2]) + 1e-12)
        memory = {
            **memory,
            "step": memory["step"] + 1,
            "action": action,
            "air_time": xp.where(contact, 0, air_time + sim.dt),
        }
        return Outcome(total * sim.dt + WEIGHTS["fall"] * fell, fell, info, memory)

    def remember(self, sim: Sim, memory: Memory) -> Memory:
        xp, step = sim.xp, memory["step"][:, None]
        draws = sim.random.uniform(0, 1, (35,))  # one draw for all, since each costs a loop
        noise, stick, rest, angle = draws[:, :30], draws[:, 30:33], draws[:, 33:34], draws[:, 34]
        if self.mode == "goal":
            command = self._steer(sim)
        else:
            fresh = (COMMAND_LOW + stick * (COMMAND_HIGH - COMMAND_LOW)) * (rest > 0.1)
            command = xp.where(
                step % _COMMAND_STEPS == 0, fresh * self.curriculum_level, memory["command"]
            )
        heading = xp.stack([xp.cos(2 * np.pi * angle), xp.sin(2 * np.pi * angle)], 1)
        sensed = self._sensors(sim) + self.noise * _NOISE * (2 * noise - 1)
        reading = xp.concatenate([sensed, memory["action"]], 1)[:, None]
        shifted = xp.concatenate([memory["readings"][:, 1:], reading], 1)
        return {
            **memory,
            "command": command,
            "feet": sim.geom_xpos[:, self._feet, :2],
            "readings": xp.where(step[:, None] == 0, reading, shifted),
            "push": xp.where(step % _PUSH_STEPS == 0, heading, memory["push"]),
        }

    def observe(self, sim: Sim, memory: Memory) -> dict[str, Array]:
        privileged = [
            memory["command"],
            self._chassis_motion(sim)[0],
            self._sensors(sim),
            memory["action"],
            memory["air_time"],
            self._contact(sim),
            self._current_push(memory),
            sim.qpos[:, 2:3],
            sim.parameter("geom_friction")[:, self._floor, :1],
            sim.parameter("actuator_gainprm")[:, 0, :1],
        ]
        state = [memory["command"], memory["readings"].reshape(sim.size, -1)]
        return {
            "state": sim.xp.concatenate(state, 1),
            "privileged": sim.xp.concatenate(privileged, 1),
        }

    def _to_chassis(self, sim: Sim, vector: Array) -> Array:
        """A world vector in the chassis's frame."""
        return (sim.xmat[:, self._chassis].reshape(-1, 3, 3) * vector[..., None]).sum(-2)

    def _chassis_motion(self, sim: Sim) -> tuple[Array, Array, Array]:
        """The chassis's velocity, its angular velocity, and the way down, in its own frame."""
        return (
            self._to_chassis(sim, sim.qvel[:, :3]),
            sim.qvel[:, 3:6],
            -sim.xmat[:, self._chassis, 6:],
        )

    def _sensors(self, sim: Sim) -> Array:
        """What the real robot's IMU and encoders measure."""
        _, spin, down = self._chassis_motion(sim)
        joints = [sim.qpos[:, self._qpos_ids] - self._pose, sim.qvel[:, self._qvel_ids]]
        return sim.xp.concatenate([spin, down, *joints], 1)

    def _contact(self, sim: Sim) -> Array:
        return sim.geom_xpos[:, self._feet, 2] < sim.model.geom_size[self._feet, 0] + 1e-3

    def _current_push(self, memory: Memory) -> Array:
        active = memory["step"][:, None] % _PUSH_STEPS >= _PUSH_STEPS - _PUSH_LENGTH
        return self.push * self.curriculum_level * active * memory["push"]

    def _steer(self, sim: Sim) -> Array:
        """The command that turns and walks to the origin, and rests there."""
        xp = sim.xp
        ahead, left, _ = self._to_chassis(sim, -sim.qpos[:, :3] * np.array([1, 1, 0])).T
        command = xp.stack([1.5 * ahead, left, xp.arctan2(left, ahead)], 1)
        away = squares(sim.qpos[:, :2]) > _GOAL_RADIUS**2
        return xp.clip(command, 0.7 * COMMAND_LOW, 0.7 * COMMAND_HIGH) * away[:, None]


def _packaged_model() -> Path:
    found = importlib.util.find_spec("mujoco.mjx")
    if found is None or not found.submodule_search_locations:
        raise DependencyError(
            "Barkour's model comes with the mujoco-mjx package. Run: pip install "
            '"surefoot[jax]". Or give its MJCF as env_kwargs={"model_path": ...}.'
        )
    return Path(
        found.submodule_search_locations[0], "test_data/barkour_v0/assets/barkour_v0_mjx.xml"
    )


def _load(path: Path) -> Any:
    """The robot on a plane, in place of whatever ground its file has."""
    try:
        spec = mujoco.MjSpec.from_file(str(path))
        for part in (*spec.worldbody.geoms, *spec.hfields, *spec.sensors):
            spec.delete(part)
        floor = spec.worldbody.add_geom(name="floor", type=mujoco.mjtGeom.mjGEOM_PLANE)
        floor.size, floor.conaffinity = [0, 0, 0.05], 1
        floor.material = "groundplane" if spec.material("groundplane") else ""
        spec.option.timestep = 0.004
        model = spec.compile()
        model.body("chassis"), model.key("standing")
    except (ValueError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise ConfigError(f"{path} is not Barkour v0's MJCF ({reason}).") from error
    model.geom_group[model.geom_group == 2] = 3  # second copies of the meshes, slow to draw
    return model
