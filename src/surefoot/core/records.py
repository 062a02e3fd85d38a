"""What envs and policies return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from surefoot.core.tree import Tree

if TYPE_CHECKING:
    from torch import Tensor

IDLE = "agent_idle"
"""With many agents, this entry of `info` marks those that took no part in a step."""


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
    """The slot has restarted. That is at once, unless its agent must wait for its group."""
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

    @property
    def valid(self) -> Tensor:
        """The steps to learn from: all but those that diverged, or in which an agent was idle."""
        lost = self.info["diverged"]
        return ~(lost | self.info[IDLE] if IDLE in self.info else lost)


@dataclass(eq=False)
class Act:
    """An action with more to record, such as its log-probability."""

    action: Tree
    extras: dict[str, Tree] = field(default_factory=dict)
