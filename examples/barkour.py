"""Teach the Barkour quadruped to follow a joystick, under domain randomization.

Trains, plots the progress, saves, reloads, scores and films. For SAC, pass `--algorithm sac`.
"""

import argparse

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algorithm", default="ppo", choices=["ppo", "sac"])
parser.add_argument("--steps", type=int, help="by default 14M for PPO and 1.2M for SAC")
parser.add_argument("--film-steps", type=int, default=250, help="0 makes no film")
args = parser.parse_args()

# The actor sees what the robot can sense. The critic may know more.
shared = {"actor_keys": ["state"], "critic_keys": ["privileged"], "net_arch": (128, 128)}
if args.algorithm == "ppo":
    steps, repeat = args.steps or 14_000_000, 1
    env = sf.make("surefoot/Barkour", 256, randomize=True, device="auto", seed=0)
    schedule = {"learning_rate": 7e-4, "lr_schedule": "linear", "schedule_steps": steps}
    updates = {"n_steps": 32, "batch_size": 2048, "n_epochs": 5, "max_grad_norm": 1.0}
    exploring = {"log_std_init": -0.5, "ent_coef": 0.003, "stagger_steps": 1000}
    settings = shared | schedule | updates | exploring
    agent = sf.PPO(env, sf.PPOConfig(**settings, gae_lambda=0.92, activation="elu"), seed=0)
else:
    steps, repeat = args.steps or 1_200_000, 3  # at the full 50 Hz, SAC learns only to stand
    env = sf.make(
        "surefoot/Barkour", 64, action_repeat=repeat, randomize=True, device="auto", seed=0
    )
    replay = {"buffer_size": 300_000, "learning_starts": 10_000, "stagger_steps": 333}
    updates = {"gradient_steps": 8, "policy_delay": 2, "learning_rate": 1e-3, "layer_norm": True}
    targets = {"gamma": 0.9, "n_steps": 2, "tau": 0.02, "n_target_critics": 1, "reward_scale": 3.3}
    settings = shared | replay | updates | targets
    agent = sf.SAC(env, sf.SACConfig(**settings, ent_coef_init=0.02, target_entropy=0), seed=0)

run = sf.train(agent, steps)
sf.plot(run, run / "by_time.png", x="seconds")
agent.save(run / "policy.safetensors", training_state=False)

walker = sf.load(run / "policy.safetensors")
trial = sf.make(
    "surefoot/Barkour", 16, engine="native", action_repeat=repeat, randomize=True, seed=1
)
error = trial.rollout(500, walker.predict).info["velocity_error"].mean()
print(f"Mean velocity error: {error:.2f} m/s")
if args.film_steps:
    print(f"Saved {sf.record_video(walker, trial, run / 'walk.mp4', max_steps=args.film_steps)}")
