"""Hindsight replay (Andrychowicz et al., arXiv 1707.01495): as if what happened was the goal."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from surefoot.agents import goal_interface
from surefoot.agents.goal_interface import ACHIEVED, DESIRED
from surefoot.agents.replay import ReplayBuffer, Transitions, follows_on, left_at
from surefoot.bridge import host
from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.records import Rollout
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.envs.env import Env

_OPEN = -1


class HindsightBuffer(ReplayBuffer):
    """A `ReplayBuffer` that can also give transitions other goals, for `her=True`.

    It takes that class's arguments, and `goals`: how many relabelled transitions a sample has for
    each real one, on average. A new goal is what the same episode achieved at that step or later.
    """

    ahead: Tensor
    """How many later steps of its episode follow each row, or `_OPEN` while more may come."""
    stride: Tensor
    """The rows from each to its slot's next, which is the number of slots at that time."""

    def __init__(
        self,
        capacity: int,
        observation_space: Space,
        action_space: Space,
        *,
        goals: int = 4,
        **options: Any,
    ) -> None:
        super().__init__(capacity, observation_space, action_space, **options)
        goal_interface.require_goals(observation_space)
        if self.n_steps > 1:
            raise ConfigError(
                "her=True needs n_steps=1: the steps that follow one were taken for another goal, "
                "so their rewards say little about it."
            )
        self.goals, self._witness = whole_number("goals", goals, 1), goal_interface.Witness()
        for name in ("ahead", "stride"):
            self._add_column(name, (), torch.int32)

    @staticmethod
    def accept(env: Env) -> None:
        """Refuse an env that lacks the goal interface. For an agent's own `accept`."""
        goal_interface.require_methods(env)

    def to_normalize(self, rollout: Rollout) -> list[Tree]:
        """Real goals may never vary along an axis that achieved ones do, so those count too."""
        return [rollout.obs, rollout.obs | {DESIRED: rollout.final_obs[ACHIEVED]}]

    @torch.no_grad()
    def add(self, rollout: Rollout, action: Tree = None) -> None:
        steps, slots = rollout.reward.shape
        for t in range(steps):
            step, taken = tree.map(lambda x, t=t: x[t : t + 1], (rollout, action))
            step = host.move(step, self.filled.device)
            now, last = tree.map(lambda x: x[0], step), self._last
            length = torch.ones(slots, dtype=torch.int64, device=self.filled.device)
            if last is not None:
                joined = follows_on(last, now)
                self._close(last["rows"][~joined], last["length"][~joined], len(joined))
                length += last["length"] * joined if len(joined) == slots else 0
            rows = self._next_rows(slots)
            super().add(step, taken)
            self.ahead[rows], self.stride[rows] = _OPEN, slots
            self._last = left_at(now, rows) | {"length": length}

    @torch.no_grad()
    def relabelled(self, env: Env, batch_size: int) -> Transitions:
        """Like `sample`, with new goals, and the rewards and endings that `env` gives for them.

        It calls into the env, so call it outside a compiled update and pass the result in.
        """
        rows = self._draw(batch_size)
        batch, ahead, stride = self.gather(rows), self.ahead[rows], self.stride[rows]
        until_newest = (self._cursor - 1 - rows) % self.capacity // stride
        choices = 1 + torch.where(ahead == _OPEN, until_newest, ahead)
        later = (rows + self._below(choices, batch_size) * stride) % self.capacity
        chosen = torch.rand(batch_size, device=rows.device) * (self.goals + 1) >= 1
        chosen &= batch.valid
        achieved, real = batch.next_obs[ACHIEVED], batch.obs[DESIRED]
        reached = self.get_buffer(self._names["next_obs"][ACHIEVED])[later]
        swap = chosen.view(-1, *[1] * (real.ndim - 1))
        batch.obs[DESIRED] = desired = torch.where(swap, reached, real)
        batch.next_obs[DESIRED] = torch.where(swap, reached, batch.next_obs[DESIRED])

        # An episode that ended for another reason than its goal, such as a fall, still ends.
        ended = self.terminated[rows] & chosen
        asked = torch.cat([achieved, achieved[ended]]), torch.cat([desired, real[ended]])
        reward, ends = goal_interface.judge(env, *asked)
        ended[ended.clone()] = ~ends[batch_size:]
        reward, ends, kept = reward[:batch_size], ends[:batch_size], batch.valid & ~chosen
        self._witness.compare(env.name, kept, reward, ends, batch.reward, self.terminated[rows])
        batch.reward = torch.where(chosen, reward, batch.reward)
        discount = self.gamma * ~(ends | ended)
        batch.discount = torch.where(chosen, discount, batch.discount)
        return batch

    def _close(self, newest: Tensor, lengths: Tensor, stride: int) -> None:
        """These episodes will get no more rows. Their oldest may have been written over."""
        for row, length in zip(newest.tolist(), lengths.tolist(), strict=True):
            age = (self._cursor - 1 - row) % self.capacity
            back = torch.arange(
                min(length, (self._size - 1 - age) // stride + 1), device=newest.device
            )
            self.ahead[(row - back * stride) % self.capacity] = back.int()
