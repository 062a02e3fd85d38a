"""Adam as pure tensor arithmetic, so that a whole update compiles as one graph."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from surefoot.nn.across_ranks import mean_over_ranks


class Adam(nn.Module):
    """Adam with gradient clipping, which never applies an update that is not finite.

    Its state is a few flat buffers, so it moves and saves like any module. Gradients are averaged
    over the processes of a `torchrun` job. To change the rate, write to `lr` in place.
    """

    lr: Tensor
    first_moment: Tensor
    second_moment: Tensor
    rates: Tensor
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
        self.eps, self.max_grad_norm = eps, max_grad_norm
        size, device = sum(p.numel() for p in self.params), self.params[0].device
        self.register_buffer("lr", torch.tensor(float(lr), device=device))
        self.register_buffer("rates", torch.tensor([1 - b for b in betas], device=device), False)
        self.register_buffer("mass", torch.zeros(2, device=device))
        for name in ("first_moment", "second_moment"):
            self.register_buffer(name, torch.zeros(size, device=device))
        for name in ("steps", "skipped"):
            self.register_buffer(name, torch.zeros((), dtype=torch.int64, device=device))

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

    def _step(self, grad: Tensor, when: Tensor | None) -> Tensor:
        norm = torch.linalg.vector_norm(grad)
        finite = norm.isfinite()
        apply = finite if when is None else finite & when
        self.skipped.add_(~finite)
        self.steps.add_(apply)
        self.mass.lerp_(torch.ones_like(self.mass), apply * self.rates)
        first_mass, second_mass = self.mass.clamp(min=1e-12)
        limit = self.max_grad_norm
        clip = torch.ones_like(norm) if limit is None else (limit / (norm + 1e-6)).clamp(max=1)
        # Stacked, these are worked out once. Else Inductor does so again for every few weights.
        scale, first_rate, second_rate, second_mass, rate = torch.stack(
            [apply * clip, *(apply * self.rates), second_mass, apply * self.lr / first_mass]
        )
        grad = torch.where(scale > 0, grad * scale, 0)
        changes = self._changes(grad, first_rate, second_rate, second_mass, rate)
        for param, change in zip(self.params, changes, strict=True):
            if param.requires_grad:
                param.sub_(change.view_as(param))
        return norm

    def _changes(
        self,
        grad: Tensor,
        first_rate: Tensor,
        second_rate: Tensor,
        second_mass: Tensor,
        rate: Tensor,
    ) -> list[Tensor]:
        """Take `grad` into the moments, and return what to subtract from each parameter."""
        self.first_moment.lerp_(grad, first_rate)
        self.second_moment.lerp_(grad.square(), second_rate)
        spread = (self.second_moment / second_mass).sqrt() + self.eps
        return self._split(rate * self.first_moment / spread)

    def _split(self, flat: Tensor) -> list[Tensor]:
        return [*flat.split([p.numel() for p in self.params])]
