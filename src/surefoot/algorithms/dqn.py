"""Deep Q-learning (Mnih et al., 2015), with double targets (arXiv 1509.06461), a duelling head
(arXiv 1511.06581) and n-step returns."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import surefoot as sf
from surefoot import Tree, setting


@dataclass(frozen=True, kw_only=True)
class DQNConfig(sf.OffPolicyConfig):
    """DQN's settings. An iteration is `train_freq` steps of each slot, then `gradient_steps`."""

    activation: sf.nn.Activation = setting("relu", "The hidden layers' activation.")
    buffer_size: int = setting(100_000, "The transitions that the replay buffer keeps.", above=0)
    batch_size: int = setting(64, "Transitions in an update.", above=0)
    optimizer: Literal["adam", "soap"] = setting("adam", "SOAP learns more from each update.")
    train_freq: int = setting(4, "Steps that each slot takes in an iteration.", above=0)
    target_update_interval: int = setting(1000, "Env steps between the target's moves.", above=0)
    tau: float = setting(1.0, "How far the target moves then.", above=0, at_most=1)
    double: bool = setting(True, "Value the online network's best action, not the target's.")
    dueling: bool = setting(True, "Learn a state's value and its actions' advantages apart.")
    exploration_steps: int = setting(10_000, "Env steps over which epsilon falls.", above=0)
    exploration_initial_eps: float = setting(1.0, "Where it starts.", at_least=0, at_most=1)
    exploration_final_eps: float = setting(0.05, "Where it ends.", at_least=0, at_most=1)
    noise_repeat: int = setting(
        1, "The most steps for which a random action is held.", above=0, at_most=100_000
    )
    max_grad_norm: float | None = setting(10.0, "Gradients are scaled down to this norm.", above=0)
    stacked_frames: bool | Literal["auto"] = setting(
        "auto", "Whether an image's first axis is time, so that its frames are stored once."
    )

    def unused(self) -> dict[str, str]:
        unused = dict.fromkeys(("critic_net_arch", "critic_keys"), "in DQN, which has one network")
        unused["symmetry"] = "in DQN, since discrete actions have no mirror"
        return super().unused() | unused | ({"stacked_frames": "with her"} if self.her else {})


def td_target(batch: sf.Transitions, next_q: Tensor, chooser_q: Tensor) -> Tensor:
    """y = r + discount * Q'(s', argmax Q(s', a)), where Q' is `next_q` and Q is `chooser_q`.

    Both are `[B, actions]`. A separate chooser does not favour the actions that Q' overestimates.
    """
    best = next_q.gather(1, chooser_q.argmax(1, keepdim=True))[:, 0]
    return batch.reward + batch.discount * best


class QNetwork(nn.Module):
    """Each action's value. As a policy's actor it is greedy, but for `epsilon` of its samples."""

    epsilon: Tensor

    def __init__(
        self, encoder: sf.nn.Encoder, actions: int, config: DQNConfig, masked: bool = False
    ) -> None:
        super().__init__()
        self.encoder, self.actions, self.dueling = encoder, actions, config.dueling
        self.masked = masked
        outputs = actions + config.dueling
        self.body = sf.nn.mlp(
            encoder.features, config.net_arch, outputs, activation=config.activation
        )
        self.register_buffer("epsilon", torch.ones(()))

    def values(self, obs: Tree) -> Tensor:
        output = self.body(self.encoder(obs))
        if not self.dueling:
            return output
        advantages, value = output.split(self.actions, 1)
        return value + advantages - advantages.mean(1, keepdim=True)

    def among_legal(self, q: Tensor, obs: Tree) -> Tensor:
        """The values to choose by, in which an illegal action's is minus infinity."""
        return q.where(sf.nn.legal_actions(obs, self.actions), -math.inf) if self.masked else q

    def forward(self, obs: Tree) -> sf.nn.Categorical:
        q = self.among_legal(self.values(obs), obs)
        legal = q != -math.inf
        greedy = q.argmax(1, keepdim=True) == torch.arange(self.actions, device=q.device)
        epsilon = self.epsilon.clamp(1e-30, 0.9999)  # so that the mode is always the greedy action
        chances = epsilon / legal.sum(1, keepdim=True) + (1 - epsilon) * greedy
        return sf.nn.Categorical(chances.log(), [self.actions], legal)


