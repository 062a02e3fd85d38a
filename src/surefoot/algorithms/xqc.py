"""XQC (Palenicek et al., arXiv 2509.25174): a soft actor-critic whose critics are easy to optimise.

Batch normalisation, weights of unit norm and a distributional loss keep their gradients well
scaled, so it learns from far fewer steps than SAC. Two settings are FlashSAC's (arXiv 2604.04539).
"""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

import surefoot as sf
from surefoot import Tree, setting

_LOG_STD_RANGE = (-10.0, 2.0)


@dataclass(frozen=True, kw_only=True)
class XQCConfig(sf.OffPolicyConfig):
    """XQC's settings, sized for a CPU. An iteration is `train_freq` steps of each slot, then
    `gradient_steps`."""

    learning_rate: float = setting(2e-3, "Adam's step size, at the start of any schedule.", above=0)
    net_arch: tuple[int, ...] = setting((128, 128), "Hidden layer sizes of each network.", above=0)
    normalize_observations: bool = setting(False, "Standardise before the first BatchNorm too.")
    batch_size: int = setting(128, "Transitions in an update.", at_least=2)
    policy_delay: int = setting(3, "Critic updates for each of the actor's.", above=0)
    n_atoms: int = setting(51, "The returns that a critic gives chances for.", at_least=2)
    largest_value: float = setting(5.0, "They lie within ± this, in scaled rewards.", above=0)
    ent_coef_init: float = setting(0.01, "Where the learnt temperature starts.", above=0)
    target_entropy: float | Literal["auto"] = setting("auto", "'auto' is -0.5 for each action.")
    norm_momentum: float = setting(0.01, "How far BatchNorm's averages move.", above=0, at_most=1)
    fit_returns: bool = setting(False, "Scale rewards so that the largest return fits the atoms.")
    noise_repeat: int = setting(
        1, "The most steps for which exploration noise is held.", above=0, at_most=100_000
    )

    def unused(self) -> dict[str, str]:
        return super().unused() | {"activation": "in XQC, whose layers are ReLU"}


def project(chances: Tensor, returns: Tensor, atoms: Tensor) -> Tensor:
    """Share the chance of each of `returns` between its two nearest `atoms`, which are evenly
    spaced. That keeps the mean, unless returns lie beyond the atoms. The first two are `[B, K]`."""
    place = ((returns - atoms[0]) / (atoms[1] - atoms[0])).clamp(0, len(atoms) - 1)
    below = place.nan_to_num().floor().clamp(max=len(atoms) - 2)
    above = chances * (place - below)
    result = torch.zeros_like(chances).scatter_add(1, below.long(), chances - above)
    return result.scatter_add(1, below.long() + 1, above)


