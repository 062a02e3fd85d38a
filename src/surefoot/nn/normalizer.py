"""Running statistics of observations and returns, kept in buffers so that they move and save."""

from collections.abc import Collection

import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.core import spaces, tree
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree
from surefoot.nn.across_ranks import sum_over_ranks
from surefoot.nn.encoder import is_normalized
from surefoot.nn.returns import linear_scan
from surefoot.nn.symmetry import Symmetry

CLIP = 10.0
"""Normalised values stay within this many standard deviations."""


class Moments(nn.Module):
    """A running mean and variance, by the pairwise update of Chan et al., over all processes."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.float()
        return ((x - self.mean) * torch.rsqrt(self.var + 1e-8)).clamp(-CLIP, CLIP)

    @torch.no_grad()
    def update(self, x: Tensor, valid: Tensor | None) -> None:
        if not self.mean.numel():
            return
        x = x.reshape(-1, *self.mean.shape).float()
        rows = x.new_ones(len(x), dtype=torch.bool) if valid is None else valid.reshape(-1)
        rows = rows.reshape(-1, *[1] * self.mean.ndim)
        added = sum_over_ranks(rows.sum())
        mean = sum_over_ranks(torch.where(rows, x, 0).sum(0)) / added
        var = sum_over_ranks(torch.where(rows, x - mean, 0).square().sum(0)) / added
        share, shift = added / (self.count + added), mean - self.mean
        var = self.var.lerp(var, share) + shift.square() * (share * (1 - share))
        usable = var.isfinite()  # false if no row is valid, or if the squares overflow float32
        self.mean.copy_(torch.where(usable, self.mean + share * shift, self.mean))
        self.var.copy_(torch.where(usable, var, self.var))
        self.count.add_(added)


class Normalizer(nn.Module):
    """Standardises the Box leaves of an observation. Images and discrete leaves pass unchanged,
    and so do those whose paths are in `raw`.

    Calling it never changes its statistics: only `update` does. With a `symmetry` they also count
    each observation's mirror image, so that mirroring and normalising commute.
    """

    def __init__(
        self,
        space: Space,
        enabled: bool = True,
        *,
        symmetry: Symmetry | None = None,
        raw: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._symmetry = symmetry
        leaves = spaces.by_path(space) if enabled else {}
        chosen = [path for path in sorted(leaves) if is_normalized(leaves[path])]
        self.index = {path: index for index, path in enumerate(chosen) if path not in raw}
        self.moments = nn.ModuleList(Moments(leaves[path].shape or ()) for path in chosen)

    def forward(self, obs: Tree) -> Tree:
        """Normalise an observation with any leading axes, or some entries of one."""
        if not self.index:
            return obs
        leaves = tree.paths(obs).items()
        return tree.unflatten(
            obs, [self.moments[self.index[p]](x) if p in self.index else x for p, x in leaves]
        )

    def as_batch(self, obs: Tree, valid: Tensor | None = None) -> Tree:
        """A rollout's observations `[T, N, ...]`, normalised, as one batch `[T * N, ...]`.

        Those that are not `valid` become zeros, since what a diverged slot saw may be huge.
        """
        batch = tree.map(lambda x: x.flatten(0, 1), self(obs))
        if valid is None:
            return batch
        return tree.map(lambda x: x.masked_fill(~valid.reshape(-1, *[1] * (x.ndim - 1)), 0), batch)

    def update(self, obs: Tree, valid: Tensor | None = None) -> None:
        """Take in observations with any leading axes, leaving out those not marked `valid`."""
        if self._symmetry is not None:
            obs = tree.map(lambda *both: torch.stack(both), obs, self._symmetry.observation(obs))
            valid = None if valid is None else torch.stack([valid, valid])
        leaves = tree.paths(obs)
        for path in (path for path in self.index if path in leaves):
            moments = self.moments[self.index[path]]
            assert isinstance(moments, Moments)
            moments.update(leaves[path], valid)

    def settle(self) -> None:
        """Make the statistics so far outweigh all that come later, in any agent that takes them on.
        An entry that has none yet is left to learn."""
        for moments in self.moments:
            assert isinstance(moments, Moments)
            moments.count.copy_((moments.count > 0) * 2**50)


class RewardNormalizer(nn.Module):
    """Divides rewards by the running standard deviation of the discounted return."""

    running_return: Tensor

    def __init__(self, num_envs: int, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.moments = Moments(())
        self.register_buffer("running_return", torch.zeros(num_envs))

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * torch.rsqrt(self.moments.var + 1e-8)).clamp(-CLIP, CLIP)

    @torch.no_grad()
    def update(self, rollout: Rollout) -> None:
        """Take in the next rollout. The running return starts afresh with each episode."""
        decay = self.gamma * (rollout.info["step_count"] > 1)
        reward = rollout.reward.clone()
        reward[0] += decay[0] * self.running_return
        returns = linear_scan(reward.flip(0), decay.flip(0)).flip(0)
        self.running_return.copy_(torch.where(rollout.done[-1], 0, returns[-1]))
        self.moments.update(returns, rollout.valid)
