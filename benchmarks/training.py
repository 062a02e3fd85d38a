"""Contestants that train with the same settings. None normalises, since the peers would not."""

import importlib
from typing import Any
from unittest import mock

from benchmarks.harness import Work

PEERS = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}
PPO_WORKLOADS = {
    "ppo-cheetah": ("HalfCheetah-v5", 16, {"n_steps": 128, "batch_size": 256, "n_epochs": 10}),
    "ppo-cartpole": ("CartPole-v1", 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 20}),
}


def surefoot_ppo(workload: str, steps: int, device: str) -> Work:
    import surefoot as sf

    task, num_envs, settings = PPO_WORKLOADS[workload]
    plain = {"normalize_observations": False, "normalize_rewards": False}
    config = sf.PPOConfig(**settings, **plain, net_arch=(64, 64), activation="tanh", compile=True)
    return surefoot_work(
        sf.PPO(sf.make(task, num_envs, seed=0), config, device=device, seed=0), steps
    )


def peer_ppo(library: str, workload: str, steps: int, device: str) -> Work:
    """Stable-Baselines3 or SBX, whose default networks are the workload's two 64x64 tanh ones."""
    from stable_baselines3.common.env_util import make_vec_env

    task, num_envs, settings = PPO_WORKLOADS[workload]
    algorithm = importlib.import_module(library).PPO
    env = make_vec_env(task, num_envs, seed=0)
    return peer_work(algorithm("MlpPolicy", env, **settings, seed=0, device=device), steps)


def surefoot_sac(steps: int, device: str) -> Work:
    """S1: one env, batches of 256, 256x256 networks, one update of each a step."""
    import surefoot as sf

    config = sf.SACConfig(normalize_observations=False, compile=True)
    return surefoot_work(
        sf.SAC(sf.make("HalfCheetah-v5", seed=0), config, device=device, seed=0), steps
    )


def sac_without_our_kernel(steps: int, device: str) -> Work:
    from surefoot.compiling import matmul

    mock.patch.object(matmul, "_applies", lambda: False).start()
    return surefoot_sac(steps, device)


def peer_sac(library: str, steps: int, device: str) -> Work:
    """Stable-Baselines3 or SBX, whose defaults are S1."""
    algorithm = importlib.import_module(library).SAC
    return peer_work(algorithm("MlpPolicy", "HalfCheetah-v5", seed=0, device=device), steps)


DQN_WORKLOADS = {
    # task: (batch_size, train_freq, gradient_steps, target_update_interval)
    "Acrobot-v1": (128, 4, 4, 250),
    "CartPole-v1": (64, 256, 128, 10),
}
"""RL Zoo's, with one env and 256x256 networks."""


def _dqn_settings(task: str) -> dict[str, Any]:
    names = ("batch_size", "train_freq", "gradient_steps", "target_update_interval")
    return dict(zip(names, DQN_WORKLOADS[task], strict=True), learning_starts=0, buffer_size=50_000)


def surefoot_dqn(task: str, steps: int, device: str) -> Work:
    """With neither double targets nor a duelling head, which Stable-Baselines3 lacks."""
    import surefoot as sf

    plain = {"normalize_observations": False, "double": False, "dueling": False}
    config = sf.DQNConfig(**_dqn_settings(task), **plain, net_arch=(256, 256), compile=True)
    return surefoot_work(sf.DQN(sf.make(task, seed=0), config, device=device, seed=0), steps)


def peer_dqn(task: str, steps: int, device: str) -> Work:
    from stable_baselines3 import DQN

    wide = {"net_arch": [256, 256]}
    model = DQN("MlpPolicy", task, **_dqn_settings(task), policy_kwargs=wide, seed=0, device=device)
    return peer_work(model, steps)


def sac_products(steps: int, device: str) -> Work:
    """Only the matrix products of S1's update, by the kernel that the compiled update uses."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    from surefoot.compiling import matmul

    agent = _filled("SAC", device, compile=False)
    products = (torch.ops.aten.bmm.default, torch.ops.aten.mm.default)
    graph = make_fx(lambda: agent._minimize(True, True))().graph
    operands = [
        [
            torch.empty_strided(x.shape, x.stride(), device=device).fill_(0.1)
            for x in (arg.meta["val"] for arg in node.args)
        ]
        for node in graph.nodes
        if node.target in products
    ]
    multiply = torch.ops.surefoot.matmul if device == "cpu" and matmul.replacements() else torch.bmm

    def work() -> float:
        for _ in range(steps):
            for a, b in operands:
                result = multiply(a, b)
        result.sum().item()
        return steps

    return work


def updates(name: str, steps: int, device: str) -> Work:
    """Compiled updates alone, at S1's sizes."""
    agent = _filled(name, device, compile=True)

    def work() -> float:
        for _ in range(steps):
            result = agent._update(True, True)
        result["q"].item()
        return steps

    return work


def replay_samples(capacity: int, count: int, device: str) -> Work:
    import surefoot as sf

    env = sf.make("HalfCheetah-v5", 100, seed=0)
    buffer = sf.ReplayBuffer(capacity, env.observation_space, env.action_space, device=device)
    rollout = env.rollout(100)
    while len(buffer) < capacity:
        buffer.add(rollout)

    def work() -> float:
        for _ in range(count):
            batch = buffer.sample(256)
        batch.reward.sum().item()
        return count

    return work


def hindsight_samples(capacity: int, count: int, device: str) -> Work:
    import surefoot as sf

    env = sf.make("PointMaze_UMaze-v3", 50, max_episode_steps=50, seed=0)
    buffer = sf.HindsightBuffer(capacity, env.observation_space, env.action_space, device=device)
    rollout = env.rollout(50)
    while len(buffer) < capacity:
        buffer.add(rollout)

    def work() -> float:
        for _ in range(count):
            batch = buffer.relabelled(env, 256)
        batch.reward.sum().item()
        return count

    return work


def _filled(name: str, device: str, **settings: Any) -> Any:
    import surefoot as sf

    algorithm = getattr(sf, name)
    config = algorithm.Config(learning_starts=2000, normalize_observations=False, **settings)
    return algorithm(sf.make("HalfCheetah-v5", 50, seed=0), config, device=device, seed=0).learn(
        2000
    )


def surefoot_work(agent: Any, steps: int) -> Work:
    def work() -> float:
        before = agent.steps
        return agent.learn(steps).steps - before

    return work


def peer_work(model: Any, steps: int) -> Work:
    def work() -> float:
        before = model.num_timesteps
        return model.learn(steps, reset_num_timesteps=False).num_timesteps - before

    return work
