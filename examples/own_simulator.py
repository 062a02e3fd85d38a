"""A batch of pendulums in plain PyTorch, on any device. Nothing in a step leaves that device."""

import argparse

import torch
from gymnasium.spaces import Box

import surefoot as sf


class Pendulums(sf.Simulator):
    observation_space, action_space = Box(-8, 8, (3,)), Box(-2, 2, (1,))
    max_episode_steps, dt = 200, 0.05

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.num_envs, self.device, self.random = num_envs, device, torch.Generator(device)
        self.angle, self.speed = torch.zeros(2, num_envs, device=device)

    def observe(self) -> torch.Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)

    def reset(self, mask: torch.Tensor, seeds: list[int] | None) -> torch.Tensor:
        if seeds is not None:
            self.random.manual_seed(int(seeds[0]))
        draw = 2 * torch.rand(2, self.num_envs, generator=self.random, device=self.device) - 1
        # `where`, since to index by a mask would wait for the device.
        self.angle = torch.where(mask, torch.pi * draw[0], self.angle)
        self.speed = torch.where(mask, draw[1], self.speed)
        return self.observe()

    def step(self, action: torch.Tensor, mask: torch.Tensor) -> tuple:
        torque = action[:, 0].clamp(-2, 2)
        self.speed = (self.speed + self.dt * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle = (self.angle + self.dt * self.speed + torch.pi) % (2 * torch.pi) - torch.pi
        cost = self.angle**2 + 0.1 * self.speed**2 + 0.001 * torque**2
        return self.observe(), -cost, None, None, {}

    def state_dict(self) -> tuple:
        return self.angle, self.speed, self.random.get_state()

    def load_state_dict(self, state: tuple) -> None:
        self.angle, self.speed = state[:2]
        self.random.set_state(state[2].cpu())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=400_000)
    args = parser.parse_args()
    env = sf.make(Pendulums(256, args.device), device=args.device, seed=0)
    sf.testing.check_env(env, steps=10)
    settings = {"n_steps": 16, "batch_size": 512, "n_epochs": 5, "stagger_steps": 200}
    config = sf.PPOConfig(**settings, gamma=0.95, learning_rate=2e-3, compile=False)
    agent = sf.PPO(env, config, seed=0).learn(args.steps)
    print(f"Return: {sf.evaluate(agent, env, 256).mean:.0f}")
