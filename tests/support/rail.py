"""A body of 1 kg on a level rail, whose right answers can be worked out by hand."""

import mujoco

import surefoot as sf

MJCF = """
<mujoco>
  <option timestep="0.01">{flags}</option>
  <worldbody>
    <body name="cart">
      <joint name="x" type="slide" axis="1 0 0"/>
      <geom size="0.1" mass="1" contype="0" conaffinity="0"/> <site name="imu"/>
    </body>
    {bodies}
  </worldbody>
  <actuator>{actuators}</actuator>
  <sensor>{sensors}</sensor>
  {more}
</mujoco>
"""


def rail(actuators='<motor joint="x"/>', sensors="", flags="", bodies="", more="", **members):
    """A task that starts at x = 1 and observes (x, speed). `members` replace or add to its own."""
    members["model"] = mujoco.MjSpec.from_string(MJCF.format(**locals()))
    return type("Rail", (_Rail,), members)()


class _Rail(sf.Task):
    def reset(self, sim):
        return sf.Start(sim.qpos + 1)

    def reward(self, sim, memory, action):
        return sf.Outcome(sim.qvel[:, 0])

    def observe(self, sim, memory):
        return sim.xp.concatenate([sim.qpos, sim.qvel], 1)


def held(env, action, steps):
    """The observations that holding one action leads to, `[steps, N, ...]`."""
    rows = [[*action] if hasattr(action, "__len__") else [action]] * env.num_envs
    return env.rollout(steps, lambda obs: rows).final_obs
