"""A red puck that floats at the velocity that it is told, whatever the policy does."""

import mujoco
import numpy as np
from gymnasium.spaces import Box

import surefoot as sf

MJCF = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body name="puck" pos="0 0 0.3" euler="0 0 {yaw}">
      <freejoint name="free"/> <geom type="box" size="0.2 0.2 0.1" mass="1" rgba="1 0 0 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="free" ctrlrange="-1 1"/></actuator>
</mujoco>
"""
ODD_TERM = "<img src=x onerror=alert(1)>"


class Puck(sf.Task):
    substeps = 2
    command_range = np.array([[-1, -0.5, 0], [2, 0.5, 0]])
    randomization = {"body_mass": sf.Scale(3, 3)}

    def __init__(self, command=None, yaw=0, steps=None):
        self.model = mujoco.MjSpec.from_string(MJCF.format(yaw=yaw))
        self.command, self.max_episode_steps = command, steps

    def reset(self, sim):
        return sf.Start(sim.qpos)

    def control(self, sim, memory, action):
        push = np.zeros((sim.size, 2, 6))
        if self.command is not None:
            push[:, 1, :2] = 10 * (np.array(self.command[:2]) - sim.qvel[:, :2])
        return sf.Control(0 * action, push)

    def reward(self, sim, memory, action):
        speed = sim.qvel[:, 0]
        info = {"reward/speed": speed, f"reward/{ODD_TERM}": 0 * speed + 1, "place": sim.qpos[:, 0]}
        return sf.Outcome(speed + 1, info=info)

    def observe(self, sim, memory):
        return sim.qvel


ROVER = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0"/>
  <asset><hfield name="ground" nrow="2" ncol="2" size="30 30 1 1"/></asset>
  <worldbody>
    <geom type="hfield" hfield="ground"/>
    <body pos="0 0 0.3">
      <freejoint name="free"/> <geom type="box" size="0.2 0.2 0.1" mass="1" rgba="1 0 0 1"/>
      <geom size="0.06" pos="0.1 -0.15 -0.2" mass="0" rgba="0 0 0 1"/>
    </body>
  </worldbody>
  <actuator>
    <motor joint="free" gear="1 0 0 0 0 0"/> <motor joint="free" gear="0 1 0 0 0 0"/>
  </actuator>
</mujoco>
"""


class Rover(Puck):
    """A puck with a black foot, over terrain. It draws and observes its command, and is pushed."""

    command_range = np.array([[-1, -0.5, 0.25], [2, 0.5, 1]])
    action_space = Box(-1, 1, (1,))

    def __init__(self):
        self.model, self.command, self.max_episode_steps = (
            mujoco.MjSpec.from_string(ROVER),
            None,
            None,
        )

    def reset(self, sim):
        drawn = sim.random.uniform(*self.command_range, (3,))
        return sf.Start(sim.qpos, memory={"command": drawn, "step": sim.xp.zeros(sim.size, int)})

    def control(self, sim, memory, action):
        shove = np.zeros((2, 6))
        shove[1, :2] = 3, 4
        push = (memory["step"] == 10)[:, None, None] * shove
        return sf.Control(10 * (self.observe(sim, memory)[:, :2] - sim.qvel[:, :2]), push)

    def remember(self, sim, memory):
        return memory | {"step": memory["step"] + 1}

    def observe(self, sim, memory):
        if self.command is None:
            return memory["command"]
        return 0 * memory["command"] + sim.xp.asarray(self.command)
