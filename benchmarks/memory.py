"""Recurrent PPO where velocities are hidden: `python -m benchmarks.memory [--seeds ...]`.

The steps, the scores to pass and the settings, but for `OURS`, are RL Zoo's for sb3-contrib's
RecurrentPPO. The race against that library is `python -m benchmarks.speed recurrent`.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.harness import Work
from benchmarks.training import peer_work, surefoot_work

STEPS, SIZE = 100_000, 64
SHOWN = {"CartPole-v1": [1, 0, 1, 0], "Pendulum-v1": [1, 1, 0]}
ZOO: dict[str, tuple[float, int, dict[str, Any]]] = {
    # task: (the score, the envs, the settings that both libraries name alike)
    "CartPole-v1": (
        500,
        8,
        {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8},
    ),
    "Pendulum-v1": (
        -218,
        4,
        {"n_steps": 1024, "batch_size": 128, "gamma": 0.9, "use_sde": True, "sde_sample_freq": 4},
    ),
}
OURS = {
    "CartPole-v1": {
        "learning_rate": 2e-3,
        "lr_schedule": "linear",
        "n_epochs": 8,
        "gamma": 0.99,
        "gae_lambda": 0.92,
    }
}
"""With the Zoo's shorter horizon, some CartPole episodes end early. The race uses the Zoo's."""


def without_velocities(task: str) -> gym.Env:
    env, shown = gym.make(task), np.float32(SHOWN[task])
    return gym.wrappers.TransformObservation(env, lambda obs: obs * shown, env.observation_space)


def agent_for(task: str, seed: int, cell: str | None, device: str = "cpu", **more: Any) -> Any:
    import surefoot as sf

    _, num_envs, settings = ZOO[task]
    ours = {"recurrent": cell, "net_arch": (SIZE,), "activation": "relu", "ortho_init": False}
    config = sf.PPOConfig(**settings | ours | {"learning_rate": 1e-3} | more)
    env = sf.make(partial(without_velocities, task), num_envs, seed=seed)
    return sf.PPO(env, config, seed=seed, device=device)


def surefoot(task: str, steps: int, device: str) -> Work:
    plain = {"normalize_observations": False, "normalize_rewards": False}
    return surefoot_work(agent_for(task, 0, "lstm", device, **plain, compile=True), steps)


def sb3_contrib(task: str, steps: int, device: str) -> Work:
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    _, num_envs, settings = ZOO[task]
    network = {"net_arch": [SIZE], "activation_fn": torch.nn.ReLU, "ortho_init": False}
    model = RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env(partial(without_velocities, task), num_envs, seed=0),
        learning_rate=1e-3,
        policy_kwargs=network | {"lstm_hidden_size": SIZE},
        seed=0,
        device=device,
        **settings,
    )
    return peer_work(model, steps)


def main() -> None:
    import surefoot as sf

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(ZOO))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cells", nargs="+", default=["lstm", "none"], help="gru, lstm or none")
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    for task in args.tasks:
        for cell in args.cells:
            scores = []
            more = OURS[task] | {"schedule_steps": args.steps} if task in OURS else {}
            for seed in args.seeds:
                agent = agent_for(task, seed, None if cell == "none" else cell, **more)
                agent.learn(args.steps - args.steps % (agent.config.n_steps * agent.num_envs))
                env = sf.make(partial(without_velocities, task), 50)
                scores.append(round(sf.evaluate(agent, env, 200, seed=10_000).mean, 1))
            median = statistics.median(scores)
            print(f"{task}, {cell}: {scores}, median {median} (Zoo: {ZOO[task][0]})", flush=True)


if __name__ == "__main__":
    main()
