"""A small task of our own."""

import mujoco

import surefoot as sf

MJCF = """
<mujoco>
  <option timestep="0.004" iterations="{iterations}" ls_iterations="30"/>
  <worldbody>
    <light pos="0 0 2"/>
    <geom name="floor" type="plane" size="0 0 1" friction="0.1" contype="0"/>
    <body name="sled" pos="0 0 0.099">
      <joint name="x" type="slide" axis="1 0 0"/> <joint name="z" type="slide" axis="0 0 1"/>
      <inertial pos="0 0 0" mass="{mass}" diaginertia="0.1 0.1 0.1"/>
      <geom name="runner" size="0.1" friction="0.3" conaffinity="0"/>
      <body name="arm" pos="0 0 0.2">
        <joint name="swing" axis="0 1 0" damping="0.1" armature="0.01"
               stiffness="1" frictionloss="0.05"/>
        <inertial pos="0.1 0 0" mass="0.5" diaginertia="0.01 0.01 0.01"/>
        <geom type="capsule" size="0.02" fromto="0 0 0 0.2 0 0" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="push" joint="x" gear="15" ctrlrange="-1 1"/>
    <position name="lift" joint="swing" kp="2" ctrlrange="-1 1" forcerange="-1.5 1.5"/>
  </actuator>
</mujoco>
"""


class Sled(sf.Task):
    """Slides on a floor and swings an arm, so that every randomizable field matters."""

    substeps, max_episode_steps = 3, 20

    def __init__(self, mass=1.0, iterations=30, spread=0.0):
        self.model = mujoco.MjSpec.from_string(MJCF.format(mass=mass, iterations=iterations))
        self.spread, self.wind = spread, 1.0

    def reset(self, sim):
        qpos = sim.qpos + self.spread * sim.random.normal((1,)) * sim.xp.asarray([1, 0, 1])
        return sf.Start(qpos, memory={"total": sim.xp.zeros(sim.size)})

    def control(self, sim, memory, action):
        push = sim.xp.zeros((sim.size, 3, 6)) + sim.xp.eye(3)[1][:, None] * sim.xp.eye(6)[0]
        return sf.Control(action, self.wind * push)

    def reward(self, sim, memory, action):
        total = memory["total"] + sim.qvel[:, 0]
        return sf.Outcome(sim.qvel[:, 0], sim.qpos[:, 0] > 5, {"total": total}, {"total": total})

    def observe(self, sim, memory):
        state = sim.xp.concatenate([sim.qpos, sim.qvel, sim.xmat[:, 2, :1]], 1)
        return {"state": state, "mass": sim.parameter("body_mass")[:, 1:]}
