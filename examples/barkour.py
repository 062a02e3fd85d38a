"""Teach the Barkour vB quadruped to follow a joystick, under domain randomization.

Trains, plots the progress, saves, reloads, scores and films. PPO is the quicker by the clock. SAC,
with `--algorithm sac`, is for when each step is dear.
"""

import argparse

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algorithm", default="ppo", choices=["ppo", "sac"])
parser.add_argument("--steps", type=int, help="by default 750k for PPO and 640k for SAC")
parser.add_argument("--film-steps", type=int, default=250, help="0 makes no film")
args = parser.parse_args()
steps = args.steps or {"ppo": 750_000, "sac": 640_000}[args.algorithm]

env = sf.make("surefoot/BarkourVB", 128, randomize=True, device="auto", seed=0)
shared = {
    "actor_keys": ["state"],  # what the robot can sense
    "critic_keys": ["privileged"],  # the critic may know more
    "symmetry": True,
    "stagger_steps": 150,
    "lr_schedule": "linear",
    "schedule_steps": steps,
}
if args.algorithm == "ppo":
    rollouts = {"n_steps": 16, "normalizer_steps": 2048, "gamma": 0.95, "gae_lambda": 0.8}
    updates = {"batch_size": 512, "n_epochs": 3, "learning_rate": 2e-3, "max_grad_norm": 1.0}
    network = {"activation": "elu", "log_std_init": -1.2, "compile": False}
    agent = sf.PPO(env, sf.PPOConfig(**shared, **rollouts, **updates, **network), seed=0)
else:
    replay = {"buffer_size": 300_000, "learning_starts": 4000, "n_steps": 3, "gamma": 0.96}
    updates = {"gradient_steps": 8, "policy_delay": 2, "learning_rate": 1e-3, "tau": 0.02}
    network = {"net_arch": (128, 128), "layer_norm": True}
    scales = {"normalize_rewards": True, "ent_coef_init": 0.003}
    agent = sf.SAC(env, sf.SACConfig(**shared, **replay, **updates, **network, **scales), seed=0)

run = sf.train(agent, steps)
sf.plot(run, run / "by_time.png", x="seconds")
agent.save(run / "policy.safetensors", training_state=False)

walker = sf.load(run / "policy.safetensors")
trial = sf.make("surefoot/BarkourVB", 16, engine="native", randomize=True, seed=1)
error = trial.rollout(500, walker.predict).info["velocity_error"].mean()
print(f"Mean velocity error: {error:.2f} m/s")
if args.film_steps:
    print(f"Saved {sf.record_video(walker, trial, run / 'walk.mp4', max_steps=args.film_steps)}")
