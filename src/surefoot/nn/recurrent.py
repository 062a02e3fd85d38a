"""Memory: a GRU or an LSTM between an encoder and the layers that follow it."""

from typing import Literal

import torch
from torch import Tensor, nn

from surefoot.core.errors import ConfigError
from surefoot.core.memory import require_memory
from surefoot.core.settings import coerce, whole_number
from surefoot.core.tree import Tree
from surefoot.nn.encoder import Encoder
from surefoot.nn.symmetry import Recalled, Symmetry

Cell = Literal["gru", "lstm"]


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
        require_memory(24 * weights, f"A cell of {weights:,} weights", "Lower recurrent_size.")
        self.from_input, self.from_state = (
            nn.Linear(encoder.features, gates),
            nn.Linear(size, gates),
        )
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
        seen = self.encoder(
            obs if self._symmetry is None else self._symmetry.doubled(obs, self.keys)
        )
        steps = 1 if done is None else len(done)
        inputs = self.from_input(seen).unflatten(0, (sides, steps, count))
        state, outputs = state.unflatten(1, (sides, -1)).transpose(0, 1), []
        for step, gates in enumerate(inputs.unbind(1)):
            state = self._lstm(gates, state) if self.cell == "lstm" else self._gru(gates, state)
            outputs.append(state[..., : self.size])
            if done is not None:
                state = state.masked_fill(done[step, :, None], 0)
        features = torch.cat([seen, torch.stack(outputs, 1).flatten(0, 2)], 1)
        return Recalled(*features.unflatten(0, (sides, -1))), state.transpose(0, 1).flatten(1)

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
