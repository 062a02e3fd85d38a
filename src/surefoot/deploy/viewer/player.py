"""`Player`: a policy at work in the first slot of an env, and what a spectator can do to it."""

import collections
import math
from typing import NamedTuple

import mujoco
import numpy as np
import torch

from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.evaluation import as_policy
from surefoot.bridge import host
from surefoot.core.errors import ConfigError
from surefoot.core.records import Rollout
from surefoot.envs import restarts
from surefoot.envs.env import Env, PolicyFn

Policy = AnyAgent | PolicyFn
Command = tuple[float, ...] | None
"""(forward, sideways, yaw), or None for the task's own random commands."""

TOTAL = "total"
HISTORY_SECONDS, _POINT_SECONDS = 10, 0.1
_FREE, _SLIDE = mujoco.mjtJoint.mjJNT_FREE.value, mujoco.mjtJoint.mjJNT_SLIDE.value


class EndedEpisode(NamedTuple):
    episode_return: float
    seconds: float
    how: str


class RewardHistory:
    """The reward and its terms over the last ten seconds, as means over tenths of a second."""

    def __init__(self) -> None:
        self.names = [TOTAL]
        self._points = collections.deque[tuple[float, dict[str, float]]]()
        self._sums = collections.defaultdict[str, float](float)
        self._count, self._clock, self._began = 0, 0.0, 0.0

    def add(self, step: Rollout, seconds: float) -> None:
        terms = {name: x for name, x in step.info.items() if name[:7] in ("reward/", "reward_")}
        for name, values in {TOTAL: step.reward, **terms}.items():
            if values[0, 0].numel() == 1 and math.isfinite(value := float(values[0, 0])):
                self._sums[name] += value
        self.names += [name for name in self._sums if name not in self.names]
        self._count, self._clock = self._count + 1, self._clock + seconds
        if self._clock - self._began > _POINT_SECONDS - 1e-9:
            self._points.append((self._clock, {k: x / self._count for k, x in self._sums.items()}))
            self._sums.clear()
            self._count, self._began = 0, self._clock
            while self._points[0][0] < self._clock - HISTORY_SECONDS + 1e-9:
                self._points.popleft()

    def columns(self) -> tuple[np.ndarray, ...]:
        """The times, and then the values of each of `names`."""
        times = np.array([time for time, _ in self._points])
        return times, *(np.array([x.get(name, 0) for _, x in self._points]) for name in self.names)


