"""Teach the Barkour quadruped to follow a joystick, under domain randomization.

Trains, plots the progress, saves, reloads, scores and films. For SAC, pass `--algorithm sac`.
"""

import argparse

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algorithm", default="ppo", choices=["ppo", "sac"])
parser.add_argument("--steps", type=int, help="by default 14M for PPO and 600k for SAC")
parser.add_argument("--film-steps", type=int, default=250)
args = parser.parse_args()
steps = args.steps or {"ppo": 14_000_000, "sac": 600_000}[args.algorithm]

env = sf.make("surefoot/Barkour", 256, randomize=True, device="auto", seed=0)
# The actor sees what the robot can sense. The critic may know more.
shared = {"actor_keys": ["state"], "critic_keys": ["privileged"]}
shared |= {"net_arch": (128, 128), "activation": "elu"}
if args.algorithm == "ppo":
    schedule = {"learning_rate": 7e-4, "lr_schedule": "linear", "schedule_steps": steps}
    updates = {"n_steps": 32, "batch_size": 2048, "n_epochs": 5, "max_grad_norm": 1.0}
    exploring = {"log_std_init": -0.5, "ent_coef": 0.003, "stagger_steps": 1000}
    config = sf.PPOConfig(**shared, **schedule, **updates, **exploring, gae_lambda=0.92)
    agent = sf.PPO(env, config, seed=0)
else:
    updates = {"gradient_steps": 8, "batch_size": 512, "n_steps": 3, "tau": 0.02, "gamma": 0.97}
    exploring = {"reward_scale": 10, "ent_coef_init": 0.02, "learning_starts": 10_000}
    config = sf.SACConfig(**shared, **updates, **exploring, learning_rate=1e-3)
    agent = sf.SAC(env, config, seed=0)

run = sf.train(agent, steps)
sf.plot(run, run / "by_time.png", x="seconds")
agent.save(run / "policy.safetensors", training_state=False)

walker = sf.load(run / "policy.safetensors")
trial = sf.make("surefoot/Barkour", 16, engine="native", randomize=True, seed=1)
error = trial.rollout(500, walker.predict).info["velocity_error"].mean()
print(f"Mean velocity error: {error:.2f} m/s")
print(f"Saved {sf.record_video(walker, trial, run / 'walk.mp4', max_steps=args.film_steps)}")
