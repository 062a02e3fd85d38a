"""An ensemble of SAC agents in PyTorch, on a Brax robot.

At each step SUNRISE scores a matrix of candidate actions by an upper confidence bound, and steps
the env with one row of it. Such a row is a view at an odd offset, which JAX cannot read as it is.
"""

import argparse

import torch

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--robot", default="hopper", choices=["hopper", "halfcheetah", "walker2d", "ant"]
)
parser.add_argument("--steps", type=int, default=60_000)
args = parser.parse_args()

task, options = f"brax/{args.robot}", {"device": "auto", "env_kwargs": {"backend": "spring"}}
config = sf.SunriseConfig(
    net_arch=(64, 64),
    learning_rate=1e-3,
    learning_starts=min(4000, args.steps // 2),
    gradient_steps=4,
    n_steps=3,
    tau=0.01,
    ent_coef_init=0.2,
)
agent = sf.Sunrise(sf.make(task, 16, seed=0, **options), config, seed=0)
sf.train(agent, args.steps)

# The same choice by hand, on one env.
env = sf.make(task, seed=1, **options)
obs, done = env.reset(), False
while not done:
    with torch.no_grad():
        seen = agent.policy.normalizer(obs)
        candidates = agent.policy.actor(seen).sample()[:, 0]  # [members, actions]
        q = agent.critics(seen.expand(len(candidates), -1), candidates)  # [critics, members]
    step = env.step(candidates[(q.mean(0) + q.std(0)).argmax()])
    obs, done = step.obs, bool(step.done)
print(f"Return of one exploring episode: {step.info['episode_return'].item():.0f}")
