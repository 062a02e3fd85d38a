"""Memory: a GRU or an LSTM after an encoder, and the sequences that it is trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from surefoot.core.errors import ConfigError
from surefoot.core.machine import require_memory
from surefoot.core.masks import MASK
from surefoot.core.settings import coerce, whole_number
from surefoot.core.tree import Tree
from surefoot.nn.encoder import Encoder
from surefoot.nn.symmetry import Recalled, Symmetry

Cell = Literal["gru", "lstm"]
States = dict[str, Tensor]
"""`[B, state_size]`, by the name of each encoder that has a memory."""

_MIN_SEQUENCE, _MAX_SEQUENCE = 4, 32
"""The range of the default sequence length."""


class Recurrent(nn.Module):
    """An encoder with a memory. It is pure: a state `[B, state_size]` goes in and comes out.

    Give it to an `Actor` or a critic in place of `encoder`. They then take what `recall` returns
    in place of observations, and see the encoder's features with the cell's output beside them.
    With a `symmetry`, the state also holds the memory of the observations' mirror images.
    """

    def __init__(
        self, encoder: Encoder, cell: Cell, size: int, *, symmetry: Symmetry | None = None
    ) -> None:
        super().__init__()
        self.cell, size = coerce("cell", cell, Cell), whole_number("size", size, 1)
        self.encoder, self.keys, self._symmetry = encoder, encoder.keys, symmetry
        self.size, self.features = size, encoder.features + size
        self._sides = 1 if symmetry is None else 2
        self.state_size = self._sides * size * (2 if cell == "lstm" else 1)
        gates = size * (4 if cell == "lstm" else 3)
        weights = gates * self.features
        what = f"A cell of {weights:,} weights"
        require_memory(24 * weights, what, "Lower recurrent_size.", to_train=True)
        self.from_input = nn.Linear(encoder.features, gates)
        self.from_state = nn.Linear(size, gates)
        with torch.no_grad():  # in either cell, this gate keeps the old state
            self.from_input.bias[size : 2 * size] += 1

    def initial_state(self, count: int) -> Tensor:
        """The state at the start of `count` episodes, which is zeros."""
        return self.from_state.weight.new_zeros(count, self.state_size)

    def recall(
        self, obs: Tree, state: Tensor, done: Tensor | None = None
    ) -> tuple[Recalled, Tensor]:
        """Take in normalised observations, and return what is recalled and the next state.

        They are one step `[B, ...]`, or with `done` `[T, B]`, sequences as `[T * B, ...]`, time
        first. The state is cleared after each step that is `done`.
        """
        sides, count = self._sides, state.shape[0]
        mask = obs.get(MASK) if isinstance(obs, dict) else None
        if self._symmetry is not None:
            obs = self._symmetry.doubled(obs, self.keys)
        seen = self.encoder(obs)
        steps = 1 if done is None else len(done)
        inputs = self.from_input(seen).unflatten(0, (sides, steps, count))
        state, outputs = state.unflatten(1, (sides, -1)).transpose(0, 1), []
        for step, gates in enumerate(inputs.unbind(1)):
            state = self._lstm(gates, state) if self.cell == "lstm" else self._gru(gates, state)
            outputs.append(state[..., : self.size])
            if done is not None:
                state = state.masked_fill(done[step, :, None], 0)
        features = torch.cat([seen, torch.stack(outputs, 1).flatten(0, 2)], 1)
        recalled = Recalled(*features.unflatten(0, (sides, -1)), mask=mask)  # type: ignore[misc]
        return recalled, state.transpose(0, 1).flatten(1)

    def forward(self, recalled: Recalled) -> Tensor:
        if not isinstance(recalled, Recalled):
            raise ConfigError(
                "This network has a memory, so observations alone do not say what it gives. Pass "
                "it what its encoder's recall(obs, state) returns, or act through agent.session."
            )
        return recalled.own

    def _gru(self, gates: Tensor, state: Tensor) -> Tensor:
        (reset, keep, new), old = gates.chunk(3, -1), self.from_state(state).chunk(3, -1)
        new = torch.tanh(new + torch.sigmoid(reset + old[0]) * old[2])
        return new + torch.sigmoid(keep + old[1]) * (state - new)

    def _lstm(self, gates: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, -1)
        write, keep, new, show = (gates + self.from_state(output)).chunk(4, -1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        return torch.cat([show.sigmoid() * cell.tanh(), cell], -1)


@dataclass(frozen=True)
class _ResettablePolicy:
    """A policy with the `reset` that a rollout calls."""

    act: Callable[[Tree], Tree]
    reset: Callable[[Tensor], None]

    def __call__(self, obs: Tree) -> Tree:
        return self.act(obs)


class Recurrence(nn.Module):
    """Lets one on-policy update train networks with a memory and without.

    It keeps each training slot's state, and cuts rollouts into sequences. Its methods return what
    each network takes as input, by the network's name. A network with no memory takes the
    observation itself, and if none has a memory, a sequence is a single step.

    Args:
        encoders: By name, each network, or just its encoder.
        num_envs: The slots.
        n_steps: The steps that each slot takes in an iteration.
        length: The steps of a sequence. By default the longest up to 32 that divides `n_steps`.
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
        self._cells = {  # a plain dict, since their networks own them
            name: part
            for name, network in encoders.items()
            for part in network.modules()
            if isinstance(part, Recurrent)
        }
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

    def recall_minibatch(self, obs: Tree, states: States, done: Tensor) -> dict[str, Tree]:
        """Go again through one of `minibatches`, whose steps are given as `[length * B, ...]`.

        `states` are those from before each step. A sequence begins with its first step's.
        """
        done = done.view(self.length, -1)
        first = {name: state[: done.shape[1]] for name, state in states.items()}
        return self.recall(obs, first, done)[0]

    def reset(self, mask: Tensor) -> None:
        """Clear the state of the slots where `mask` is set."""
        for name in self._cells:
            self.get_buffer(name).masked_fill_(mask[:, None], 0)

    def forgetting(self, policy: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
        """`policy`, with the `reset` by which a rollout clears the slots that restart."""
        return _ResettablePolicy(policy, self.reset) if self._cells else policy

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
        size = min(max(1, batch_size // self.length), len(order))
        return [sequences[:, part] for part in order.split(size)]


def _sequence_length(n_steps: int, given: int | None) -> int:
    if given is not None and n_steps % given:
        raise ConfigError(
            f"sequence_length={given} does not divide n_steps={n_steps}. Change one of them."
        )
    length = given or max(x for x in range(1, _MAX_SEQUENCE + 1) if n_steps % x == 0)
    if given is None and length < _MIN_SEQUENCE:
        raise ConfigError(
            f"n_steps={n_steps} splits only into sequences of {length}, which are too short to "
            "teach a memory. Choose a multiple of 16, or set sequence_length."
        )
    return length
