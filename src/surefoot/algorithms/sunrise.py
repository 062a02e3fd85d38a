"""SUNRISE (Lee et al., arXiv 2007.04938): an ensemble of SAC agents that uses its own doubt."""

from dataclasses import dataclass

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

import surefoot as sf
from surefoot import Tree, setting


@dataclass(frozen=True, kw_only=True)
class SunriseConfig(sf.SACConfig):
    """SUNRISE's settings. Each member has an actor, `n_critics` critics and a temperature."""

    n_members: int = setting(5, "The size of the ensemble.", at_least=2)
    n_candidates: int = setting(
        1, "The actions that each actor proposes at a step.", above=0, at_most=1000
    )
    ucb_lambda: float = setting(
        1.0, "The weight of the critics' spread in that choice.", at_least=0
    )
    weight_temperature: float = setting(
        20.0, "How sharply doubt lowers a target's weight.", at_least=0
    )
    mask_probability: float = setting(
        0.5, "The chance that a member learns from a step.", above=0, at_most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_sde and self.n_candidates > 1:
            raise sf.ConfigError(
                "With gSDE each actor has one action to propose. Set n_candidates=1."
            )


def confidence(next_q: Tensor, temperature: float) -> Tensor:
    """sigmoid(-T std) + 0.5, from 1 where the critics `[..., B]` agree to 0.5 where they do not."""
    return torch.sigmoid(-temperature * next_q.flatten(0, -2).std(0)) + 0.5


def most_promising(candidates: Tensor, q: Tensor, ucb_lambda: float) -> Tensor:
    """For each slot, the one of `[K, N, A]` candidates with the highest mean + lambda std of `q`,
    which is `[critics, K, N]`."""
    best = (q.mean(0) + ucb_lambda * q.std(0)).argmax(0)
    return candidates.gather(0, best[None, :, None].expand_as(candidates[:1]))[0]


def bootstrap_masks(slots: int, members: int, probability: float, device: torch.device) -> Tensor:
    """Bernoulli masks `[slots, members]`. Where none would be set, one member at random is."""
    draws = torch.rand(slots, members, device=device)
    return (draws < probability) | (draws == draws.amin(1, keepdim=True))


class Sunrise(sf.SAC):
    """SAC with weighted Bellman backups, bootstrap masks and upper-confidence-bound exploration.

    The members are one batched computation. `predict` averages their actions.
    """

    Config = SunriseConfig
    config: SunriseConfig

    def ensemble_size(self) -> int:
        return self.config.n_members

    def exploratory_action(self, obs: Tree) -> Tensor:
        config = self.config
        candidates = torch.cat([self.policy.actor.explore(obs) for _ in range(config.n_candidates)])
        repeated = sf.tree.map(lambda x: x.expand(len(candidates), *x.shape).flatten(0, 1), obs)
        q = self.critics(repeated, candidates.flatten(0, 1)).unflatten(1, candidates.shape[:2])
        return most_promising(candidates, q, config.ucb_lambda)

    def replay_extras(self) -> dict[str, Space]:
        return {"mask": Box(0, 1, (self.config.n_members,), bool)}

    def draw_extras(self) -> dict[str, Tensor]:
        """Each step's mask is drawn once, here, and stored with it."""
        members, probability = self.config.n_members, self.config.mask_probability
        return {"mask": bootstrap_masks(self.num_envs, members, probability, self.device)}

    def loss_weights(self, batch: sf.Transitions, next_q: Tensor) -> tuple[Tensor, Tensor]:
        mask = batch.extras["mask"].T & batch.valid
        weight = mask / mask.sum(1, keepdim=True).clamp(min=1)
        return weight, confidence(next_q, self.config.weight_temperature)
