"""What envs and policies return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from surefoot.core.tree import Tree

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Step:
    """One transition of every slot. Each tensor is `[N, ...]`."""

    obs: Tree
    """What to act on next. Where an episode ended, the first observation of the next one."""
    final_obs: Tree
    """What the action led to, before any reset."""
    reward: Tensor
    terminated: Tensor
    """The episode reached a terminal state. Only this stops bootstrapping."""
    truncated: Tensor
    """The episode was cut short, by a limit or by divergence."""
    done: Tensor
    info: dict[str, Tensor]
    """`step_count`, `episode_return`, `diverged` and the simulator's entries, before any reset."""


@dataclass(eq=False)
class Rollout:
    """Consecutive transitions, time first. Each tensor is `[T, N, ...]`."""

    obs: Tree
    """What each action was chosen on."""
    action: Tree
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    done: Tensor
    final_obs: Tree
    """What each action led to, before any reset."""
    info: dict[str, Tensor]
    extras: dict[str, Tree]
    """What the policy returned beside its actions."""


@dataclass(eq=False)
class Act:
    """An action with more to record, such as its log-probability."""

    action: Tree
    extras: dict[str, Tree] = field(default_factory=dict)
