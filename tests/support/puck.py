"""A red puck that floats at the velocity that it is told, whatever the policy does."""

import mujoco
import numpy as np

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
