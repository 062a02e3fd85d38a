"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

import surefoot as sf
from surefoot import Tree, setting


@dataclass(frozen=True, kw_only=True)
class PPOConfig(sf.AgentConfig):
    """PPO's settings. An iteration collects `n_steps * num_envs` steps and learns from them."""

    n_steps: int = setting(128, "Steps that each slot takes in an iteration.", above=0)
    batch_size: int = setting(256, "Steps in a minibatch, or all if there are fewer.", at_least=2)
    n_epochs: int = setting(10, "Passes over an iteration's steps.", above=0)
    optimizer: Literal["adam", "soap"] = setting(
        "adam", "'soap' takes longer over each update, and often needs far fewer steps."
    )
    gae_lambda: float = setting(0.95, "GAE's trace decay.", at_least=0, at_most=1)
    recompute_advantages: bool = setting(False, "Give each epoch the latest critic's advantages.")
    center_values: bool = setting(False, "Solve for the critic's bias, which it is slow to learn.")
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

    def unused(self) -> dict[str, str]:
        needs = {
            "desired_kl": ("lr_schedule='adaptive'", self.lr_schedule == "adaptive"),
            "freeze_normalizer_after": ("normalize_observations", self.normalize_observations),
            "sde_sample_freq": ("use_sde", self.use_sde),
            "recurrent_size": ("recurrent", self.recurrent),
            "sequence_length": ("recurrent", self.recurrent),
        }
        return super().unused() | {k: f"without {x}" for k, (x, on) in needs.items() if not on}

    def adjustable(self) -> set[str]:
        return {"batch_size"} if self.recurrent else {"batch_size", "n_steps"}


class Batch(NamedTuple):
    """Steps to learn from, each entry `[B, ...]`, as the policy saw and valued them."""

    obs: Tree
    action: Tensor
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor
    valid: Tensor
    done: Tensor
    states: Tree
    """What each memory held before the step."""


