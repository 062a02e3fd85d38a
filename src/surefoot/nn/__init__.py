"""The parts that agents are built from: networks, distributions, normalisers and optimisers."""

from surefoot.nn.across_ranks import mean_over_ranks, sum_over_ranks
from surefoot.nn.actions import ActionMap
from surefoot.nn.actor_critic import Actor, Critics, Policy, RecurrentPolicy
from surefoot.nn.builders import (
    encoder_for,
    init_actor_critic,
    policy_for,
    q_critics_for,
    value_critic_for,
)
from surefoot.nn.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Gaussian,
    SquashedGaussian,
)
from surefoot.nn.encoder import Encoder
from surefoot.nn.layers import Activation, EnsembleLinear, init_orthogonal, mlp, soft_update
from surefoot.nn.masks import has_mask, legal_actions
from surefoot.nn.normalizer import Normalizer, RewardNormalizer
from surefoot.nn.optimizer import Adam, Soap, optimizer_for
from surefoot.nn.recurrent import Recurrence, Recurrent
from surefoot.nn.returns import linear_scan
from surefoot.nn.symmetry import Invariant, Symmetry

__all__ = [
    "ActionMap",
    "Activation",
    "Actor",
    "Adam",
    "Bernoulli",
    "Categorical",
    "Critics",
    "Distribution",
    "Encoder",
    "EnsembleLinear",
    "Gaussian",
    "Invariant",
    "Normalizer",
    "Policy",
    "Recurrence",
    "Recurrent",
    "RecurrentPolicy",
    "RewardNormalizer",
    "Soap",
    "SquashedGaussian",
    "Symmetry",
    "encoder_for",
    "has_mask",
    "init_actor_critic",
    "init_orthogonal",
    "legal_actions",
    "linear_scan",
    "mean_over_ranks",
    "mlp",
    "optimizer_for",
    "policy_for",
    "q_critics_for",
    "soft_update",
    "sum_over_ranks",
    "value_critic_for",
]
