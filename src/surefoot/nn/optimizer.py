"""Adam and SOAP as pure tensor arithmetic, so that a whole update compiles as one graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core import machine
from surefoot.nn.across_ranks import mean_over_ranks, sum_over_ranks

_SOAP_MAX_WIDTH = 512
"""A layer with more inputs or outputs gets plain Adam, since SOAP's cost grows with the cube."""
_SOAP_REALIGN_STEPS = 32


class Adam(nn.Module):
    """Adam with gradient clipping, which never applies an update that is not finite.

    Its state is a few flat buffers, so it moves and saves like any module. Gradients are averaged
    over the processes of a `torchrun` job. To change the rate, write to `lr` in place.
    """

    lr: Tensor
    first_moment: Tensor
    second_moment: Tensor
    rates: Tensor
    """1 - beta for each moment."""
    mass: Tensor
    """1 - beta ** steps for each moment, which corrects for their start at zero."""
    steps: Tensor
    skipped: Tensor
    """How many updates were left out because their gradient was not finite."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__()
        self.params = list(dict.fromkeys(parameters))  # a plain list: their modules own them
        self.eps, self.max_grad_norm, self._learning_rate = eps, max_grad_norm, lr
        size, device = sum(p.numel() for p in self.params), self.params[0].device
        self.register_buffer("lr", torch.tensor(float(lr), device=device))
        self.register_buffer("rates", torch.tensor([1 - b for b in betas], device=device), False)
        self.register_buffer("mass", torch.zeros(2, device=device))
        for name in ("first_moment", "second_moment"):
            self.register_buffer(name, torch.zeros(size, device=device))
        for name in ("steps", "skipped"):
            self.register_buffer(name, torch.zeros((), dtype=torch.int64, device=device))

    @property
    def learning_rate(self) -> float:
        """The rate that it was given, from which a schedule may have moved `lr`."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._learning_rate = rate
        self.lr.fill_(rate)

    def minimize(self, loss: Tensor, *, when: Tensor | None = None) -> Tensor:
        """Take one step down `loss`, unless `when` is false. Returns the gradient's norm."""
        trained = [p for p in self.params if p.requires_grad]
        found = iter(torch.autograd.grad(loss, trained, allow_unused=True))
        with torch.no_grad():
            grads = [next(found) if p.requires_grad else None for p in self.params]
            flat = [
                p.new_zeros(p.numel()) if grad is None else grad.reshape(-1)
                for p, grad in zip(self.params, grads, strict=True)
            ]
            return self._step(mean_over_ranks(torch.cat(flat)), when)

    def realign(self) -> None:
        """Adam has no axes to turn. So a loop that calls this serves either optimiser."""

    def _step(self, grad: Tensor, when: Tensor | None) -> Tensor:
        norm = torch.linalg.vector_norm(grad)
        finite = norm.isfinite()
        apply = finite if when is None else finite & when
        self.skipped.add_(~finite)
        self.steps.add_(apply)
        self.mass.lerp_(torch.ones_like(self.mass), rates := apply * self.rates)
        first_mass, second_mass = self.mass.clamp(min=1e-12)
        limit = self.max_grad_norm
        clip = torch.ones_like(norm) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
        # Stacked, these are worked out once. Else Inductor does so again for every few weights.
        stacked = torch.stack([*rates, apply * clip, second_mass, apply * self.lr / first_mass])
        rates, (scale, second_mass, lr) = stacked.split([2, 3])
        grad = (grad * scale).nan_to_num(0)  # all zeros, unless it is applied
        changes = self._changes(grad, rates, second_mass, lr)
        for param, change in zip(self.params, changes, strict=True):
            if param.requires_grad:
                param.sub_(change.view_as(param))
        return norm

    def _changes(self, grad: Tensor, rates: Tensor, mass: Tensor, lr: Tensor) -> list[Tensor]:
        """Take `grad` into the moments, and return what to subtract from each parameter."""
        self.first_moment.lerp_(grad, rates[0])
        self.second_moment.lerp_(grad.square(), rates[1])
        spread = (self.second_moment / mass).sqrt() + self.eps
        return self._split(lr * self.first_moment / spread)

    def _split(self, flat: Tensor) -> list[Tensor]:
        return [*flat.split([p.numel() for p in self.params])]