class BatchNorm(nn.Module):
    """Batch normalisation of `[members, B, features]`, in which rows have weights.

    Given `weight`, which is `[B, 1]` and sums to 1, it uses the batch's statistics, to which a row
    of weight 0 adds nothing. Without it, it uses their running averages.
    """

    mean: Tensor
    var: Tensor

    def __init__(self, members: int, features: int, momentum: float) -> None:
        super().__init__()
        shape, self.momentum = (members, 1, features), momentum
        self.scale, self.shift = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("var", torch.ones(shape))

    def forward(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        mean, var = self.mean, self.var
        if weight is not None:
            mean = (weight * x).sum(1, keepdim=True)
            var = (weight * (x - mean).square()).sum(1, keepdim=True)
            with torch.no_grad():
                for kept, new in ((self.mean, mean), (self.var, var)):
                    moved = sf.nn.mean_over_ranks(kept.lerp(new, self.momentum * weight.sum()))
                    kept.copy_(torch.where(moved.isfinite(), moved, kept))
        return (x - mean) * (self.scale * torch.rsqrt(var + 1e-5)) + self.shift


class Network(nn.Module):
    """`members` networks on one encoder: BatchNorm, then layers of product, BatchNorm and ReLU."""

    def __init__(
        self, encoder: sf.nn.Encoder, more: int, sizes: Sequence[int], members: int, momentum: float
    ) -> None:
        """`more` inputs follow the encoder's features, and the last of `sizes` is the output's."""
        super().__init__()
        widths, self.keys = [encoder.features + more, *sizes], encoder.keys
        self.encoder = nn.Sequential(encoder)  # checkpoints name it "encoder.0"
        self.norms = nn.ModuleList(BatchNorm(members, size, momentum) for size in widths[:-1])
        self.weights = nn.ParameterList(
            torch.randn(members, fan_out, fan_in) for fan_in, fan_out in itertools.pairwise(widths)
        )
        self.bias = nn.Parameter(torch.zeros(members, 1, widths[-1]))
        self.renormalize()

    def forward(self, obs: Tree, *more: Tensor, weight: Tensor | None = None) -> Tensor:
        x = torch.cat([self.encoder(obs), *more], 1)[None]
        for index, (norm, matrix) in enumerate(zip(self.norms, self.weights, strict=True)):
            x = norm(x, weight)
            x = torch.bmm(x.relu() if index else x, matrix.mT)
        return x + self.bias

    @torch.no_grad()
    def renormalize(self) -> None:
        """Give each unit's weights a norm of 1. If they grew, the true step size would fall."""
        for matrix in self.weights:
            matrix.mul_(matrix.square().sum(2, keepdim=True).clamp(min=1e-24).rsqrt())


class SoftActor(nn.Module):
    """Gives a squashed Gaussian. With a `symmetry`, a mirrored observation gets its mirror."""

    def __init__(self, network: Network, symmetry: sf.nn.Symmetry | None) -> None:
        super().__init__()
        self.network, self.symmetry = network, symmetry

    def forward(self, obs: Tree, weight: Tensor | None = None) -> sf.nn.SquashedGaussian:
        if (symmetry := self.symmetry) is None:
            mean, spread = self.network(obs, weight=weight)[0].chunk(2, 1)
        else:
            both = symmetry.doubled(obs, self.network.keys)
            output = self.network(both, weight=None if weight is None else weight.repeat(2, 1) / 2)
            means, spreads = output[0].unflatten(0, (2, -1)).chunk(2, 2)
            mean = (means[0] + symmetry.action(means[1])) / 2
            spread = (spreads[0] + symmetry.spread(spreads[1])) / 2
        low, high = _LOG_STD_RANGE
        return sf.nn.SquashedGaussian(mean, low + (high - low) * (1 + spread.tanh()) / 2)


class XQC(sf.OffPolicyAgent[XQCConfig, sf.nn.Policy[SoftActor]]):
    """Off-policy learning for bounded Box actions, or dicts and tuples of them."""

    dropout_in_policy = True

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config, space = self.config, self.observation_space
        actions = sf.nn.ActionMap(self.action_space)
        if not (actions.continuous and actions.bounded):
            raise sf.ConfigError(
                f"XQC needs actions that are numbers with finite bounds, not {self.action_space}. "
                "Use PPO or DQN, or convert them with transforms.MapAction."
            )
        if networks.get("actor") is networks.get("critic", object()):
            raise sf.ConfigError(
                "The actor and the critic learn apart, so give each its own network."
            )
        hidden = config.net_arch if config.critic_net_arch is None else config.critic_net_arch
        widths = [*config.net_arch, *hidden, config.n_atoms]
        self.require_memory(
            config.batch_size * (128 * sum(widths) + 8 * sf.space_nbytes(space))
            + 96 * sum(x * x for x in widths),
            f"An update on {config.batch_size:,} transitions",
            "Lower batch_size or net_arch.",
        )
        size, momentum, rate = actions.size, config.norm_momentum, config.learning_rate
        symmetry = sf.nn.Symmetry(space, self.action_space) if config.symmetry else None
        encoder = sf.nn.encoder_for(config, space, networks, "actor")
        body = Network(encoder, 0, [*config.net_arch, 2 * size], 1, momentum)
        self.policy = sf.nn.Policy(
            space,
            self.action_space,
            SoftActor(body, symmetry),
            normalize_observations=config.normalize_observations,
            symmetry=symmetry,
        )
        encoder = sf.nn.encoder_for(config, space, networks, "critic")
        self.critics = Network(encoder, size, [*hidden, config.n_atoms], 2, momentum)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.atoms = torch.linspace(-config.largest_value, config.largest_value, config.n_atoms)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.ent_coef_init)))
        self.actor_optimizer = sf.nn.Adam([*body.parameters(), self.log_alpha], rate)
        self.critic_optimizer = sf.nn.Adam(self.critics.parameters(), rate)
        self.replay = sf.replay_for(config, self.policy, self.num_envs, self.device)
        self.returns = sf.nn.RewardNormalizer(self.num_envs, config.gamma)
        self.largest_return = torch.zeros(())
        self.noise = torch.zeros(self.num_envs, size)
        self.noise_left = torch.zeros(self.num_envs, 1)  # the steps for which it is still held
        self.updates = 0
        self._act, self._update = self.compiled(self._explore), self.compiled(self._minimize)

    def iterate(self) -> dict[str, Tensor]:
        config = self.config
        warming_up = self.steps < config.learning_starts
        rollout = self.collect(config.train_freq, self._at_random if warming_up else self._act)
        self._store(rollout)
        if self.steps <= config.learning_starts:
            return {}
        for optimizer in (self.actor_optimizer, self.critic_optimizer):
            optimizer.lr.fill_(self.scheduled_rate())
        metrics: dict[str, Tensor] = {}
        for _ in range(config.updates_after(rollout.reward.numel())):
            batch = self.replay.relabelled(self.env, config.batch_size)
            metrics |= self._update(self.updates % config.policy_delay == 0, batch)
            self.updates += 1
        return metrics

    def _at_random(self, obs: Tree) -> sf.Act:
        action = 2 * torch.rand_like(self.noise) - 1
        return sf.Act(self.policy.to_env(action), {"action": action})

    def _explore(self, obs: Tree) -> sf.Act:
        """Each draw of noise is held for k steps, with a chance that falls as 1 / k²."""
        lengths = torch.arange(1.0, self.config.noise_repeat + 1, device=self.device)
        odds = lengths.pow(-2).cumsum(0)
        length = 1 + (torch.rand_like(self.noise_left) * odds[-1] > odds).sum(1, keepdim=True)
        due = self.noise_left <= 0
        self.noise.copy_(torch.where(due, torch.randn_like(self.noise), self.noise))
        self.noise_left.copy_(torch.where(due, length, self.noise_left) - 1)
        action, _ = self.policy.actor(self.policy.normalizer(obs)).sample_with_log_prob(self.noise)
        return sf.Act(self.policy.to_env(action), {"action": action})

    def _store(self, rollout: sf.Rollout) -> None:
        self.replay.add(rollout, rollout.extras["action"])
        for obs in self.replay.to_normalize(rollout):
            self.policy.normalizer.update(obs, rollout.valid)
        self.returns.update(rollout)
        if self.config.fit_returns:
            largest = torch.cat([self.returns.running_return, rollout.reward.ravel()]).abs().max()
            self.largest_return.copy_(sf.nn.mean_over_ranks(self.largest_return.maximum(largest)))

    def _prepared(self, batch: sf.Transitions) -> sf.Transitions:
        """Divide the rewards by the return's spread, and normalise the observations. With a
        symmetry, mirror half of the batch, which teaches the critics both sides at no cost."""
        config, symmetry = self.config, self.policy.actor.symmetry
        spread = (self.returns.moments.var + 1e-8).sqrt()
        scale = config.reward_scale / spread.maximum(self.largest_return / config.largest_value)
        obs, next_obs = self.policy.normalizer(batch.obs), self.policy.normalizer(batch.next_obs)
        action = batch.action
        if symmetry is not None:
            half, own = len(action) // 2, (obs, next_obs, action)
            image = (*map(symmetry.observation, own[:2]), symmetry.action(action))
            mixed = sf.tree.map(lambda x, y: torch.cat([x[:half], y[half:]]), own, image)
            obs, next_obs, action = mixed
        reward = batch.reward * scale
        return replace(batch, obs=obs, action=action, reward=reward, next_obs=next_obs)

    def _minimize(self, with_actor: bool, batch: sf.Transitions | None = None) -> dict[str, Tensor]:
        """One update. It draws its own batch, unless it is given one with hindsight goals."""
        config, actor, atoms = self.config, self.policy.actor, self.atoms
        batch = self._prepared(self.replay.sample(config.batch_size) if batch is None else batch)
        weight = (batch.valid / batch.valid.sum().clamp(min=1))[:, None]
        alpha, count = self.log_alpha.detach().exp(), len(weight)

        # Both steps of each transition are one batch, so that BatchNorm treats them alike.
        with torch.no_grad():
            next_action, next_log_prob = actor(batch.next_obs).sample_with_log_prob()
            now = (batch.obs, batch.action, weight / 2)
            then = (batch.next_obs, next_action, weight / 2)
            obs, action, halved = sf.tree.map(lambda *both: torch.cat(both), now, then)
            chances = self.target_critics(obs, action, weight=halved)[:, count:].softmax(2)
            values = (chances * atoms).sum(2, keepdim=True)
            lower = torch.where(values[0] <= values[1], chances[0], chances[1])
            soft = atoms - alpha * next_log_prob[:, None]
            target = project(lower, batch.reward[:, None] + batch.discount[:, None] * soft, atoms)
        log_chances = self.critics(obs, action, weight=halved)[:, :count].log_softmax(2)
        loss = -(weight * target * log_chances).sum()
        self.critic_optimizer.minimize(loss)
        self.critics.renormalize()
        metrics = {"critic_loss": loss / 2, "q": (weight * target * atoms).sum(), "ent_coef": alpha}
        metrics["clipped_targets"] = (weight * target[:, :: len(atoms) - 1]).sum()

        if with_actor:
            action, log_prob = actor(batch.obs, weight).sample_with_log_prob()
            q = (self.critics(batch.obs, action).softmax(2) * atoms).sum(2).amin(0)
            entropy = -(weight[:, 0] * log_prob).sum()
            auto = -action.shape[1] / 2
            wanted = auto if config.target_entropy == "auto" else config.target_entropy
            loss = -alpha * entropy - (weight[:, 0] * q).sum()
            self.actor_optimizer.minimize(loss + self.log_alpha.exp() * (entropy.detach() - wanted))
            actor.network.renormalize()
            metrics |= {"actor_loss": loss, "entropy": entropy}
        sf.nn.soft_update(self.target_critics, self.critics, config.tau)
        return {name: value.detach() for name, value in metrics.items()}
