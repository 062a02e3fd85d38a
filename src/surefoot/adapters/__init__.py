"""A Surefoot env in the form that another library's trainers take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from surefoot.core.errors import require
from surefoot.envs.env import Env

if TYPE_CHECKING:
    from surefoot.adapters.gymnasium import GymnasiumEnv
    from surefoot.adapters.sb3 import SB3Env
    from surefoot.adapters.torchrl import TorchRLEnv

__all__ = ["to_gymnasium", "to_sb3", "to_torchrl"]


def to_gymnasium(env: Env, *, autoreset_mode: str | AutoresetMode = "same_step") -> GymnasiumEnv:
    """A `gymnasium.vector.VectorEnv` of NumPy arrays.

    With `"same_step"` every step is a transition, and an episode's last observation is in
    `info["final_obs"]`. With `"next_step"`, which some of Gymnasium's wrappers need, the step after
    an episode's end only restarts it.
    """
    from surefoot.adapters.gymnasium import GymnasiumEnv

    return GymnasiumEnv(env, autoreset_mode)


def to_sb3(env: Env) -> SB3Env:
    """A Stable-Baselines3 `VecEnv`, with episode statistics as its `Monitor` gives them."""
    require("stable_baselines3", "sb3")
    from surefoot.adapters.sb3 import SB3Env

    return SB3Env(env)


def to_torchrl(env: Env, *, info_keys: Sequence[str] | Mapping[str, Space] = ()) -> TorchRLEnv:
    """A TorchRL `EnvBase` with `batch_size=[num_envs]`. Gradients pass through it.

    The numeric info entries named in `info_keys` become observations, at resets too. Their shapes
    are learnt from a reset and a step, unless `info_keys` is a dict of names and spaces.
    """
    require("torchrl", "torchrl")
    from surefoot.adapters.torchrl import TorchRLEnv

    return TorchRLEnv(env, info_keys)
