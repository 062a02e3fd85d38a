"""Teach the Barkour vB quadruped to follow a joystick, under domain randomization.

Trains, plots the progress, saves, reloads, scores and films. PPO is the quicker by the clock. SAC,
with `--algorithm sac`, is for when each step is dear.
"""

import argparse

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--algorithm", default="ppo", choices=["ppo", "sac"])
parser.add_argument("--steps", type=int, help="by default the recipe's")
parser.add_argument("--film-steps", type=int, default=250, help="0 makes no film")
args = parser.parse_args()

task = "surefoot/BarkourVB"
agent = sf.build(args.algorithm, task, randomize=True, device="auto", seed=0)
run = sf.train(agent, args.steps)
sf.plot(run, run / "by_time.png", x="seconds")
agent.save(run / "policy.safetensors", training_state=False)

walker = sf.load(run / "policy.safetensors")
trial = sf.make(task, 16, engine="native", randomize=True, seed=1)
error = trial.rollout(500, walker.predict).info["velocity_error"].mean()
print(f"Mean velocity error: {error:.2f} m/s")
if args.film_steps:
    print(f"Saved {sf.record_video(walker, trial, run / 'walk.mp4', max_steps=args.film_steps)}")
