"""Soft actor-critic (Haarnoja et al., arXiv 1812.05905).

Tensors carry a leading axis of M members, each with its own actor, critics and temperature. SAC
has one member, and SUNRISE several.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from gymnasium import Space
from torch import Tensor, nn

import surefoot as sf
from surefoot import Tree, setting


@dataclass(frozen=True, kw_only=True)
class SACConfig(sf.OffPolicyConfig):
    """SAC's settings. An iteration is `train_freq` steps of each slot, then `gradient_steps`."""

    net_arch: tuple[int, ...] = setting((256, 256), "Hidden layer sizes of each network.", above=0)
    activation: sf.nn.Activation = setting("relu", "The hidden layers' activation.")
    learning_starts: int = setting(100, "Env steps of random actions before updates.", at_least=0)
    target_update_interval: int = setting(1, "Updates between the targets' moves.", above=0)
    train_freq_unit: Literal["step", "episode"] = setting(
        "step", "With 'episode', train_freq counts the episodes that a slot ends, on average."
    )
    ent_coef: float | Literal["auto"] = setting("auto", "The temperature, or learn it.", at_least=0)
    ent_coef_init: float = setting(1.0, "Where a learnt temperature starts.", above=0)
    target_entropy: float | Literal["auto"] = setting("auto", "'auto' is minus the action's size.")
    n_critics: int = setting(2, "Critics, of which targets take the lowest.", above=0)
    n_target_critics: int | None = setting(
        None, "Take the lowest of this many, drawn at random, and act on the mean (REDQ).", above=0
    )
    layer_norm: bool = setting(False, "Put LayerNorm in the critics.")
    policy_delay: int = setting(1, "Critic updates for each of the actor's.", above=0)
    max_grad_norm: float | None = setting(None, "Gradients are scaled down to this norm.", above=0)
    normalize_rewards: bool = setting(False, "Divide rewards by the return's running spread.")
    use_sde: bool = setting(False, "Explore with state-dependent noise (gSDE).")
    sde_sample_freq: int = setting(-1, "Steps between noise draws; -1 is train_freq.", at_least=-1)
    log_std_init: float = setting(-3.0, "The starting log std of gSDE's noise.")
    use_expln: bool = setting(False, "Let gSDE's spread grow only logarithmically above 1.")
    use_sde_at_warmup: bool = setting(False, "Explore with gSDE before learning_starts too.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.n_target_critics or 0) > self.n_critics:
            raise sf.ConfigError(
                f"n_target_critics cannot exceed n_critics, which is {self.n_critics}."
            )
        if self.use_sde_at_warmup and not self.use_sde:
            raise sf.ConfigError("use_sde_at_warmup needs use_sde. Set that too, or leave it out.")

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.use_sde:
            unused |= dict.fromkeys(("sde_sample_freq", "log_std_init"), "without use_sde")
        if self.ent_coef != "auto":
            unused |= dict.fromkeys(("ent_coef_init", "target_entropy"), "with a fixed ent_coef")
        return unused


def soft_target(
    batch: sf.Transitions, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor
) -> Tensor:
    """y = r + discount * (min over critics of Q' - alpha log pi(a')), as `[M, B]`.

    `next_q` is `[M, critics, B]`, `next_log_prob` is `[M, B]` and `alpha` is `[M, 1]`.
    """
    return batch.reward + batch.discount * (next_q.amin(1) - alpha * next_log_prob)


def critic_loss(q: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Half the weighted squared error, summed over critics. `q` is `[M, critics, B]`."""
    return 0.5 * (weight * (q - target[:, None]).square().sum(1)).sum()


def actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor, weight: Tensor) -> Tensor:
    """alpha log pi(a) - Q(s, a), weighted. All are `[M, B]`."""
    return (weight * (alpha * log_prob - q)).sum()


def temperature_loss(
    log_alpha: Tensor, log_prob: Tensor, target_entropy: float, weight: Tensor
) -> Tensor:
    """Raises alpha while the entropy is below its target, and lowers it while above."""
    return -(weight * log_alpha * (log_prob.detach() + target_entropy)).sum()


class SAC(sf.OffPolicyAgent[SACConfig, sf.nn.Policy[sf.nn.Actor]]):
    """Off-policy learning for bounded Box actions, or dicts and tuples of them."""

    dropout_in_policy = True

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config, space, members = self.config, self.observation_space, self.ensemble_size()
        actions = sf.nn.ActionMap(self.action_space)
        if not (actions.continuous and actions.bounded):
            raise sf.ConfigError(
                f"{type(self).__name__} needs actions that are numbers with finite bounds, not "
                f"{self.action_space}. Use PPO, or convert them with transforms.MapAction."
            )
        hidden = config.net_arch if config.critic_net_arch is None else config.critic_net_arch
        widths = members * (config.n_critics * sum(hidden) + sum(config.net_arch))
        self.require_memory(
            config.batch_size * (16 * widths + 4 * sf.space_nbytes(space)),
            f"An update on {config.batch_size:,} transitions",
            "Lower batch_size.",
        )
        if networks.get("actor") is networks.get("critic", object()):
            raise sf.ConfigError(
                "The actor and the critic learn apart, so give each its own network."
            )
        self.policy = sf.nn.policy_for(
            config,
            space,
            self.action_space,
            networks,
            squash=True,
            log_std_init=config.log_std_init if config.use_sde else 0.0,
            sde_slots=self.num_envs if config.use_sde else None,
            sde_expln=config.use_expln,
            members=members,
        )
        self.critics = sf.nn.q_critics_for(
            config,
            self.policy,
            networks,
            members=members * config.n_critics,
            layer_norm=config.layer_norm,
        )
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        alpha = config.ent_coef_init if config.ent_coef == "auto" else max(config.ent_coef, 1e-30)
        self.log_alpha = nn.Parameter(
            torch.full((members, 1), math.log(alpha)), config.ent_coef == "auto"
        )
        rate, clip = config.learning_rate, config.max_grad_norm
        parameters = [*self.policy.parameters(), self.log_alpha]
        self.actor_optimizer = sf.nn.Adam(parameters, rate, max_grad_norm=clip)
        self.critic_optimizer = sf.nn.Adam(self.critics.parameters(), rate, max_grad_norm=clip)
        extras = self.replay_extras()
        self.replay = sf.replay_for(config, self.policy, self.num_envs, self.device, extras=extras)
        if config.normalize_rewards:
            self._reward_normalizer = sf.nn.RewardNormalizer(self.num_envs, config.gamma)
        self.updates = 0
        self._act, self._update = self.compiled(self._explore), self.compiled(self._minimize)

    def iterate(self) -> dict[str, Tensor]:
        config = self.config
        collected = self._collect()
        if self.steps <= config.learning_starts:
            return {}
        for optimizer in (self.actor_optimizer, self.critic_optimizer):
            optimizer.lr.fill_(self.scheduled_rate())
        metrics: dict[str, Tensor] = {}
        for _ in range(config.updates_after(collected)):
            metrics |= self._update(
                self.updates % config.policy_delay == 0,
                self.updates % config.target_update_interval == 0,
                self.replay.relabelled(self.env, config.batch_size),
            )
            self.updates += 1
        return metrics

    def _collect(self) -> int:
        """Take and store an iteration's steps, and return how many they were."""
        config, actor = self.config, self.policy.actor
        episodic = config.train_freq_unit == "episode"
        period = config.sde_sample_freq if actor.sde else -1
        start = 0 if episodic else self.steps
        act = actor.resampling(self._act_or_warm_up, period, config.train_freq, start)
        if not episodic:
            return self._play(config.train_freq, act).reward.numel()
        steps, ended = 0, 0.0  # if no episode ends, a whole buffer of steps is enough
        while ended < config.train_freq * self.num_envs and steps < config.buffer_size:
            ended += float(sf.nn.mean_over_ranks(self._play(1, act).done.sum().float()))
            steps += self.num_envs
        return steps

    def _play(self, steps: int, act: Callable[[Tree], sf.Act]) -> sf.Rollout:
        """Take so many steps in each slot, and store them."""
        rollout = self.collect(steps, act)
        self.replay.add(rollout, rollout.extras["action"])
        for obs in self.replay.to_normalize(rollout):
            self.policy.normalizer.update(obs, rollout.valid)
        if self.config.normalize_rewards:
            self._reward_normalizer.update(rollout)
        return rollout

    def _act_or_warm_up(self, obs: Tree) -> sf.Act:
        if self.steps >= self.config.learning_starts or self.config.use_sde_at_warmup:
            return self._act(obs)
        size = self.policy.to_env.size
        return self._as_act(2 * torch.rand(self.num_envs, size, device=self.device) - 1)

    def _explore(self, obs: Tree) -> sf.Act:
        return self._as_act(self.exploratory_action(self.policy.normalizer(obs)))

    def _as_act(self, action: Tensor) -> sf.Act:
        return sf.Act(self.policy.to_env(action), {"action": action, **self.draw_extras()})

    def _minimize(
        self, with_actor: bool, with_targets: bool, batch: sf.Transitions | None = None
    ) -> dict[str, Tensor]:
        """One update. It draws its own batch, unless it is given one with hindsight goals."""
        config, actor, members = self.config, self.policy.actor, len(self.log_alpha)
        batch = self.replay.sample(config.batch_size) if batch is None else batch
        reward = self._reward_normalizer(batch.reward) if config.normalize_rewards else batch.reward
        batch = replace(batch, reward=reward * config.reward_scale)
        obs, next_obs = self.policy.normalizer(batch.obs), self.policy.normalizer(batch.next_obs)
        alpha = self.log_alpha.detach().exp()

        def by_member(q: Tensor) -> Tensor:
            return q.view(members, config.n_critics, -1)

        with torch.no_grad():
            next_action, next_log_prob = actor(next_obs).sample_with_log_prob()
            next_q = by_member(self.target_critics(next_obs, next_action))
            weight, confidence = self.loss_weights(batch, next_q)
            if config.n_target_critics is not None:
                chosen = torch.rand(config.n_critics, device=self.device).argsort()
                next_q = next_q[:, chosen[: config.n_target_critics]]
            target = soft_target(batch, next_q, next_log_prob, alpha)
        q = by_member(self.critics(obs, batch.action))
        loss = critic_loss(q, target, weight * confidence)
        self.critic_optimizer.minimize(loss)
        metrics = {"critic_loss": loss / members, "q": q.mean(), "ent_coef": alpha.mean()}

        if with_actor:
            action, log_prob = actor(obs).sample_with_log_prob()
            q = by_member(self.critics(obs, action))
            q = q.mean(1) if config.n_target_critics else q.amin(1)
            loss = actor_loss(q, log_prob, alpha, weight)
            wanted = -action.shape[-1] if config.target_entropy == "auto" else config.target_entropy
            alpha_loss = temperature_loss(self.log_alpha, log_prob, wanted, weight)
            self.actor_optimizer.minimize(loss + alpha_loss)
            metrics |= {"actor_loss": loss / members, "entropy": -log_prob.mean()}
        if with_targets:
            sf.nn.soft_update(self.target_critics, self.critics, config.tau)
        return {name: value.detach() for name, value in metrics.items()}

    # What a subclass overrides to make an ensemble, as `Sunrise` does.

    def ensemble_size(self) -> int:
        """How many members there are, each with its own actor, critics and temperature."""
        return 1

    def exploratory_action(self, obs: Tree) -> Tensor:
        """Each slot's action in ±1, for observations that have been normalised."""
        return self.policy.actor.explore(obs)[0]

    def replay_extras(self) -> dict[str, Space]:
        """The spaces of more data to keep with each step. It comes back in `Transitions.extras`."""
        return {}

    def draw_extras(self) -> dict[str, Tensor]:
        """That data for the step that is being taken, each `[num_envs, ...]`."""
        return {}

    def loss_weights(self, batch: sf.Transitions, next_q: Tensor) -> tuple[Tensor, Tensor | float]:
        """Each member's weights on the batch, which sum to 1, and a factor on the critics' loss."""
        return batch.valid[None] / batch.valid.sum().clamp(min=1), 1.0
