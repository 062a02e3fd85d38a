"""Hindsight replay (Andrychowicz et al., arXiv 1707.01495): as if what happened was the goal."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from surefoot.agents.replay.buffer import (
    ReplayBuffer,
    Transitions,
    continues,
    open_ends,
    single_steps,
)
from surefoot.bridge import host
from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.records import Rollout
from surefoot.core.settings import whole_number
from surefoot.core.tree import Tree
from surefoot.engines import goals as goal_methods
from surefoot.envs.env import Env

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_ENOUGH_DISPUTES = 10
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
        shapes = [x.shape for x in _goal_spaces(observation_space).values()]
        if len(shapes) < 2 or shapes[0] is None or shapes[0] != shapes[1]:
            raise ConfigError(
                f"Hindsight replay puts an {ACHIEVED} in the place of a {DESIRED}, so each must be "
                f"one array, of the same shape. The observations are in {observation_space}."
            )
        if self.n_steps > 1:
            raise ConfigError(
                "her=True needs n_steps=1: the steps that follow one were taken for another goal, "
                "so their rewards say little about it."
            )
        self.goals, self._check = whole_number("goals", goals, 1), GoalRewardCheck()
        for name in ("ahead", "stride"):
            self._add_column(name, torch.int32)
        self._require_memory()

    @staticmethod
    def accept(env: Env) -> None:
        """Refuse an env that lacks the goal interface. For an agent's own `accept`."""
        found = _goal_spaces(env.observation_space)
        lacking = [f"the observation {key!r}" for key in (ACHIEVED, DESIRED) if key not in found]
        lacking += [f"the method {x}" for x in goal_methods.METHODS if not _has_method(env, x)]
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
        slots = rollout.reward.shape[1]
        for step, taken in single_steps(rollout, action):
            step = host.move(step, self.filled.device)
            now, last = tree.map(lambda x: x[0], step), self._last
            length = torch.ones(slots, dtype=torch.int64, device=self.filled.device)
            if last is not None:
                joined = continues(last, now)
                self._close_episodes(last["rows"][~joined], last["length"][~joined], len(joined))
                length += last["length"] * joined if len(joined) == slots else 0
            rows = self._next_rows(slots)
            super().add(step, taken)
            self.ahead[rows], self.stride[rows] = _OPEN, slots
            self._last = open_ends(now, rows) | {"length": length}

    @torch.no_grad()
    def relabelled(self, env: Env, batch_size: int) -> Transitions:
        """Like `sample`, with new goals, and the rewards and endings that `env` gives for them.

        It calls into the env, so call it outside a compiled update and pass the result in.
        """
        rows = self._draw_rows(batch_size)
        batch, ahead, stride = self.gather(rows), self.ahead[rows], self.stride[rows]
        until_newest = (self._cursor - 1 - rows) % self.capacity // stride
        choices = 1 + torch.where(ahead == _OPEN, until_newest, ahead)
        later = (rows + self._random_below(choices, batch_size) * stride) % self.capacity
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
        reward, ends = _ask_env(env, *asked)
        ended[ended.clone()] = ~ends[batch_size:]
        reward, ends, kept = reward[:batch_size], ends[:batch_size], batch.valid & ~chosen
        self._check.compare(env.name, kept, reward, ends, batch.reward, self.terminated[rows])
        batch.reward = torch.where(chosen, reward, batch.reward)
        discount = self.gamma * ~(ends | ended)
        batch.discount = torch.where(chosen, discount, batch.discount)
        return self._with_shown(batch)

    def _close_episodes(self, newest: Tensor, lengths: Tensor, stride: int) -> None:
        """Fill in `ahead` for episodes that get no more rows. Their oldest may be written over."""
        for row, length in zip(newest.tolist(), lengths.tolist(), strict=True):
            age = (self._cursor - 1 - row) % self.capacity
            back = torch.arange(
                min(length, (self._size - 1 - age) // stride + 1), device=newest.device
            )
            self.ahead[(row - back * stride) % self.capacity] = back.int()


class GoalRewardCheck:
    """Compares what an env's goal methods answer with what its steps really gave."""

    def __init__(self) -> None:
        self._agreed = self._disputed = 0

    def compare(
        self, name: str, real: Tensor, reward: Tensor, ends: Tensor, paid: Tensor, ended: Tensor
    ) -> None:
        """`reward` and `ends` are the answers for a batch, whose steps gave `paid` and `ended`.
        Only the rows in `real` count, since those kept their own goal.

        A few may differ, where rounding a goal to float32 takes it across a threshold.
        """
        wrong, levels = real & ~_is_close(reward, paid), reward.unique()
        sparse = len(levels) == 2
        of_neither_level = wrong & sparse & ~_is_close(levels[:2], paid[:, None]).any(1)
        if of_neither_level.any() or wrong.sum() > 1 + 0.05 * real.sum():
            row = (wrong.int() + of_neither_level).argmax()
            raise ConfigError(
                f"{name} paid {paid[row]:.4g} for a step to which its compute_reward gives "
                f"{reward[row]:.4g}, so relabelled rewards would be of another kind. The reward "
                "must follow from the two goals that compute_reward is given: with no "
                "action_repeat, no wrapper that changes rewards or goals, and no use of info or "
                "of the env's own state."
            )
        at_goal = real & (ends | (sparse & (reward == levels[-1])))
        self._agreed += int((at_goal & (ends == ended)).sum())
        self._disputed += int((at_goal & (ends != ended)).sum())
        if self._disputed > max(self._agreed, _ENOUGH_DISPUTES):
            raise ConfigError(
                f"At a goal, the steps of {name} and its compute_terminated mostly disagree on "
                "whether the episode ends, so relabelled steps would be valued wrongly. Make "
                "compute_terminated say, from the two goals that it is given, what step does."
            )


def _is_close(a: Tensor, b: Tensor) -> Tensor:
    return torch.isclose(a, b, rtol=1e-3, atol=1e-4)


def _ask_env(env: Env, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's reward, and whether it ends an episode. The first slot answers for all."""
    given, first = (host.to_host(achieved), host.to_host(desired)), np.arange(env.num_envs) == 0
    if found := env._root._visit(partial(goal_methods.judge_in, *given), first):
        answers = found[0]
    else:
        answers = goal_methods.judge(lambda name: lambda *args: env.call(name, *args)[0], *given)
    reward, ends = host.move(answers, achieved.device)
    return reward.float(), ends.bool()


def _has_method(env: Env, method: str) -> bool:
    first = np.arange(env.num_envs) == 0
    if found := env._root._visit(lambda slot: slot.is_method(method), first):
        return found[0]
    try:
        env.call(method)
    except (ConfigError, TypeError) as error:  # which says that it is missing, or takes arguments
        return isinstance(error, TypeError)
    return False


def _goal_spaces(space: Space) -> dict[str, Space]:
    entries = space.spaces if isinstance(space, Dict) else {}
    return {key: entries[key] for key in (ACHIEVED, DESIRED) if key in entries}
