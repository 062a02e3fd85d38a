"""Short-horizon actor-critic (Xu et al., arXiv 2204.07137): gradients through the simulator."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from surefoot import Agent, AgentConfig, ConfigError, Env, Rollout, Tree, gae, setting, tree
from surefoot.nn import (
    Activation,
    Actor,
    Adam,
    Encoder,
    Invariant,
    Policy,
    Symmetry,
    linear_scan,
    mlp,
    soft_update,
)


@dataclass(frozen=True, kw_only=True)
class SHACConfig(AgentConfig):
    """SHAC's settings. An iteration is one window of `n_steps`, and one update of the actor."""

    learning_rate: float = setting(2e-3, "The actor's step size.", above=0)
    activation: Activation = setting("elu", "The hidden layers' activation.")
    n_steps: int = setting(32, "The window that gradients flow through.", above=0)
    use_critic: bool = setting(True, "Without a critic, this is plain analytic policy gradient.")
    critic_learning_rate: float = setting(
        2e-3, "The critic's step size. It shares the schedule.", above=0
    )
    n_epochs: int = setting(8, "The critic's passes over a window.", above=0)
    batch_size: int = setting(512, "Steps in one of the critic's minibatches.", above=0)
    gae_lambda: float = setting(0.95, "The lambda of the critic's targets.", at_least=0, at_most=1)
    tau: float = setting(
        0.8, "How far the target critic moves in an iteration.", above=0, at_most=1
    )
    max_grad_norm: float | None = setting(1.0, "Gradients are scaled down to this norm.", above=0)
    adam_beta1: float = setting(0.7, "The decay of Adam's mean.", at_least=0, at_most=0.9999)
    adam_beta2: float = setting(0.95, "The decay of Adam's variance.", at_least=0, at_most=0.99999)
    log_std_init: float = setting(-1.0, "The log std of the exploration noise, at the start.")
    log_std_min: float | None = setting(None, "The least that it can fall to.", at_most=2)


def actor_loss(
    reward: Tensor,
    final_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    valid: Tensor,
    gamma: float,
) -> Tensor:
    """Minus the discounted return of a window, for each step and slot. All tensors are `[T, N]`.

    Episode ends cut the window into segments, each discounted from its own start. A segment adds
    the value of its last observation unless it terminated. One that diverged ends a step earlier.
    """
    edge = torch.ones_like(done[:1])
    starts, ends = torch.cat([edge, done[:-1]]), done | torch.cat([~valid[1:], edge])
    discount = linear_scan(starts.float().flip(0), (gamma * ~starts).flip(0)).flip(0)
    gain = reward + gamma * torch.where(ends & ~terminated, final_value, 0)
    return -torch.where(valid, discount * gain, 0).mean()


class SHAC(Agent[SHACConfig, Policy[Actor]]):
    """Learns from the gradient of the reward itself. The env needs `requires_grad=True`."""

    def accept(self, env: Env) -> None:
        if not env.requires_grad:
            raise ConfigError(
                f"SHAC backpropagates through the simulator, and {env.name} gives no gradients. "
                "Make a Brax or Playground env, or a Task, with requires_grad=True."
            )

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config, space, channels = self.config, self.observation_space, self.config.image_channels
        betas, clip = (config.adam_beta1, config.adam_beta2), config.max_grad_norm
        symmetry = Symmetry(space, self.action_space) if config.symmetry else None
        actor = Actor(
            Encoder(space, config.actor_keys, networks.get("actor"), image_channels=channels),
            self.action_space,
            config.net_arch,
            activation=config.activation,
            squash=True,
            log_std_init=config.log_std_init,
            log_std_min=config.log_std_min,
            symmetry=symmetry,
        )
        self.policy = Policy(
            space,
            self.action_space,
            actor,
            normalize_observations=config.normalize_observations,
            symmetry=symmetry,
        )
        self.actor_optimizer = Adam(
            actor.parameters(), config.learning_rate, betas=betas, max_grad_norm=clip
        )
        if config.use_critic:
            encoder = Encoder(
                space, config.critic_keys, networks.get("critic"), image_channels=channels
            )
            hidden = config.net_arch if config.critic_net_arch is None else config.critic_net_arch
            body = mlp(encoder.features, hidden, 1, activation=config.activation, layer_norm=True)
            critic = nn.Sequential(encoder, body, nn.Flatten(0))
            self.critic = Invariant(critic, symmetry, config.critic_keys) if symmetry else critic
            self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
            self.critic_optimizer = Adam(
                self.critic.parameters(),
                config.critic_learning_rate,
                betas=betas,
                max_grad_norm=clip,
            )
            self._update_critic = self.compiled(self._minimize_value_error)

    def iterate(self) -> dict[str, Tensor]:
        config, policy = self.config, self.policy
        rate = self.scheduled_rate()
        self.actor_optimizer.lr.fill_(rate)
        self.env.detach()  # the graph is cut between windows, and the state goes on
        rollout = self.collect(
            config.n_steps, lambda obs: policy(obs, deterministic=False), grad=True
        )
        self.env.detach()
        reward, valid = rollout.reward * config.reward_scale, ~rollout.info["diverged"]
        final_value = torch.zeros_like(reward)
        if config.use_critic:
            final_value = self.target_critic(self._rows(rollout.final_obs)).view_as(reward)
        loss = actor_loss(
            reward, final_value, rollout.terminated, rollout.done, valid, config.gamma
        )
        metrics = {"actor_loss": loss, "grad_norm": self.actor_optimizer.minimize(loss)}

        rollout = tree.map(torch.detach, rollout)
        if config.use_critic:
            self.critic_optimizer.lr.fill_(
                config.critic_learning_rate * rate / config.learning_rate
            )
            metrics["value_loss"] = self._fit_critic(rollout, final_value.detach(), valid)
        policy.normalizer.update(rollout.obs, valid)  # frozen within a window
        return metrics | {"learning_rate": self.actor_optimizer.lr}

    def _rows(self, obs: Tree) -> Tree:
        return tree.map(lambda x: x.flatten(0, 1), self.policy.normalizer(obs))

    def _fit_critic(self, rollout: Rollout, final_value: Tensor, valid: Tensor) -> Tensor:
        config, obs = self.config, self._rows(rollout.obs)
        _, target = gae(
            rollout.reward * config.reward_scale,
            self.target_critic(obs).view_as(valid),
            final_value,
            rollout.terminated,
            rollout.done,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
            valid=valid,
        )
        data, losses = (obs, target.ravel(), valid.ravel()), []
        for _ in range(config.n_epochs):
            order = torch.randperm(valid.numel(), device=self.device)
            losses += [self._update_critic(data, rows) for rows in order.split(config.batch_size)]
        soft_update(self.target_critic, self.critic, config.tau)
        return torch.stack(losses)

    def _minimize_value_error(self, data: Tree, rows: Tensor) -> Tensor:
        obs, target, valid = tree.map(lambda x: x[rows], data)
        loss = torch.where(valid, self.critic(obs) - target, 0).square().mean()
        self.critic_optimizer.minimize(loss)
        return loss.detach()
