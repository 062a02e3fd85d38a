"""What hindsight replay asks of an env, and how it finds out that the answers are wrong."""

from functools import partial

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from surefoot.bridge import host
from surefoot.core.errors import ConfigError, warn
from surefoot.engines import goals, tap
from surefoot.envs.env import Env

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_ENOUGH_DISPUTES = 10


def require_methods(env: Env) -> None:
    lacking = [f"the observation {key!r}" for key in _entries_lacking(env.observation_space)]
    lacking += [f"the method {name}" for name in goals.METHODS if not _has(env, name)]
    if lacking:
        raise ConfigError(
            f"her=True needs Gymnasium-Robotics' goal interface, but {env.name} lacks "
            f"{', '.join(lacking)}. Add that, or leave her out."
        )


def require_goals(space: Space) -> None:
    if lacking := _entries_lacking(space):
        raise ConfigError(f"Hindsight replay needs observations with {' and '.join(lacking)}.")
    assert isinstance(space, Dict)
    achieved, desired = space[ACHIEVED], space[DESIRED]
    if achieved.shape is None or achieved.shape != desired.shape:
        raise ConfigError(
            f"Hindsight replay puts an {ACHIEVED} in the place of a {DESIRED}, so each must be one "
            f"array, of the same shape. They are in {achieved} and {desired}."
        )


def judge(env: Env, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's reward, and whether it ends an episode. One slot answers for all."""
    given, first = (host.to_host(achieved), host.to_host(desired)), np.arange(env.num_envs) == 0
    if found := env._root._visit(partial(goals.judge_in, *given), first):
        answers = found[0]
    else:
        answers = goals.judge(lambda name: lambda *args: env.call(name, *args)[0], *given)
    reward, ends = host.move(answers, achieved.device)
    return reward.float(), ends.bool()


class Witness:
    """Holds those answers to what the env's steps really gave, for the goals that they had."""

    def __init__(self) -> None:
        self._agreed = self._disputed = 0
        self._warned = False

    def compare(
        self, name: str, real: Tensor, reward: Tensor, ends: Tensor, paid: Tensor, ended: Tensor
    ) -> None:
        """`reward` and `ends` are a batch's answers. Its rows in `real` kept their own goal.

        A few may differ, where rounding a goal to float32 takes it across a threshold.
        """
        wrong, levels = real & ~_close(reward, paid), reward.unique()
        sparse = len(levels) == 2
        unheard_of = wrong & sparse & ~_close(levels[:2], paid[:, None]).any(1)
        if unheard_of.any() or wrong.sum() > 1 + 0.05 * real.sum():
            row = (wrong.int() + unheard_of).argmax()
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
        if self._disputed > max(self._agreed, _ENOUGH_DISPUTES) and not self._warned:
            self._warned = True
            warn(
                f"At a goal, the steps of {name} and its compute_terminated mostly disagree on "
                "whether the episode ends, so relabelled steps will be valued wrongly. Make "
                "compute_terminated say, from the two goals that it is given, what step does."
            )


def _close(a: Tensor, b: Tensor) -> Tensor:
    return torch.isclose(a, b, rtol=1e-3, atol=1e-4)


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