class Soap(Adam):
    """SOAP (Vyas et al., arXiv 2409.11321): Adam along the principal axes of a layer's gradients.

    It often learns in far fewer steps than `Adam`, and takes longer over each. Use it as you would
    `Adam`, and also call `realign` once an iteration, outside compiled code. Until the first such
    call its steps are Adam's.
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
            {str(index): _Axes(p) for index, p in enumerate(self.params) if _gets_axes(p)}
        )

    @torch.no_grad()
    def realign(self) -> None:
        """Turn the axes to those of recent gradients, if 32 steps have passed since last time."""
        if self.steps - self.aligned_at < _SOAP_REALIGN_STEPS:
            return
        self.aligned_at.copy_(self.steps)
        moments = self._split(self.first_moment), self._split(self.second_moment)
        for index, axes in self._axes_by_index().items():
            axes.realign(*(moment[index] for moment in moments))

    def _changes(self, grad: Tensor, rates: Tensor, mass: Tensor, lr: Tensor) -> list[Tensor]:
        grads = self._split(grad)
        for index, axes in self._axes_by_index().items():
            grads[index] = axes.take_in(grads[index], rates[1])
        turned = torch.cat([x.ravel() for x in grads])
        changes = super()._changes(turned, rates, mass, lr)
        for index, axes in self._axes_by_index().items():
            changes[index] = axes.left @ axes.as_matrix(changes[index]) @ axes.right.T
        return changes

    def _axes_by_index(self) -> dict[int, "_Axes"]:
        return {int(index): axes for index, axes in self.axes.items()}  # type: ignore[misc]


def optimizer_for(config: Any, parameters: Iterable[Tensor], eps: float = 1e-8) -> Adam:
    """The config's `optimizer`, "adam" or "soap", with its `learning_rate` and `max_grad_norm`."""
    kind = Soap if config.optimizer == "soap" else Adam
    return kind(parameters, config.learning_rate, eps=eps, max_grad_norm=config.max_grad_norm)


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
        return x.view(self.left.shape[0], -1)

    def take_in(self, grad: Tensor, rate: Tensor) -> Tensor:
        """Count a gradient towards the means, and return it along the axes."""
        grad = self.as_matrix(grad)
        self.left_spread.lerp_(grad @ grad.T, rate)
        self.right_spread.lerp_(grad.T @ grad, rate)
        return self.left.T @ grad @ self.right

    def realign(self, first_moment: Tensor, second_moment: Tensor) -> None:
        """Find the eigenvectors anew, and carry Adam's moments over to them."""
        left, right = _eigenvectors(self.left_spread), _eigenvectors(self.right_spread)
        left_turn, right_turn = left.T @ self.left, self.right.T @ right
        first, second = self.as_matrix(first_moment), self.as_matrix(second_moment)
        first.copy_(left_turn @ first @ right_turn)
        second.copy_(left_turn.square() @ second @ right_turn.square())
        self.left.copy_(left)
        self.right.copy_(right)


def _gets_axes(weight: Tensor) -> bool:
    is_matrix = weight.ndim > 1 and weight.numel() > 0
    return is_matrix and max(weight.flatten(1).shape) <= _SOAP_MAX_WIDTH


def _eigenvectors(spread: Tensor) -> Tensor:
    """They are found on the CPU, since not every device has `eigh`. Where eigenvalues are equal,
    rounding picks the vectors, so every rank takes those of rank 0."""
    scaled = spread.cpu().double() / spread.trace().cpu().clamp(min=1e-30)
    vectors = torch.linalg.eigh(scaled).eigenvectors.to(spread)
    return sum_over_ranks(vectors * (machine.rank() == 0))
