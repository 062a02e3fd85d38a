"""What an on-policy algorithm needs in order to train networks with or without a memory alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.nn.recurrent import Recurrent

States = dict[str, Tensor]
"""`[B, state_size]`, by the name of each encoder that has a memory."""

_SHORTEST, _LONGEST = 4, 32


@dataclass(frozen=True)
class _Forgetting:
    act: Callable[[Tree], Tree]
    reset: Callable[[Tensor], None]

    def __call__(self, obs: Tree) -> Tree:
        return self.act(obs)


class Recurrence(nn.Module):
    """Each training slot's state in some encoders, and the sequences to learn from.

    Methods return, by each encoder's name, what its network takes. For one that is no `Recurrent`
    that is the observation itself, and where none is, a sequence is a single step.

    Args:
        encoders: By name.
        num_envs: The slots.
        n_steps: The steps that each slot takes in an iteration.
        length: Of a sequence. By default the longest up to 32 that divides `n_steps`.
    """

    def __init__(
        self,
        encoders: Mapping[str, nn.Module],
        num_envs: int,
        n_steps: int,
        length: int | None = None,
    ) -> None:
        super().__init__()
        self._names = list(encoders)
        # A plain dict, since their networks own them.
        self._cells = {name: x for name, x in encoders.items() if isinstance(x, Recurrent)}
        for name, cell in self._cells.items():
            self.register_buffer(name, cell.initial_state(num_envs))
        self.length = _sequence_length(n_steps, length) if self._cells else 1

    def advance(self, obs: Tree) -> tuple[dict[str, Tree], States]:
        """Take in each slot's normalised observation. Also returns the states from before it."""
        before = {name: self.get_buffer(name).clone() for name in self._cells}
        seen, after = self.recall(obs, before)
        for name, state in after.items():
            self.get_buffer(name).copy_(state)
        return seen, before

    def recall(
        self, obs: Tree, states: States, done: Tensor | None = None
    ) -> tuple[dict[str, Tree], States]:
        """`Recurrent.recall` in each encoder. It leaves the slots' states alone."""
        seen, after = dict.fromkeys(self._names, obs), {}
        for name, cell in self._cells.items():
            seen[name], after[name] = cell.recall(obs, states[name], done)
        return seen, after

    def reset(self, mask: Tensor) -> None:
        """Clear the state of the slots where `mask` is set."""
        for name in self._cells:
            self.get_buffer(name).masked_fill_(mask[:, None], 0)

    def forgetting(self, policy: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
        """`policy`, with the `reset` by which a rollout clears the slots that restart."""
        if not self._cells:
            return policy
        return _Forgetting(policy, self.reset)

    def minibatches(self, done: Tensor, batch_size: int) -> list[Tensor]:
        """One shuffled pass over a rollout whose `done` is `[T, N]`. Each minibatch is
        `[length, B]` rows of the flattened rollout, with a sequence in each column."""
        steps, slots = done.shape
        if steps % self.length:
            raise ConfigError(
                f"This agent learns from sequences of {self.length} steps, so n_steps cannot "
                f"become {steps}. Choose a multiple, or build a new agent."
            )
        rows = torch.arange(steps * slots, device=done.device).view(-1, self.length, slots)
        sequences = rows.transpose(0, 1).flatten(1)
        order = torch.randperm(sequences.shape[1], device=done.device)
        return [sequences[:, part] for part in order.split(max(1, batch_size // self.length))]


def _sequence_length(n_steps: int, given: int | None) -> int:
    if given is not None and n_steps % given:
        raise ConfigError(
            f"sequence_length={given} does not divide n_steps={n_steps}. Change one of them."
        )
    length = given or max(x for x in range(1, _LONGEST + 1) if n_steps % x == 0)
    if given is None and length < _SHORTEST:
        raise ConfigError(
            f"n_steps={n_steps} splits only into sequences of {length}, which are too short to "
            "teach a memory. Choose a multiple of 16, or set sequence_length."
        )
    return length
