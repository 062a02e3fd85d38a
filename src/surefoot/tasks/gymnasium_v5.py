"""Gymnasium's eleven v5 MuJoCo tasks as batched NumPy code, for the `native` engine.

The model, the spaces and the options come from Gymnasium itself. The arithmetic and the random
draws keep its order and its types, so that the results are the same.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from surefoot.tasks.task import Array, Memory, Outcome, Sim, Start, Task


class V5Task(Task):
    """What the tasks share. An option `name` is the attribute `_name`, as it is in Gymnasium."""

    normal_velocity_noise = False
    hidden_positions = 0
    """How many of the first coordinates `exclude_current_positions_from_observation` drops."""

    def __init__(self, env: Any, options: Mapping[str, Any]) -> None:
        self.model, self.substeps, self.action_space = env.model, env.frame_skip, env.action_space
        vars(self).update({f"_{name}": value for name, value in options.items()})

    def __getattr__(self, name: str) -> Any:  # tells type checkers of the options
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def reset(self, sim: Sim) -> Start:
        scale, nq, nv = self._reset_noise_scale, sim.model.nq, sim.model.nv
        qpos = sim.qpos + sim.random.uniform(-scale, scale, (nq,))
        if self.normal_velocity_noise:
            return Start(qpos, scale * sim.random.normal((nv,)))
        return Start(qpos, sim.random.uniform(-scale, scale, (nv,)))

    def observe(self, sim: Sim, memory: Memory) -> Array:
        return _join(self.positions(sim), sim.qvel)

    def positions(self, sim: Sim) -> Array:
        hide = self._exclude_current_positions_from_observation
        return sim.qpos[:, self.hidden_positions :] if hide else sim.qpos


class Locomotion(V5Task):
    """A task that is paid for the velocity of some point, measured over the whole step."""

    def point(self, sim: Sim) -> Array:
        return sim.qpos[:, : self.hidden_positions]

    def remember(self, sim: Sim, memory: Memory) -> Memory:
        return {"point": self.point(sim)}

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        velocity = (self.point(sim) - memory["point"]) / sim.dt
        info = {"x_position": sim.qpos[:, 0], "x_velocity": velocity[:, 0]}
        if self.hidden_positions == 2:
            info["y_position"], info["y_velocity"] = sim.qpos[:, 1], velocity[:, 1]
            info["distance_from_origin"] = _norm(sim.qpos[:, :2])
        info["reward_forward"] = self._forward_reward_weight * velocity[:, 0]
        info["reward_ctrl"] = -self._ctrl_cost_weight * _sum_of_squares(action)
        return Outcome(info["reward_forward"] + info["reward_ctrl"], info=info)

    def with_health(self, info: dict[str, Array], healthy: Array) -> Outcome:
        """Add the pay for staying healthy, and the end for failing to."""
        info["reward_survive"] = healthy * self._healthy_reward
        costs = info["reward_ctrl"] + info.get("reward_contact", 0)
        reward = info["reward_forward"] + info["reward_survive"] + costs
        return Outcome(reward, ~healthy & bool(self._terminate_when_unhealthy), info)


class HalfCheetah(Locomotion):
    hidden_positions, normal_velocity_noise = 1, True


class Swimmer(Locomotion):
    hidden_positions = 2


class Walker2d(Locomotion):
    hidden_positions = 1

    def healthy(self, sim: Sim) -> Array:
        upright = _between(sim.qpos[:, 2], self._healthy_angle_range)
        return upright & _between(sim.qpos[:, 1], self._healthy_z_range)

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        info = super().reward(sim, memory, action).info
        info["z_distance_from_origin"] = sim.qpos[:, 1] - sim.model.qpos0[1]
        return self.with_health(info, self.healthy(sim))

    def observe(self, sim: Sim, memory: Memory) -> Array:
        return _join(self.positions(sim), _clip(sim.qvel, (-10, 10)))


class Hopper(Walker2d):
    def healthy(self, sim: Sim) -> Array:
        state = _join(sim.qpos[:, 2:], sim.qvel)
        return super().healthy(sim) & _between(state, self._healthy_state_range).all(axis=1)


class Ant(Locomotion):
    hidden_positions, normal_velocity_noise = 2, True

    def point(self, sim: Sim) -> Array:
        return sim.xpos[:, sim.model.body(self._main_body).id, :2]

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        info = super().reward(sim, memory, action).info
        forces = _clip(sim.cfrc_ext, self._contact_force_range)
        info["reward_contact"] = -self._contact_cost_weight * _sum_of_squares(forces)
        (low, high), height = self._healthy_z_range, sim.qpos[:, 2]
        return self.with_health(info, (low <= height) & (height <= high))

    def observe(self, sim: Sim, memory: Memory) -> Array:
        forces = _clip(sim.cfrc_ext[:, 1:], self._contact_force_range)
        extra = [forces] if self._include_cfrc_ext_in_observation else []
        return _join(self.positions(sim), sim.qvel, *extra)


class Humanoid(Locomotion):
    hidden_positions = 2

    def point(self, sim: Sim) -> Array:
        mass = sim.parameter("body_mass")[..., None]
        return ((mass * sim.xipos).sum(axis=1) / mass.sum(axis=-2))[:, :2]

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        info = super().reward(sim, memory, sim.ctrl).info | _tendons(sim)
        contact = self._contact_cost_weight * _sum_of_squares(sim.cfrc_ext)
        info["reward_contact"] = -_clip(contact, self._contact_cost_range)
        return self.with_health(info, _between(sim.qpos[:, 2], self._healthy_z_range))

    def observe(self, sim: Sim, memory: Memory) -> Array:
        firsts = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
        parts = {name: getattr(sim, name)[:, first:] for name, first in firsts.items()}
        extra = [x for name, x in parts.items() if getattr(self, f"_include_{name}_in_observation")]
        return _join(self.positions(sim), sim.qvel, *extra)


class HumanoidStandup(Humanoid):
    def remember(self, sim: Sim, memory: Memory) -> Memory:
        return memory

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        # Gymnasium takes uph_cost_weight and never applies it.
        lift = sim.qpos[:, 2] / sim.model.opt.timestep
        effort = self._ctrl_cost_weight * _sum_of_squares(sim.ctrl)
        impact = self._impact_cost_weight * _sum_of_squares(sim.cfrc_ext)
        impact = _clip(impact, self._impact_cost_range)
        info = {
            "x_position": sim.qpos[:, 0],
            "y_position": sim.qpos[:, 1],
            "z_distance_from_origin": sim.qpos[:, 2] - sim.model.qpos0[2],
            **_tendons(sim),
            "reward_linup": lift,
            "reward_quadctrl": -effort,
            "reward_impact": -impact,
        }
        return Outcome(lift - effort - impact + 1, info=info)


class InvertedPendulum(V5Task):
    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        fallen = np.abs(sim.qpos[:, 1]) > 0.2
        reward = (~fallen).astype(np.int64)
        return Outcome(reward, fallen, {"reward_survive": reward})

    def observe(self, sim: Sim, memory: Memory) -> Array:
        return _join(sim.qpos, sim.qvel)


class InvertedDoublePendulum(V5Task):
    normal_velocity_noise = True

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        x, _, height = sim.site_xpos[:, 0].T
        fallen = height <= 1
        distance = 0.01 * x**2 + (height - 2) ** 2
        speed = 1e-3 * sim.qvel[:, 1] ** 2 + 5e-3 * sim.qvel[:, 2] ** 2
        alive = self._healthy_reward * ~fallen
        info = {"reward_survive": alive, "distance_penalty": -distance, "velocity_penalty": -speed}
        return Outcome(alive - distance - speed, fallen, info)

    def observe(self, sim: Sim, memory: Memory) -> Array:
        angles = sim.qpos[:, 1:]
        bounded = _clip(_join(sim.qvel, sim.qfrc_constraint[:, :1]), (-10, 10))
        return _join(sim.qpos[:, :1], np.sin(angles), np.cos(angles), bounded)


class Reacher(V5Task):
    def reset(self, sim: Sim) -> Start:
        qpos = sim.qpos + sim.random.uniform(-0.1, 0.1, (sim.model.nq,))
        qpos[:, -2:] = _draw_point(sim, (-0.2, -0.2), (0.2, 0.2), distance=(-1, 0.2))
        qvel = sim.random.uniform(-0.005, 0.005, (sim.model.nv,))
        qvel[:, -2:] = 0
        return Start(qpos, qvel)

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        distance = -_norm(_body(sim, "fingertip") - _body(sim, "target")) * self._reward_dist_weight
        effort = -_sum_of_squares(action) * self._reward_control_weight
        return Outcome(distance + effort, info={"reward_dist": distance, "reward_ctrl": effort})

    def observe(self, sim: Sim, memory: Memory) -> Array:
        angles, gap = sim.qpos[:, :2], _body(sim, "fingertip") - _body(sim, "target")
        return _join(np.cos(angles), np.sin(angles), sim.qpos[:, 2:], sim.qvel[:, :2], gap[:, :2])


class Pusher(V5Task):
    def reset(self, sim: Sim) -> Start:
        qpos = sim.qpos
        qpos[:, -4:-2] = _draw_point(sim, (-0.3, -0.2), (0, 0.2), distance=(0.17, np.inf))
        qpos[:, -2:] = 0
        qvel = sim.random.uniform(-0.005, 0.005, (sim.model.nv,))
        qvel[:, -4:] = 0
        return Start(qpos, qvel)

    def reward(self, sim: Sim, memory: Memory, action: Array) -> Outcome:
        cylinder = _body(sim, "object")
        info = {
            "reward_dist": -_norm(cylinder - _body(sim, "goal")) * self._reward_dist_weight,
            "reward_ctrl": -_sum_of_squares(action) * self._reward_control_weight,
            "reward_near": -_norm(cylinder - _body(sim, "tips_arm")) * self._reward_near_weight,
        }
        return Outcome(sum(info.values()), info=info)

    def observe(self, sim: Sim, memory: Memory) -> Array:
        bodies = [_body(sim, name) for name in ("tips_arm", "object", "goal")]
        return _join(sim.qpos[:, :7], sim.qvel[:, :7], *bodies)


TASKS: dict[str, Any] = {
    f"gymnasium.envs.mujoco.{module}_v5:{task.__name__}Env": task
    for module, task in {
        "ant": Ant,
        "half_cheetah": HalfCheetah,
        "hopper": Hopper,
        "humanoid": Humanoid,
        "humanoidstandup": HumanoidStandup,
        "inverted_double_pendulum": InvertedDoublePendulum,
        "inverted_pendulum": InvertedPendulum,
        "pusher": Pusher,
        "reacher": Reacher,
        "swimmer": Swimmer,
        "walker2d": Walker2d,
    }.items()
}
"""By Gymnasium's entry point, so that ids which users register with other options count too."""


