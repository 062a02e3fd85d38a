"""The parts that agents are built from: networks, distributions, normalisers and optimisers."""

from surefoot.nn.across_ranks import mean_over_ranks, sum_over_ranks
from surefoot.nn.actions import ActionMap
from surefoot.nn.critic import Critics
from surefoot.nn.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Gaussian,
    SquashedGaussian,
)
from surefoot.nn.encoder import Encoder
from surefoot.nn.layers import Activation, EnsembleLinear, init_orthogonal, mlp, soft_update
from surefoot.nn.normalizer import Normalizer, RewardNormalizer
from surefoot.nn.optimizer import Adam
from surefoot.nn.policy import Actor, Policy, RecurrentPolicy
from surefoot.nn.recurrence import Recurrence
from surefoot.nn.recurrent import Recurrent
from surefoot.nn.scan import linear_scan
from surefoot.nn.soap import Soap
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
    "init_orthogonal",
    "linear_scan",
    "mean_over_ranks",
    "mlp",
    "soft_update",
    "sum_over_ranks",
]
