"""Hindsight replay (Andrychowicz et al., arXiv 1707.01495): as if what happened was the goal."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from surefoot.agents.replay import ReplayBuffer, Transitions, follows_on, left_at
from surefoot.bridge import host
from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.records import Rollout
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.engines import goals, tap
from surefoot.envs.env import Env

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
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
        if lacking := _entries_lacking(observation_space):
            raise ConfigError(f"Hindsight replay needs observations with {' and '.join(lacking)}.")
        if self.n_steps > 1:
            raise ConfigError(
                "her=True needs n_steps=1: the steps that follow one were taken for another goal, "
                "so their rewards say little about it."
            )
        self.goals = whole_number("goals", goals, 1)
        for name in ("ahead", "stride"):
            self._add_column(name, (), torch.int32)

    @staticmethod
    def accept(env: Env) -> None:
        """Refuse an env that lacks the goal interface. For an agent's own `accept`."""
        lacking = [f"the observation {key!r}" for key in _entries_lacking(env.observation_space)]
        lacking += [f"the method {name}" for name in goals.METHODS if not _has(env, name)]
        if lacking:
            raise ConfigError(
                f"her=True needs Gymnasium-Robotics' goal interface, but {env.name} lacks "
                f"{', '.join(lacking)}. Add that, or leave her out."
            )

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
        reward, ends = _judge(env, *asked)
        reward, by_goal = reward[:batch_size].float(), ends.bool()
        ended[ended.clone()] = ~by_goal[batch_size:]
        kept = batch.valid & ~chosen
        _require_same_rewards(env, reward[kept], batch.reward[kept])
        batch.reward = torch.where(chosen, reward, batch.reward)
        discount = self.gamma * ~(by_goal[:batch_size] | ended)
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


def _entries_lacking(space: Space) -> list[str]:
    return [
        key for key in (ACHIEVED, DESIRED) if not isinstance(space, Dict) or key not in space.spaces
    ]


def _has(env: Env, method: str) -> bool:
    if found := env._root._visit(partial(tap.is_method, method), np.arange(env.num_envs) == 0):
        return found[0]
    try:
        env.call(method)
    except (ConfigError, TypeError) as error:  # which says that it is missing, or takes arguments
        return isinstance(error, TypeError)
    return False


def _judge(env: Env, achieved: Tensor, desired: Tensor) -> list[Tensor]:
    """One slot answers for all."""
    given, first = (host.to_host(achieved), host.to_host(desired)), np.arange(env.num_envs) == 0
    if found := env._root._visit(partial(goals.judge_in, *given), first):
        return host.move(found[0], achieved.device)
    answers = goals.judge(lambda name: lambda *args: env.call(name, *args)[0], *given)
    return host.move(answers, achieved.device)


def _require_same_rewards(env: Env, computed: Tensor, paid: Tensor) -> None:
    """A few may differ, where rounding a goal to float32 takes it across a threshold."""
    wrong = ~torch.isclose(computed, paid, rtol=1e-3, atol=1e-4)
    if wrong.sum() > 1 + 0.05 * len(wrong):
        raise ConfigError(
            f"{env.name} paid {paid[wrong][0]:.4g} for a step to which its compute_reward gives "
            f"{computed[wrong][0]:.4g}, so relabelled rewards would be of another kind. The reward "
            "must follow from the two goals alone: with no action_repeat, no wrapper that changes "
            "rewards or goals, and no use of info."
        )