class DQN(sf.OffPolicyAgent[DQNConfig, sf.nn.Policy[QNetwork]]):
    """Off-policy learning for one discrete choice. Its one network is named `"actor"`."""

    network_names = ("actor",)
    dropout_in_policy = True

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config, space = self.config, self.observation_space
        actions = sf.nn.ActionMap(self.action_space)
        if actions.size != 1 or not actions.choices:
            raise sf.ConfigError(
                f"DQN needs one discrete choice, not {self.action_space}. Use PPO or SAC, or "
                "convert the actions with transforms.MapAction."
            )
        self.require_memory(
            config.batch_size * (32 * sum(config.net_arch) + 32 * sf.space_nbytes(space)),
            f"An update on {config.batch_size:,} transitions",
            "Lower batch_size.",
        )
        encoder = sf.nn.encoder_for(config, space, networks, "actor")
        masked = config.mask_actions and sf.nn.has_mask(space, self.action_space)
        q = QNetwork(encoder, actions.choices[0], config, masked)
        self.policy = sf.nn.Policy(
            space, self.action_space, q, normalize_observations=config.normalize_observations
        )
        self.target = copy.deepcopy(q).requires_grad_(False)
        self.optimizer = sf.nn.optimizer_for(config, q.parameters())
        frames = None if config.her else config.stacked_frames
        self.replay = sf.replay_for(
            config, self.policy, self.num_envs, self.device, stacked_frames=frames
        )
        self.held = torch.zeros(self.num_envs, 1, dtype=torch.int64)  # each slot's random action
        self.held_for = torch.zeros_like(self.held)  # and the steps that it has left
        self._act, self._update = self.compiled(self._explore), self.compiled(self._minimize)

    def iterate(self) -> dict[str, Tensor | float]:
        config, before, replay = self.config, self.steps, self.replay
        first, last = config.exploration_initial_eps, config.exploration_final_eps
        epsilon = first + (last - first) * min(1, before / config.exploration_steps)
        self.policy.actor.epsilon.fill_(epsilon if before >= config.learning_starts else 1)
        rollout = self.collect(config.train_freq, self._act)
        replay.add(rollout, rollout.extras["action"])
        for obs in replay.to_normalize(rollout):
            self.policy.normalizer.update(obs, rollout.valid)
        if self.steps // config.target_update_interval > before // config.target_update_interval:
            sf.nn.soft_update(self.target, self.policy.actor, config.tau)
        if self.steps <= config.learning_starts:
            return {}
        self.optimizer.lr.fill_(self.scheduled_rate())
        metrics: dict[str, Tensor] = {}
        for _ in range(config.updates_after(rollout.reward.numel())):
            metrics = self._update(replay.relabelled(self.env, config.batch_size))
        self.optimizer.realign()
        return {**metrics, "epsilon": epsilon}

    def _explore(self, obs: Tree) -> sf.Act:
        """With the chance epsilon, a slot draws a legal action, and holds it for k steps with a
        chance that falls as 1 / k² (arXiv 2006.01782). Otherwise it is greedy."""
        actor, obs = self.policy.actor, self.policy.normalizer(obs)
        q = actor.among_legal(actor.values(obs), obs)
        legal = q != -math.inf
        whether, which, how_long = torch.rand(3, self.num_envs, 1, device=self.device)
        odds = torch.arange(1.0, self.config.noise_repeat + 1, device=self.device).pow(-2).cumsum(0)
        length = 1 + (how_long * odds[-1] > odds).sum(1, keepdim=True)
        starts = (self.held_for <= 1) & (whether < actor.epsilon)
        drawn = (legal.cumsum(1) <= which * legal.sum(1, keepdim=True)).sum(1, keepdim=True)
        self.held.copy_(torch.where(starts, drawn, self.held))
        self.held_for.copy_(torch.where(starts, length, (self.held_for - 1).clamp(min=0)))
        holds = (self.held_for > 0) & legal.gather(1, self.held)
        action = torch.where(holds, self.held, q.argmax(1, keepdim=True))
        return sf.Act(self.policy.to_env(action), {"action": action})

    def _minimize(self, batch: sf.Transitions | None = None) -> dict[str, Tensor]:
        """One update. It draws its own batch, unless it is given one with hindsight goals."""
        config, online = self.config, self.policy.actor
        batch = self.replay.sample(config.batch_size) if batch is None else batch
        batch = replace(batch, reward=batch.reward * config.reward_scale)
        obs, next_obs = self.policy.normalizer(batch.obs), self.policy.normalizer(batch.next_obs)
        with torch.no_grad():
            next_q = self.target.values(next_obs)
            chooser_q = online.values(next_obs) if config.double else next_q
            target = td_target(batch, next_q, online.among_legal(chooser_q, next_obs))
        # A comparison in place of a gather: its gradient is no scatter, so it fuses.
        taken = batch.action == torch.arange(online.actions, device=self.device)
        q = (online.values(obs) * taken).sum(1)
        weight = batch.valid / batch.valid.sum().clamp(min=1)
        loss = (weight * F.smooth_l1_loss(q, target, reduction="none")).sum()
        self.optimizer.minimize(loss)
        return {"loss": loss.detach(), "q": (weight * q.detach()).sum()}
