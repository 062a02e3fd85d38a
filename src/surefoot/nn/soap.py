"""SOAP (Vyas et al., arXiv 2409.11321): Adam along the principal axes of each layer's gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from surefoot.core import ranks
from surefoot.nn.across_ranks import sum_over_ranks
from surefoot.nn.optimizer import Adam

_WIDEST = 512
"""A layer with more inputs or outputs gets plain Adam, since the cost grows with the cube."""
_REALIGN_STEPS = 32


class Soap(Adam):
    """An optimiser that often learns in far fewer steps than `Adam`, and takes longer over each.

    It is used as `Adam` is. Also call `realign` once an iteration, outside compiled code: until
    then its steps are Adam's.
    """

    aligned_at: Tensor
    """The count of steps at which the axes were last found."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(parameters, lr, betas=betas, eps=eps, max_grad_norm=max_grad_norm)
        self.register_buffer("aligned_at", torch.zeros_like(self.steps))
        self.axes = nn.ModuleDict(
            {str(index): _Axes(p) for index, p in enumerate(self.params) if _is_matrix(p)}
        )

    @torch.no_grad()
    def realign(self) -> None:
        """Turn the axes to those of recent gradients, if 32 steps have passed since last time."""
        if self.steps - self.aligned_at < _REALIGN_STEPS:
            return
        self.aligned_at.copy_(self.steps)
        moments = self._split(self.first_moment), self._split(self.second_moment)
        for index, axes in self._turned().items():
            axes.realign(*(moment[index] for moment in moments))

    def _changes(
        self,
        grad: Tensor,
        first_rate: Tensor,
        second_rate: Tensor,
        second_mass: Tensor,
        rate: Tensor,
    ) -> list[Tensor]:
        grads = self._split(grad)
        for index, axes in self._turned().items():
            axes.observe(grads[index], second_rate)
            grads[index] = axes.left.T @ axes.as_matrix(grads[index]) @ axes.right
        turned = torch.cat([x.ravel() for x in grads])
        changes = super()._changes(turned, first_rate, second_rate, second_mass, rate)
        for index, axes in self._turned().items():
            changes[index] = axes.left @ axes.as_matrix(changes[index]) @ axes.right.T
        return changes

    def _turned(self) -> dict[int, "_Axes"]:
        return {int(index): axes for index, axes in self.axes.items()}  # type: ignore[misc]


class _Axes(nn.Module):
    """Running means of G Gᵀ and Gᵀ G for one layer's gradient G, and their eigenvectors."""

    left: Tensor
    right: Tensor
    left_spread: Tensor
    right_spread: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        for side, size in zip(("left", "right"), weight.flatten(1).shape, strict=True):
            self.register_buffer(side, torch.eye(size, device=weight.device))
            self.register_buffer(f"{side}_spread", torch.zeros(size, size, device=weight.device))

    def as_matrix(self, x: Tensor) -> Tensor:
        return x.view(len(self.left), len(self.right))

    def observe(self, grad: Tensor, rate: Tensor) -> None:
        grad = self.as_matrix(grad)
        self.left_spread.lerp_(grad @ grad.T, rate)
        self.right_spread.lerp_(grad.T @ grad, rate)

    def realign(self, first_moment: Tensor, second_moment: Tensor) -> None:
        """Also carries Adam's moments over to the new axes."""
        left, right = _eigenvectors(self.left_spread), _eigenvectors(self.right_spread)
        left_turn, right_turn = left.T @ self.left, self.right.T @ right
        first, second = self.as_matrix(first_moment), self.as_matrix(second_moment)
        first.copy_(left_turn @ first @ right_turn)
        second.copy_(left_turn.square() @ second @ right_turn.square())
        self.left.copy_(left)
        self.right.copy_(right)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.numel() > 0 and max(weight.flatten(1).shape) <= _WIDEST


def _eigenvectors(spread: Tensor) -> Tensor:
    """Found on the CPU, since not every device can. Where eigenvalues are equal, rounding picks
    the vectors, so every rank takes the first's."""
    scaled = spread.cpu().double() / spread.trace().cpu().clamp(min=1e-30)
    vectors = torch.linalg.eigh(scaled).eigenvectors.to(spread)
    return sum_over_ranks(vectors * (ranks.rank() == 0))
