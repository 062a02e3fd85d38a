"""A Surefoot env in the form that another library's trainers take."""

from typing import Any

from surefoot.core.errors import require
from surefoot.envs.env import Env

__all__ = ["to_gymnasium", "to_sb3", "to_torchrl"]


def to_gymnasium(env: Env, *, autoreset_mode: str = "same_step") -> Any:
    """A `gymnasium.vector.VectorEnv` of NumPy arrays.

    With `"same_step"` every step is a transition, and an episode's last observation is in
    `info["final_obs"]`. With `"next_step"`, which some of Gymnasium's wrappers need, the step after
    an episode's end only restarts it.
    """
    from surefoot.adapters.gymnasium import GymnasiumEnv

    return GymnasiumEnv(env, autoreset_mode)


def to_sb3(env: Env) -> Any:
    """A Stable-Baselines3 `VecEnv`, with episode statistics as its `Monitor` gives them."""
    require("stable_baselines3", "sb3")
    from surefoot.adapters.sb3 import SB3Env

    return SB3Env(env)


def to_torchrl(env: Env) -> Any:
    """A TorchRL `EnvBase` with `batch_size=[num_envs]`. Gradients pass through it."""
    require("torchrl", "torchrl")
    from surefoot.adapters.torchrl import TorchRLEnv

    return TorchRLEnv(env)
