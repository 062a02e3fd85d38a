"""A robot of your own, written once for both engines: an arm that reaches for a target.

From the command line: surefoot train ppo examples/own_robot.py:Arm --randomize
"""

import argparse

import mujoco

import surefoot as sf

MJCF = """
<mujoco>
  <option timestep="0.01" gravity="0 0 0" iterations="1" integrator="implicitfast"/>
  <default>
    <joint axis="0 0 1" damping="0.3" armature="0.02"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0.25 0 0" contype="0" conaffinity="0"/>
    <motor ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light pos="0 0 2"/>
    <body name="upper">
      <joint name="shoulder"/> <geom/>
      <body name="lower" pos="0.25 0 0">
        <joint name="elbow"/> <geom/> <site name="hand" pos="0.25 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator> <motor joint="shoulder"/> <motor joint="elbow"/> </actuator>
</mujoco>
"""


class Arm(sf.Task):
    """Every array has a leading batch axis, and `sim.xp` is NumPy or jax.numpy."""

    substeps = 4
    max_episode_steps = 50

    def __init__(self) -> None:
        self.model = mujoco.MjSpec.from_string(MJCF)
        self.randomization = {
            "body_mass": sf.Scale(0.5, 2.0, names=["lower"]),
            "dof_damping": sf.Scale(0.8, 1.2),
        }

    def reset(self, sim: sf.Sim) -> sf.Start:
        target = sim.random.uniform(-0.3, 0.3, (2,))
        return sf.Start(sim.random.uniform(-3, 3, (2,)), memory={"target": target})

    def reward(self, sim: sf.Sim, memory: dict, action: sf.Array) -> sf.Outcome:
        distance = sim.xp.sqrt((self.gap(sim, memory) ** 2).sum(1) + 1e-6)
        return sf.Outcome(-distance - 0.01 * (action**2).sum(1), info={"distance": distance})

    def observe(self, sim: sf.Sim, memory: dict) -> sf.Array:
        xp, angles = sim.xp, sim.qpos.cumsum(1)
        return xp.concatenate([xp.cos(angles), xp.sin(angles), sim.qvel, self.gap(sim, memory)], 1)

    def gap(self, sim: sf.Sim, memory: dict) -> sf.Array:
        return memory["target"] - sim.site_xpos[:, sim.model.site("hand").id, :2]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--engine", default="auto", choices=["auto", "native", "jax"])
    args = parser.parse_args()

    env = sf.make(Arm(), 64, engine=args.engine, randomize=True, seed=0)
    config = sf.PPOConfig(n_steps=50, n_epochs=5, gamma=0.9, learning_rate=2e-3, log_std_init=-0.7)
    agent = sf.PPO(env, config, seed=0)
    sf.train(agent, args.steps)
    env.reset(seed=1)
    distance = env.rollout(50, agent.predict).info["distance"][-1].mean()
    print(f"The hand ends {100 * distance:.1f} cm from its target")