class Player:
    """Steps a policy. `model` and `data` are copies of the first slot's, kept up to date."""

    def __init__(self, agent_or_policy: Policy, env: Env, seed: int | None) -> None:
        self.env = env
        self.set_policy(agent_or_policy)
        self.dt = env.dt or 0.02
        """The simulated seconds that the last step took."""
        self.rewards = RewardHistory()
        self.last_episode: EndedEpisode | None = None
        self.last_push: float | None = None
        """The speed that the last `push` gave to the robot's centre of mass."""
        self.task_push: float | None = None
        """The force of the task's own last push, unless a `push` came after its start."""
        self.reset(seed)
        self.command_range = _command_range(env)
        self.command: Command = None
        if self.command_range is not None and (given := env.call("command")[0]) is not None:
            self.command = tuple(map(float, given))

    def reset(self, seed: int | None = None) -> None:
        self.env.reset(seed)
        self._start_episode()

    def set_policy(self, agent_or_policy: Policy) -> None:
        """Go on with the episode under another policy."""
        self._policy = as_policy(agent_or_policy, self.env, deterministic=True)[0]
        self.trained_steps = agent_or_policy.steps if isinstance(agent_or_policy, Agent) else None
        every_slot = torch.ones(self.env.num_envs, dtype=torch.bool, device=self.env.device)
        restarts.tell(restarts.reset_of(self._policy), every_slot)

    @torch.no_grad()
    def step(self) -> None:
        step = self.env.rollout(1, self._policy)
        self.episode_return = float(step.info["episode_return"][0, 0])
        if step.done[0, 0]:
            how = "terminated" if step.terminated[0, 0] else "truncated"
            how = "diverged" if step.info["diverged"][0, 0] else how
            self.last_episode = EndedEpisode(self.episode_return, self.seconds + self.dt, how)
            self._start_episode()
        else:
            before, was_pushed = self.data.time, self.data.xfrc_applied[:, :3].any()
            self._copy_state()
            force = float(np.linalg.norm(self.data.xfrc_applied[:, :3], axis=1).sum())
            if force and (self.task_push or not was_pushed):
                self.task_push = force
            # A Gymnasium env's `dt` comes from its frame rate, which need not be that of its steps.
            self.dt = self.data.time - before if self.data.time > before else self.dt
            self.seconds += self.dt
        self.rewards.add(step, self.dt)

    def steer(self, command: Command) -> None:
        if command != self.command:
            self.command = command
            # As an array, which the `jax` engine takes without compiling again.
            self.env.set_attr("command", None if command is None else np.array(command))

    def command_in_force(self) -> Command:
        """The fixed command, else the one in the task's memory, if it keeps one there."""
        if self.command is not None:
            return self.command
        drawn = self.env._root._on_mujoco(0, lambda slot: slot.remembered("command"))
        return None if drawn is None or drawn.size != 3 else tuple(map(float, drawn.flat))

    def push(self, forward: float, sideways: float) -> None:
        """Strike every part of the robot so that, if it is free, its velocity changes by this."""
        model, data = self.model, self.data
        jacobian, inertia = self._com_jacobian(), np.zeros((model.nv, model.nv))
        for row, unit in zip(inertia, np.eye(model.nv), strict=True):
            mujoco.mj_mulM(model, data, row, unit)
        inertia += model.opt.timestep * np.diag(model.dof_damping)  # some joints are locked by it
        impulse = model.body_subtreemass[self.trunk] * self._heading() @ [forward, sideways, 0]
        change = np.linalg.solve(inertia, impulse @ jacobian)
        self.env._root._on_mujoco(0, lambda slot: slot.kick(change))
        self.last_push, self.task_push = float(np.linalg.norm(jacobian @ change)), None
        self._copy_state()

    def velocity(self) -> np.ndarray:
        """The robot's velocity as a command gives it: forward, sideways and yaw."""
        forward, sideways, _ = self._heading().T @ self._com_jacobian() @ self.data.qvel
        return np.array([forward, sideways, self.data.cvel[self.trunk, 2]])

    def can_travel(self) -> bool:
        """Whether the robot can travel, so that a camera must follow it."""
        model = self.model
        kinds, own = model.jnt_type, model.body_rootid[model.jnt_bodyid] == self.trunk
        return bool((own & ((kinds == _FREE) | (kinds == _SLIDE) & (model.jnt_limited == 0))).any())

    def _start_episode(self) -> None:
        self.model, self.data = self.env.mujoco()
        self.trunk = _trunk(self.model)
        self.episode_return = self.seconds = 0.0

    def _copy_state(self) -> None:
        """Update `data` alone, since `env.mujoco` would copy the meshes at every step."""
        state = self.env._root._on_mujoco(0, lambda slot: slot.state())
        mujoco.mj_setState(self.model, self.data, state, mujoco.mjtState.mjSTATE_INTEGRATION)
        mujoco.mj_forward(self.model, self.data)

    def _com_jacobian(self) -> np.ndarray:
        jacobian = np.zeros((3, self.model.nv))
        mujoco.mj_jacSubtreeCom(self.model, self.data, jacobian, self.trunk)
        return jacobian

    def _heading(self) -> np.ndarray:
        """The rotation about the vertical to where a free trunk faces."""
        if not (self.model.jnt_type[self.model.jnt_bodyid == self.trunk] == _FREE).any():
            return np.eye(3)
        x, y, _ = self.data.xmat[self.trunk, ::3]
        cos, sin = np.cos(yaw := np.arctan2(y, x)), np.sin(yaw)
        return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def _trunk(model: mujoco.MjModel) -> int:
    """The root of what the motors move, else of the first thing that can move."""
    driven = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value, 0]
    bodies = model.jnt_bodyid[driven] if len(driven) else model.jnt_bodyid
    return int(model.body_rootid[bodies[0]]) if len(bodies) else 0


def _command_range(env: Env) -> np.ndarray | None:
    """The lows and highs, `[2, 3]`, if the task takes commands."""
    try:
        given = env.call("command_range")[0]
        env.call("command")
    except ConfigError:
        return None
    return host.to_host(given).astype(float) if np.shape(given) == (2, 3) else None
