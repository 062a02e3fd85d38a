"""Distributions over actions `[..., A]`. Log-probabilities and entropies are summed over `A`.

Unlike `torch.distributions` they check nothing at run time, so they compile and never synchronise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

LOG_STD_RANGE = (-20.0, 2.0)
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(ABC):
    """A batch of distributions over flat actions. None reads a tensor's value, so all compile."""

    @abstractmethod
    def mode(self) -> Tensor:
        """The deterministic action."""

    @abstractmethod
    def sample(self) -> Tensor:
        """A random action. Continuous ones carry gradients to the parameters."""

    @abstractmethod
    def log_prob(self, action: Tensor) -> Tensor:
        """The log of each whole action's density or chance."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """In nats, summed over an action's entries."""


class Gaussian(Distribution):
    """Independent normals. `log_std` is clamped to [-20, 2], where float32 stays finite."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std.clamp(*LOG_STD_RANGE)

    def mode(self) -> Tensor:
        return self.mean

    def sample(self) -> Tensor:
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def log_prob(self, action: Tensor) -> Tensor:
        return _normal_log_prob((action - self.mean) * torch.exp(-self.log_std), self.log_std)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_2PI)).expand_as(self.mean).sum(-1)


class SquashedGaussian(Distribution):
    """The tanh of a Gaussian, for actions within ±1."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.base = Gaussian(mean, log_std)

    def mode(self) -> Tensor:
        return self.base.mean.tanh()

    def sample(self) -> Tensor:
        return self.base.sample().tanh()

    def sample_with_log_prob(self, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """An action and its log-probability, which stays exact where tanh rounds to ±1.

        `noise` is the standard normal draw to use, if the caller has one.
        """
        noise = torch.randn_like(self.base.mean) if noise is None else noise
        raw = self.base.mean + self.base.log_std.exp() * noise
        return raw.tanh(), _normal_log_prob(noise, self.base.log_std) - _log_tanh_slope(raw)

    def log_prob(self, action: Tensor) -> Tensor:
        edge = 1 - torch.finfo(action.dtype).eps
        raw = action.clamp(-edge, edge).atanh()
        return self.base.log_prob(raw) - _log_tanh_slope(raw)

    def entropy(self) -> Tensor:
        """An estimate from one sample, since there is no closed form."""
        return -self.sample_with_log_prob()[1]


class Categorical(Distribution):
    """One choice from each of `len(sizes)` groups, whose logits lie side by side.

    An option that is not `legal`, which is shaped like the logits, has no chance at all.
    """

    def __init__(self, logits: Tensor, sizes: Sequence[int], legal: Tensor | None = None) -> None:
        if legal is not None:  # a finite number, so that no gradient is NaN
            logits = logits.masked_fill(~legal, -1e30)
        self.groups = [group.log_softmax(-1) for group in logits.split(list(sizes), -1)]

    def mode(self) -> Tensor:
        return torch.stack([group.argmax(-1) for group in self.groups], -1)

    def sample(self) -> Tensor:
        # The Gumbel-max trick, since torch.multinomial synchronises.
        races = [x - torch.rand_like(x).clamp(min=1e-30).log().neg().log() for x in self.groups]
        return torch.stack([race.argmax(-1) for race in races], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        # A comparison in place of a gather: its gradient is no scatter, so it fuses.
        chosen = [
            torch.where(index == torch.arange(group.shape[-1], device=index.device), group, 0)
            for group, index in zip(self.groups, action.split(1, -1), strict=True)
        ]
        return torch.cat(chosen, -1).sum(-1)

    def entropy(self) -> Tensor:
        log_p = torch.cat(self.groups, -1).clamp(min=-1e4)
        return -(log_p.exp() * log_p).sum(-1)


class Bernoulli(Distribution):
    """Independent bits, as floats."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def mode(self) -> Tensor:
        return (self.logits > 0).float()

    def sample(self) -> Tensor:
        return (torch.rand_like(self.logits) < self.logits.sigmoid()).float()

    def log_prob(self, action: Tensor) -> Tensor:
        return (action * self.logits - F.softplus(self.logits)).sum(-1)

    def entropy(self) -> Tensor:
        return -self.log_prob(self.logits.sigmoid())


class Joint(Distribution):
    """Independent distributions, whose actions of `sizes` entries lie side by side as floats."""

    def __init__(self, parts: Sequence[Distribution], sizes: Sequence[int]) -> None:
        self.parts, self.sizes = parts, list(sizes)

    def mode(self) -> Tensor:
        return torch.cat([part.mode().float() for part in self.parts], -1)

    def sample(self) -> Tensor:
        return torch.cat([part.sample().float() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        pieces = zip(self.parts, action.split(self.sizes, -1), strict=True)
        return torch.stack([part.log_prob(piece) for part, piece in pieces]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)


def _normal_log_prob(standardized: Tensor, log_std: Tensor) -> Tensor:
    return (-0.5 * standardized.square() - log_std - _HALF_LOG_2PI).sum(-1)


def _log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)²), in a form that does not underflow."""
    return (2 * (math.log(2) - x - F.softplus(-2 * x))).sum(-1)
