"""A task with a mirror: two pucks, one on each side, that should both reach a goal."""

import mujoco
import numpy as np

import surefoot as sf


def swapped(x):
    return -x[:, ::-1]


class Twins(sf.Task):
    max_episode_steps = 10
    mirror = sf.Mirror({"place": swapped, "more": lambda x: x * np.array([-1, 1])}, swapped)
    model = mujoco.MjSpec.from_string("""<mujoco><option timestep="0.05" iterations="1"/>
      <default><joint type="slide" axis="0 1 0"/><geom size="0.1" mass="1" contype="0"/></default>
      <worldbody><body><joint name="a"/><geom/></body>
        <body><joint name="b"/><geom/></body></worldbody>
      <actuator><motor joint="a" ctrlrange="-1 1"/><motor joint="b" ctrlrange="-1 1"/></actuator>
    </mujoco>""")

    def reset(self, sim):
        return sf.Start(
            sim.random.uniform(0, 1, (2,)), memory={"goal": sim.random.uniform(0, 1, (1,))}
        )

    def reward(self, sim, memory, action):
        return sf.Outcome(-((sim.qpos - memory["goal"]) ** 2).sum(1))

    def observe(self, sim, memory):
        return {
            "place": sim.qpos,
            "more": sim.xp.concatenate([memory["goal"], sim.time[:, None]], 1),
        }
