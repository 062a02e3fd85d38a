"""PPO beside the strongest pair of other tools, rsl_rl on EnvPool, and beside the physics alone.

The work is equal: 64 envs, 32 steps, 5 epochs of 4 minibatches, and two 128x128 ELU networks on
normalised observations, with the same rate and the same noise at the start.
"""

import contextlib
import io
import math
from typing import Any

import numpy as np

from benchmarks.harness import Work
from benchmarks.stepping import pool_of
from benchmarks.training import surefoot_work

ENVS, STEPS, EPOCHS, MINIBATCHES, WIDTHS = 64, 32, 5, 4, (128, 128)
RATE, NOISE = 3e-4, 0.5


def surefoot(task: str, iterations: int, device: str) -> Work:
    import surefoot as sf

    config = sf.PPOConfig(
        n_steps=STEPS,
        n_epochs=EPOCHS,
        batch_size=ENVS * STEPS // MINIBATCHES,
        net_arch=WIDTHS,
        activation="elu",
        learning_rate=RATE,
        log_std_init=math.log(NOISE),
        max_grad_norm=1.0,
        compile=True,
    )
    agent = sf.PPO(sf.make(task, ENVS, seed=0), config, device=device, seed=0)
    return surefoot_work(agent, iterations * ENVS * STEPS)


class Pool:
    """An EnvPool as rsl_rl's `VecEnv`. It counts the steps that were simulated."""

    device = "cpu"

    def __init__(self, task: str) -> None:
        self._pool = pool_of(task, ENVS, pinned=True)
        self.num_envs, self.num_actions = ENVS, self._pool.action_space.shape[0]
        self.cfg: dict[str, Any] = {}
        self.simulated = 0
        self._obs, _ = self._pool.reset()

    def get_observations(self) -> Any:
        import torch
        from tensordict import TensorDict

        return TensorDict({"policy": torch.from_numpy(self._obs).float()}, [ENVS])

    def step(self, actions: Any) -> tuple[Any, ...]:
        import torch

        clipped = actions.clamp(-1, 1).numpy()
        self._obs, reward, terminated, truncated, info = self._pool.step(clipped)
        self.simulated += np.count_nonzero(info["elapsed_step"])
        reward, done, truncated = map(torch.from_numpy, (reward, terminated | truncated, truncated))
        return self.get_observations(), reward.float(), done, {"time_outs": truncated}


def rsl_rl(task: str, iterations: int, device: str, compiled: bool) -> Work:
    import torch
    from rsl_rl.runners import OnPolicyRunner

    network = {"class_name": "MLPModel", "hidden_dims": WIDTHS, "obs_normalization": True}
    noise = {"class_name": "GaussianDistribution", "init_std": NOISE}
    config = {
        "num_steps_per_env": STEPS,
        "check_for_nan": False,
        "torch_compile_mode": "default" if compiled else None,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": noise},
        "critic": network,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": EPOCHS,
            "num_mini_batches": MINIBATCHES,
            "learning_rate": RATE,
            "schedule": "fixed",
            "entropy_coef": 0.0,
            "use_clipped_value_loss": False,
        },
    }
    torch.manual_seed(0)
    pool = Pool(task)
    with contextlib.redirect_stdout(io.StringIO()):
        runner = OnPolicyRunner(pool, config, device=device)

    def work() -> float:
        before = pool.simulated
        runner.learn(iterations)
        return pool.simulated - before

    return work


def physics(task: str, iterations: int) -> Work:
    """`mujoco.batch` under the same noise, from the standing pose, with no rewards or policy."""
    import gymnasium as gym
    from mujoco.batch import Batch

    from surefoot.engines.mujoco import Untimed

    env: Any = gym.make(task).unwrapped
    batch = Batch(env.model, ENVS)
    noise = np.random.default_rng(0).normal(0, NOISE, (iterations * STEPS, ENVS, env.model.nu))

    def work() -> float:
        batch.reset()
        for control in noise:
            batch.ctrl[:] = control
            with Untimed():
                batch.step(nstep=env.frame_skip)
        return len(noise) * ENVS

    return work
