"""PPO with state-dependent exploration, on PointMaze's dict observations and the best device."""

import argparse

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200_000)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="auto")
args = parser.parse_args()

corridor = [[1] * 7, [1, "c", "c", 0, "c", "c", 1], [1] * 7]
# An episode ends, with a reward of 1, when the ball reaches the goal.
maze = {"maze_map": corridor, "continuing_task": False}
env = sf.make("PointMaze_UMaze-v3", 16, device=args.device, seed=args.seed, env_kwargs=maze)
config = sf.PPOConfig(
    use_sde=True,
    sde_sample_freq=32,
    log_std_init=-2,
    learning_rate=1e-3,
    lr_schedule="linear",
)
agent = sf.PPO(env, config, seed=args.seed)

obs = env.reset()
print(
    f"Before training, an exploring action is on {agent.predict(obs, deterministic=False).device}"
)
sf.train(agent, args.steps)
result = sf.evaluate(agent, env, episodes=100, seed=10_000)
print(f"After {agent.steps:,} steps it reaches the goal in {result.mean:.0%} of episodes")
