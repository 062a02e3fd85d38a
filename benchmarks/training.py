"""Contestants that train with the same settings. None normalises, since the peers would not."""

import importlib
from typing import Any

from benchmarks.harness import Work

PPO_WORKLOADS = {
    "p1": ("HalfCheetah-v5", 16, {"n_steps": 128, "batch_size": 256, "n_epochs": 10}),
    "p2": ("CartPole-v1", 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 20}),
}


def surefoot_ppo(workload: str, steps: int, device: str) -> Work:
    import surefoot as sf

    task, num_envs, settings = PPO_WORKLOADS[workload]
    plain = {"normalize_observations": False, "normalize_rewards": False}
    config = sf.PPOConfig(**settings, **plain, net_arch=(64, 64), activation="tanh", compile=True)
    return _surefoot_work(
        sf.PPO(sf.make(task, num_envs, seed=0), config, device=device, seed=0), steps
    )


def peer_ppo(library: str, workload: str, steps: int, device: str) -> Work:
    """Stable-Baselines3 or SBX, whose default networks are the workload's two 64x64 tanh ones."""
    from stable_baselines3.common.env_util import make_vec_env

    task, num_envs, settings = PPO_WORKLOADS[workload]
    algorithm = importlib.import_module(library).PPO
    env = make_vec_env(task, num_envs, seed=0)
    return _peer_work(algorithm("MlpPolicy", env, **settings, seed=0, device=device), steps)


def _surefoot_work(agent: Any, steps: int) -> Work:
    def work() -> float:
        before = agent.steps
        return agent.learn(steps).steps - before

    return work


def _peer_work(model: Any, steps: int) -> Work:
    def work() -> float:
        before = model.num_timesteps
        return model.learn(steps, reset_num_timesteps=False).num_timesteps - before

    return work
