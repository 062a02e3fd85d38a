"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from surefoot import (
    Act,
    Agent,
    AgentConfig,
    ConfigError,
    Rollout,
    Tree,
    gae,
    setting,
    space_nbytes,
    tree,
)
from surefoot.nn import (
    Actor,
    Adam,
    Encoder,
    Invariant,
    Policy,
    Recurrence,
    Recurrent,
    RecurrentPolicy,
    RewardNormalizer,
    Soap,
    Symmetry,
    init_orthogonal,
    mean_over_ranks,
    mlp,
)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(AgentConfig):
    """PPO's settings. An iteration collects `n_steps * num_envs` steps and learns from them."""

    n_steps: int = setting(128, "Steps that each slot takes in an iteration.", above=0)
    batch_size: int = setting(256, "Steps in a minibatch, or all if there are fewer.", at_least=2)
    n_epochs: int = setting(10, "Passes over an iteration's steps.", above=0)
    optimizer: Literal["adam", "soap"] = setting(
        "adam", "'soap' takes longer over each update, and often needs far fewer steps."
    )
    gae_lambda: float = setting(0.95, "GAE's trace decay.", at_least=0, at_most=1)
    recompute_advantages: bool = setting(False, "Give each epoch the latest critic's advantages.")
    clip_range: float = setting(0.2, "How far the probability ratio may move from 1.", above=0)
    clip_schedule: Literal["constant", "linear"] = setting(
        "constant", "'linear' lowers clip_range to 0 at schedule_steps."
    )
    clip_range_vf: float | None = setting(None, "How far a value may move, if set.", above=0)
    ent_coef: float = setting(0.0, "The weight of the entropy bonus.", at_least=0)
    vf_coef: float = setting(0.5, "The weight of the value loss.", at_least=0)
    bound_coef: float = setting(0.0, "The weight of a loss on means out of bounds.", at_least=0)
    max_grad_norm: float | None = setting(0.5, "Gradients are scaled down to this norm.", above=0)
    target_kl: float | None = setting(None, "End an iteration at 1.5 times this KL.", above=0)
    lr_schedule: Literal["constant", "linear", "adaptive"] = setting(  # type: ignore[assignment]
        "constant", "'linear' falls to 0 at schedule_steps; 'adaptive' follows desired_kl."
    )
    desired_kl: float = setting(0.02, "The KL an iteration that 'adaptive' aims for.", above=0)
    normalize_advantage: bool = setting(True, "Standardise advantages in each minibatch.")
    normalize_rewards: bool = setting(True, "Divide rewards by the return's running spread.")
    normalizer_steps: int = setting(0, "First env steps that only fill normalisers.", at_least=0)
    freeze_normalizer_after: int | None = setting(
        None, "Env steps after which the observation normaliser stays as it is.", above=0
    )
    log_std_init: float = setting(0.0, "The starting log std, where ±1 spans the action bounds.")
    ortho_init: bool = setting(True, "Start from orthogonal weights and a near-zero output.")
    use_sde: bool = setting(False, "Explore with state-dependent noise (gSDE).")
    sde_sample_freq: int = setting(-1, "Steps between noise draws; -1 is n_steps.", at_least=-1)
    use_expln: bool = setting(False, "Let gSDE's spread grow only logarithmically above 1.")
    recurrent: Literal["gru", "lstm"] | None = setting(None, "Give actor and critic a memory.")
    recurrent_size: int = setting(64, "The units of each memory.", above=0)
    sequence_length: int | None = setting(
        None, "Steps that a gradient goes back. By default up to 32, dividing n_steps.", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip_schedule == "linear" and self.schedule_steps is None:
            raise ConfigError(
                "clip_schedule='linear' needs schedule_steps, the step at which it reaches 0."
            )


class Batch(NamedTuple):
    """Steps to learn from, each entry `[B, ...]`, as the policy saw and valued them."""

    obs: Tree
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor
    valid: Tensor


class Past(NamedTuple):
    """What a memory needs in order to go through those steps again, each entry `[B, ...]`."""

    states: Tree
    """As they were before each step."""
    done: Tensor


def ppo_loss(
    log_prob: Tensor,
    entropy: Tensor,
    value: Tensor,
    batch: Batch,
    config: PPOConfig,
    clip_range: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The clipped objective and its diagnostics, averaged over the valid steps. All are `[B]`.

    loss = -min(r A, clip(r, 1 - e, 1 + e) A) + vf_coef (V - target)² - ent_coef H,
    where r = exp(log_prob - the old log_prob), and e is `clip_range`, or else the config's.
    """
    weight = batch.valid / batch.valid.sum().clamp(min=1)

    def mean(x: Tensor) -> Tensor:
        return (x * weight).sum()

    advantage = batch.advantage
    if config.normalize_advantage:
        advantage = advantage - mean(advantage)
        advantage = advantage / (mean(advantage.square()).sqrt() + 1e-8)
    log_ratio = (log_prob - batch.log_prob).clamp(max=20)
    ratio, clip = log_ratio.exp(), config.clip_range if clip_range is None else clip_range
    clipped = ratio.clamp(1 - clip, 1 + clip)  # type: ignore[arg-type]
    if config.clip_range_vf is not None:
        value = value.clamp(batch.value - config.clip_range_vf, batch.value + config.clip_range_vf)
    terms = {
        "policy_loss": -mean(torch.min(ratio * advantage, clipped * advantage)),
        "value_loss": mean((value - batch.target).square()),
        "entropy": mean(entropy),
        "approx_kl": mean(ratio - 1 - log_ratio),
        "clip_fraction": mean((ratio - 1).abs() > clip),
    }
    loss = terms["policy_loss"] + config.vf_coef * terms["value_loss"]
    return (loss - config.ent_coef * terms["entropy"] if config.ent_coef else loss), terms


def _bound_loss(means: Tensor, valid: Tensor) -> Tensor:
    """How far the means lie beyond ±1, squared. Out there, all noise is clipped to one action, so
    the policy's own gradient cannot bring them back."""
    excess = (means.abs() - 1).clamp(min=0).square().sum(-1)
    return (excess * valid).sum() / valid.sum().clamp(min=1)


class PPO(Agent[PPOConfig, Policy[Actor]]):
    """On-policy learning for actions of any space: continuous, discrete, or both."""

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config, space = self.config, self.observation_space
        rows = config.n_steps * self.num_envs
        if rows < 2:
            raise ConfigError("PPO needs at least 2 steps an iteration. Raise n_steps or num_envs.")
        remembered = config.recurrent_size if config.recurrent else 0
        self.require_memory(
            rows * (6 * space_nbytes(space) + 256 + 64 * remembered) + config.n_steps * 8192,
            f"An iteration of {config.n_steps:,} steps of {self.num_envs:,} envs",
            "Lower n_steps or num_envs.",
        )
        symmetry = Symmetry(space, self.action_space) if config.symmetry else None
        built_in = nn.ModuleList()

        def encoder(name: str, keys: Sequence[str] | None) -> Encoder | Recurrent:
            plain = Encoder(space, keys, networks.get(name), image_channels=config.image_channels)
            built_in.extend([plain] if plain.module is None else [])
            if config.recurrent is None:
                return plain
            return Recurrent(plain, config.recurrent, config.recurrent_size, symmetry=symmetry)

        actor = Actor(
            encoder("actor", config.actor_keys),
            self.action_space,
            config.net_arch,
            activation=config.activation,
            log_std_init=config.log_std_init,
            sde_slots=self.num_envs if config.use_sde else None,
            sde_expln=config.use_expln,
            symmetry=symmetry,
        )
        self.policy = (RecurrentPolicy if config.recurrent else Policy)(
            space,
            self.action_space,
            actor,
            normalize_observations=config.normalize_observations,
            symmetry=symmetry,
        )
        if config.bound_coef and not (self.policy.to_env.reals and self.policy.to_env.bounded):
            raise ConfigError(
                f"bound_coef needs Box actions with bounds, not {self.action_space}. Leave it out."
            )
        encoders = {"actor": actor.encoder, "critic": encoder("critic", config.critic_keys)}
        hidden = config.net_arch if config.critic_net_arch is None else config.critic_net_arch
        body = mlp(encoders["critic"].features, hidden, 1, activation=config.activation)
        critic = nn.Sequential(encoders["critic"], body, nn.Flatten(0))
        self.critic = Invariant(critic, symmetry, config.critic_keys) if symmetry else critic
        if config.ortho_init:
            init_orthogonal(nn.ModuleList([*built_in, actor.body, body]), math.sqrt(2))
            init_orthogonal(actor.head, 0.01)
            init_orthogonal(body[-1], 1.0)
        length = config.sequence_length if config.recurrent else None
        self._recurrence = Recurrence(encoders, self.num_envs, config.n_steps, length)
        self.reward_normalizer = RewardNormalizer(self.num_envs, config.gamma)
        self.optimizer = (Soap if config.optimizer == "soap" else Adam)(
            [*actor.parameters(), *self.critic.parameters()],
            config.learning_rate,
            eps=1e-5,
            max_grad_norm=config.max_grad_norm,
        )
        self._within_kl, self._noise_clock = torch.ones((), dtype=torch.bool), 0
        self._act, self._update = self.compiled(self._explore), self.compiled(self._minimize)
        self._estimate = self.compiled(self._log_prob_and_values)

    def iterate(self) -> dict[str, Tensor]:
        config = self.config
        if config.lr_schedule != "adaptive":
            self.optimizer.lr.fill_(self.scheduled_rate())
        clip_range, frozen = self._falling_clip_range(), self._is_normalizer_frozen()
        filling, rollout = self.steps < config.normalizer_steps, self._collect()
        if filling:  # else the first update would learn from observations of another scale
            self.policy.normalizer.update(rollout.obs, ~rollout.info["diverged"])
            self.reward_normalizer.update(rollout)
            return {}
        if config.normalize_rewards:
            self.reward_normalizer.update(rollout)
        with self.inference():
            data, past = self._training_batch(rollout)
        explained_variance = 1 - data.advantage.var() / data.target.var().clamp(min=1e-8)

        self._within_kl.fill_(True)
        results = []
        for epoch in range(config.n_epochs):
            if epoch and config.recompute_advantages:
                with self.inference():
                    latest, _ = self._training_batch(rollout)
                data = data._replace(advantage=latest.advantage, target=latest.target)
            parts = self._recurrence.minibatches(rollout.done, config.batch_size)
            # A last minibatch of one step has no spread of advantages, so it is left out.
            parts = [rows for rows in parts if rows.numel() > 1]
            results += [self._update(data, past, rows, clip_range) for rows in parts]
        if isinstance(self.optimizer, Soap):
            self.optimizer.realign()
        metrics = {name: torch.stack([result[name] for result in results]) for name in results[0]}
        metrics["learning_rate"] = self.optimizer.lr.clone()
        if clip_range is not None:
            metrics["clip_range"] = clip_range
        if config.lr_schedule == "adaptive":
            self._adapt_rate(mean_over_ranks(metrics["approx_kl"][-len(parts) :].mean()))

        # Only now, so that the update saw observations exactly as the acting policy did.
        if not frozen:
            self.policy.normalizer.update(rollout.obs, ~rollout.info["diverged"])
        return metrics | {"explained_variance": explained_variance}

    def _is_normalizer_frozen(self) -> bool:
        after = self.config.freeze_normalizer_after if self.config.normalize_observations else None
        return after is not None and self.steps >= after

    def _falling_clip_range(self) -> Tensor | None:
        """A tensor, so that one compiled update serves for all its values."""
        config = self.config
        if config.clip_schedule != "linear" or config.schedule_steps is None:
            return None
        left = max(0.0, 1 - self.steps / config.schedule_steps)
        return torch.full((), config.clip_range * left, device=self.device)

    def _collect(self) -> Rollout:
        period = self.config.sde_sample_freq if self.config.use_sde else -1
        if period <= self.config.n_steps:  # a longer one runs on across iterations
            self._noise_clock = 0

        def policy(obs: Tree) -> Act:
            self.policy.actor.resample_noise_at(self._noise_clock, period)
            self._noise_clock += 1
            return self._act(obs)

        return self.collect(self.config.n_steps, self._recurrence.forgetting(policy))

    def _explore(self, obs: Tree) -> Act:
        seen, states = self._recurrence.advance(self.policy.normalizer(obs))
        action = self.policy.actor.explore(seen["actor"])
        return Act(self.policy.to_env(action), {"action": action, "states": states})

    def _training_batch(self, rollout: Rollout) -> tuple[Batch, Past]:
        """Add log-probabilities, values and advantages, in large batches and not step by step."""
        config, shape = self.config, rollout.reward.shape
        valid, reward = ~rollout.info["diverged"], rollout.reward
        if config.normalize_rewards:
            reward = self.reward_normalizer(reward)

        def rows(obs: Tree) -> Tree:
            """Normalised and flat. What a diverged slot saw may be huge, so it is blanked."""
            flat = tree.map(lambda x: x.flatten(0, 1), self.policy.normalizer(obs))
            return tree.map(lambda x: x * valid.reshape(-1, *[1] * (x.ndim - 1)), flat)

        obs, final_obs = rows(rollout.obs), rows(rollout.final_obs)
        action = rollout.extras["action"].flatten(0, 1)
        past = tree.map(lambda x: x.flatten(0, 1), Past(rollout.extras["states"], rollout.done))
        size = max(config.batch_size, 2**22 // space_nbytes(self.observation_space))
        parts = []
        for start in range(0, len(action), size):
            whole = (obs, final_obs, action, past.states)
            parts.append(self._estimate(*tree.map(lambda x, i=start: x[i : i + size], whole)))
        log_prob, value, final_value = (torch.cat(column) for column in zip(*parts, strict=True))
        advantage, target = gae(
            reward * config.reward_scale,
            value.view(shape),
            final_value.view(shape),
            rollout.terminated,
            rollout.done,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
            valid=valid,
        )
        advantage, target, valid = advantage.ravel(), target.ravel(), valid.ravel()
        return Batch(obs, action, log_prob, value, advantage, target, valid), past

    def _log_prob_and_values(
        self, obs: Tree, final_obs: Tree, action: Tensor, states: Tree
    ) -> tuple[Tensor, ...]:
        """A final observation is valued with the memory of its own episode, before any reset."""
        now, states = self._recurrence.recall(obs, states)
        then, _ = self._recurrence.recall(final_obs, states)
        log_prob = self.policy.actor(now["actor"]).log_prob(action)
        return log_prob, self.critic(now["critic"]), self.critic(then["critic"])

    def _minimize(
        self, data: Batch, past: Past, rows: Tensor, clip_range: Tensor | None
    ) -> dict[str, Tensor]:
        """`rows` is `[length, B]`, with a sequence in each column. With no memory, length is 1."""
        batch = tree.map(lambda x: x[rows.ravel()], data)
        states = tree.map(lambda x: x[rows[0]], past.states)
        seen, _ = self._recurrence.recall(batch.obs, states, past.done[rows])
        choice = self.policy.actor(seen["actor"])
        loss, terms = ppo_loss(
            choice.log_prob(batch.action),
            choice.entropy(),
            self.critic(seen["critic"]),
            batch,
            self.config,
            clip_range,
        )
        if self.config.bound_coef:
            means = choice.mode()[:, : self.policy.to_env.reals]
            terms["bound_loss"] = _bound_loss(means, batch.valid)
            loss = loss + self.config.bound_coef * terms["bound_loss"]
        terms = tree.map(torch.detach, terms)
        if self.config.target_kl is not None:
            self._within_kl &= mean_over_ranks(terms["approx_kl"]) <= 1.5 * self.config.target_kl
        return terms | {"grad_norm": self.optimizer.minimize(loss, when=self._within_kl)}

    def _adapt_rate(self, kl: Tensor) -> None:
        """Keep the KL that an iteration ends at within half and 1.5 times `desired_kl`."""
        rate, desired = self.optimizer.lr, self.config.desired_kl
        factor = torch.where(kl > 1.5 * desired, 1 / 1.5, torch.where(kl < 0.5 * desired, 1.2, 1.0))
        rate.copy_((rate * factor).clamp(1e-6, max(1e-2, self.config.learning_rate)))