def obstacle(spec: EnvSpec, env_kwargs: Mapping[str, Any]) -> str | None:
    """Why `native` cannot run this Gymnasium env, or None if it can."""
    if spec.entry_point not in TASKS or spec.additional_wrappers:
        return "it is not one of Gymnasium's v5 MuJoCo tasks"
    known = _defaults(spec)
    for name, value in {**spec.kwargs, **env_kwargs}.items():
        if name not in known and not (name == "render_mode" and value in (None, "rgb_array")):
            return f"it does not support the option {name!r}"
    return None


def from_env(spec: EnvSpec, env: Any, env_kwargs: Mapping[str, Any]) -> V5Task:
    """The batched form of an unwrapped v5 env that was built with `env_kwargs`."""
    return TASKS[str(spec.entry_point)](env, {**_defaults(spec), **spec.kwargs, **env_kwargs})


def _defaults(spec: EnvSpec) -> dict[str, Any]:
    parameters = inspect.signature(load_env_creator(str(spec.entry_point))).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def _draw_point(sim: Sim, low: Array, high: Array, distance: tuple[float, float]) -> Array:
    """For each slot, draw until a point's distance from the origin is within a range."""
    points = []
    for generator in sim.random.generators:  # type: ignore[attr-defined]
        point = generator.uniform(low, high)
        while not _between(np.linalg.norm(point), distance):
            point = generator.uniform(low, high)
        points.append(point)
    return np.array(points)


def _tendons(sim: Sim) -> dict[str, Array]:
    return {"tendon_length": sim.ten_length, "tendon_velocity": sim.ten_velocity}


def _body(sim: Sim, name: str) -> Array:
    return sim.xpos[:, sim.model.body(name).id]


def _flat(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(len(x), -1)


def _join(*parts: Array) -> Array:
    return np.concatenate([_flat(part) for part in parts], axis=1)


def _sum_of_squares(x: Array) -> Array:
    return np.add.reduce(_flat(x * x), axis=1)


def _norm(x: Array) -> Array:
    return np.sqrt(_sum_of_squares(x))


def _clip(x: Array, bounds: tuple[float, float]) -> Array:
    return np.minimum(np.maximum(x, bounds[0]), bounds[1])


def _between(x: Array, bounds: tuple[float, float]) -> Array:
    return (bounds[0] < x) & (x < bounds[1])
