"""Four CPU envs, with a limit inside and a transform on top, feed a policy on a GPU."""

import argparse

import gymnasium as gym
import torch

import surefoot as sf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="auto", help="by default the best at hand")
args = parser.parse_args()

for engine in ("serial", "parallel"):
    cars = sf.make(
        lambda: gym.make("MountainCar-v0", max_episode_steps=10),
        4,
        engine=engine,
        device=args.device,
        seed=0,
    )
    with sf.transforms.FrameStack(cars, 2) as env:
        network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3)).to(env.device)

        def policy(obs: torch.Tensor, network: torch.nn.Module = network) -> sf.Act:
            choice = torch.distributions.Categorical(logits=network(obs))
            action = choice.sample()
            return sf.Act(action, {"log_prob": choice.log_prob(action)})

        for index in range(10):
            rollout = env.rollout(13, policy)
            expected = (13 * index + torch.arange(13, device=env.device)[:, None]) % 10 + 1
            assert (rollout.info["step_count"] == expected).all()
            assert (rollout.truncated == (expected == 10)).all()
        print(f"{engine} to {env.device}: every step count and truncation of 130 steps is exact")