def ppo_loss(
    log_prob: Tensor,
    entropy: Tensor,
    value: Tensor,
    batch: Batch,
    config: PPOConfig,
    clip: Tensor | float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The clipped objective and its diagnostics, averaged over the valid steps. All are `[B]`.

    loss = -min(r A, clip(r, 1 - e, 1 + e) A) + vf_coef (V - target)² - ent_coef H,
    where r = exp(log_prob - the old log_prob), and e is `clip`.
    """
    weight = batch.valid / batch.valid.sum().clamp(min=1)

    def mean(x: Tensor) -> Tensor:
        return (x * weight).sum()

    advantage = batch.advantage
    if config.normalize_advantage:
        advantage = advantage - mean(advantage)
        advantage = advantage / (mean(advantage.square()).sqrt() + 1e-8)
    log_ratio = (log_prob - batch.log_prob).clamp(max=20)
    ratio = log_ratio.exp()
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


def bound_loss(means: Tensor, valid: Tensor) -> Tensor:
    """How far the means lie beyond ±1, squared. Out there, all noise is clipped to one action, so
    the policy's own gradient cannot bring them back."""
    excess = (means.abs() - 1).clamp(min=0).square().sum(-1)
    return (excess * valid).sum() / valid.sum().clamp(min=1)


class PPO(sf.Agent[PPOConfig, sf.nn.Policy[sf.nn.Actor]]):
    """On-policy learning for actions of any space: continuous, discrete, or both."""

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config, space = self.config, self.observation_space
        rows = config.n_steps * self.num_envs
        if rows < 2:
            raise sf.ConfigError(
                "PPO needs at least 2 steps an iteration. Raise n_steps or num_envs."
            )
        memory = (config.recurrent, config.recurrent_size) if config.recurrent else None
        row_bytes = 6 * sf.space_nbytes(space) + 256 + (64 * memory[1] if memory else 0)
        self.require_memory(
            rows * row_bytes + config.n_steps * 8192,
            f"An iteration of {config.n_steps:,} steps of {self.num_envs:,} envs",
            "Lower n_steps or num_envs.",
        )
        self.policy = sf.nn.policy_for(
            config,
            space,
            self.action_space,
            networks,
            memory=memory,
            log_std_init=config.log_std_init,
            sde_slots=self.num_envs if config.use_sde else None,
            sde_expln=config.use_expln,
        )
        if config.bound_coef and not (self.policy.to_env.reals and self.policy.to_env.bounded):
            raise sf.ConfigError(
                f"bound_coef needs Box actions with bounds, not {self.action_space}. Leave it out."
            )
        actor = self.policy.actor
        self.critic = sf.nn.value_critic_for(config, self.policy, networks, memory=memory)
        if config.ortho_init:
            sf.nn.init_actor_critic(actor, self.critic)
        both = {"actor": actor, "critic": self.critic}
        length = config.sequence_length if memory else None
        self._recurrence = sf.nn.Recurrence(both, self.num_envs, config.n_steps, length)
        self.reward_normalizer = sf.nn.RewardNormalizer(self.num_envs, config.gamma)
        weights = [*actor.parameters(), *self.critic.parameters()]
        self.optimizer = sf.nn.optimizer_for(config, weights, eps=1e-5)
        self._within_kl = torch.ones((), dtype=torch.bool)  # false once target_kl is passed
        self.actor_waits_until = 0
        self._act, self._update = self.compiled(self._explore), self.compiled(self._minimize)
        self._estimate = self.compiled(self._log_prob_and_values)

    def warm_start(self, path: str | os.PathLike[str]) -> Self:
        """As `Agent.warm_start`. If the file has no critic, as after cloning, the actor waits for
        a few horizons, since an untaught critic's advice would undo what it knows."""
        *_, weight, _ = self.critic.parameters()
        before, config = weight.detach().clone(), self.config
        super().warm_start(path)
        if weight.equal(before):
            horizon = 1 / max(1 - config.gamma, 2e-3)
            self.actor_waits_until = round(max(4 * horizon, 4 * config.n_steps) * self.num_envs)
        return self

    def iterate(self) -> dict[str, Tensor]:
        config, start = self.config, self.steps
        actor, normalizer = self.policy.actor, self.policy.normalizer
        if config.lr_schedule != "adaptive":
            self.optimizer.lr.fill_(self.scheduled_rate())
        clip = self.scheduled(config.clip_range, config.clip_schedule)
        rollout = self._collect()
        valid = rollout.valid
        if start < config.normalizer_steps:  # these steps only fill the normalisers
            normalizer.update(rollout.obs, valid)
            self.reward_normalizer.update(rollout)
            return {}
        if config.normalize_rewards:
            self.reward_normalizer.update(rollout)
        held = copy.deepcopy(actor.state_dict()) if start < self.actor_waits_until else None
        if config.clip_schedule == "constant":
            metrics = self._learn_from(rollout, clip)
        else:  # as a tensor, so that one compiled update serves for all its values
            falling = torch.full((), clip, device=self.device)
            metrics = self._learn_from(rollout, falling) | {"clip_range": falling}
        if held:
            actor.load_state_dict(held)

        # The normaliser moves last, so that the update saw what the acting policy did.
        freeze = config.freeze_normalizer_after if config.normalize_observations else None
        if freeze is None or start < freeze:
            normalizer.update(rollout.obs, valid)
        return metrics

    def _collect(self) -> sf.Rollout:
        config, actor = self.config, self.policy.actor
        period = config.sde_sample_freq if actor.sde else -1
        act = actor.resampling(self._act, period, config.n_steps, self.steps)
        return self.collect(config.n_steps, self._recurrence.forgetting(act))

    def _explore(self, obs: Tree) -> sf.Act:
        seen, states = self._recurrence.advance(self.policy.normalizer(obs))
        action = self.policy.actor.explore(seen["actor"])
        return sf.Act(self.policy.to_env(action), {"action": action, "states": states})

    def _learn_from(self, rollout: sf.Rollout, clip: Tensor | float) -> dict[str, Tensor]:
        """Make `n_epochs` passes over the rollout, in minibatches."""
        config, data, results = self.config, self._training_batch(rollout), []
        explained_variance = 1 - data.advantage.var() / data.target.var().clamp(min=1e-8)
        if config.center_values:  # the critic's mean error is the mean advantage
            *_, bias = self.critic.parameters()
            shift = sf.nn.mean_over_ranks(data.advantage.mean())
            bias.detach().add_(shift)
            data = data._replace(value=data.value + shift)
        self._within_kl.fill_(True)
        for epoch in range(config.n_epochs):
            if epoch and config.recompute_advantages:
                latest = self._training_batch(rollout)
                data = data._replace(advantage=latest.advantage, target=latest.target)
            parts = self._recurrence.minibatches(rollout.done, config.batch_size)
            # A last minibatch of one step has no spread of advantages, so it is left out.
            parts = [rows for rows in parts if rows.numel() > 1]
            results += [self._update(data, rows, clip) for rows in parts]
        self.optimizer.realign()
        metrics = sf.tree.map(lambda *values: torch.stack(values), *results)
        metrics["learning_rate"] = self.optimizer.lr.clone()
        if config.lr_schedule == "adaptive":
            self._adapt_rate(sf.nn.mean_over_ranks(metrics["approx_kl"][-len(parts) :].mean()))
        return metrics | {"explained_variance": explained_variance}

    def _training_batch(self, rollout: sf.Rollout) -> Batch:
        """Add log-probabilities, values and advantages, in large batches and not step by step."""
        config, reward, valid = self.config, rollout.reward, rollout.valid
        if config.normalize_rewards:
            reward = self.reward_normalizer(reward)
        obs = self.policy.normalizer.as_batch(rollout.obs, valid)
        final_obs = self.policy.normalizer.as_batch(rollout.final_obs, valid)
        extras = sf.tree.map(lambda x: x.flatten(0, 1), rollout.extras)
        action, states = extras["action"], extras["states"]
        whole, parts = (obs, final_obs, action, states), []
        size = max(config.batch_size, 2**22 // sf.space_nbytes(self.observation_space))
        with self.inference():
            for start in range(0, len(action), size):
                part = sf.tree.map(lambda x, i=start: x[i : i + size], whole)
                parts.append(self._estimate(*part))
        log_prob, value, final_value = (torch.cat(column) for column in zip(*parts, strict=True))
        advantage, target = sf.gae(
            reward * config.reward_scale,
            value.view_as(reward),
            final_value.view_as(reward),
            rollout.terminated,
            rollout.done,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
            valid=valid,
        )
        advantage, target, valid, done = map(torch.ravel, (advantage, target, valid, rollout.done))
        return Batch(obs, action, log_prob, value, advantage, target, valid, done, states)

    def _log_prob_and_values(
        self, obs: Tree, final_obs: Tree, action: Tensor, states: Tree
    ) -> tuple[Tensor, ...]:
        """A final observation is valued with the memory of its own episode, before any reset."""
        now, states = self._recurrence.recall(obs, states)
        then, _ = self._recurrence.recall(final_obs, states)
        log_prob = self.policy.actor(now["actor"]).log_prob(action)
        return log_prob, self.critic(now["critic"]), self.critic(then["critic"])

    def _minimize(self, data: Batch, rows: Tensor, clip: Tensor | float) -> dict[str, Tensor]:
        """`rows` is `[length, B]`, with a sequence in each column. With no memory, length is 1."""
        config, rows = self.config, rows.ravel()
        batch = sf.tree.map(lambda x: x.index_select(0, rows), data)
        seen = self._recurrence.recall_minibatch(batch.obs, batch.states, batch.done)
        choice = self.policy.actor(seen["actor"])
        log_prob, entropy = choice.log_prob(batch.action), choice.entropy()
        loss, terms = ppo_loss(log_prob, entropy, self.critic(seen["critic"]), batch, config, clip)
        if config.bound_coef:
            means = choice.mode()[:, : self.policy.to_env.reals]
            terms["bound_loss"] = bound_loss(means, batch.valid)
            loss = loss + config.bound_coef * terms["bound_loss"]
        terms = sf.tree.map(torch.detach, terms)
        if config.target_kl is not None:
            kl = sf.nn.mean_over_ranks(terms["approx_kl"])
            self._within_kl.logical_and_(kl <= 1.5 * config.target_kl)
        return terms | {"grad_norm": self.optimizer.minimize(loss, when=self._within_kl)}

    def _adapt_rate(self, kl: Tensor) -> None:
        """Keep the KL that an iteration ends at within half and 1.5 times `desired_kl`."""
        rate, desired = self.optimizer.lr, self.config.desired_kl
        factor = torch.where(kl > 1.5 * desired, 1 / 1.5, torch.where(kl < 0.5 * desired, 1.2, 1.0))
        rate.copy_((rate * factor).clamp(1e-6, max(1e-2, self.config.learning_rate)))
