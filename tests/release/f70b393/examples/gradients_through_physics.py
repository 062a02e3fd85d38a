"""Backpropagate a reward through Brax's physics into a PyTorch policy, and then learn that way."""

import argparse

import torch
from torch import nn

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=100)
args = parser.parse_args()

torch.manual_seed(0)
device = sf.best_device()
policy = nn.Sequential(nn.Linear(17, 64), nn.ELU(), nn.Linear(64, 6), nn.Tanh()).to(device)
options = {"requires_grad": True, "device": device, "seed": 0}

for size in ({}, {"num_envs": 1}, {"num_envs": 10}):
    env = sf.make("brax/halfcheetah", **size, **options)
    policy.zero_grad()
    env.rollout(10, policy).reward.mean().backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in policy.parameters()])
    print(f"Batch of {env.num_envs}: the gradient's norm is {norm:.3f}")

optimizer = torch.optim.Adam(policy.parameters(), 3e-3, betas=(0.7, 0.95))
for update in range(args.updates):
    env.reset()  # or env.detach(), to go on from here with a new graph
    reward = env.rollout(10, policy).reward.mean()
    optimizer.zero_grad()
    (-reward).backward()
    nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    if update % 10 == 0 or update == args.updates - 1:
        print(f"Update {update}: mean reward {reward.item():.3f}")
