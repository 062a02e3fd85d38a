"""Short-horizon actor-critic (Xu et al., arXiv 2204.07137): gradients through the simulator."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import surefoot as sf
from surefoot import Tree, setting


@dataclass(frozen=True, kw_only=True)
class SHACConfig(sf.AgentConfig):
    """SHAC's settings. An iteration is one window of `n_steps`, and one update of the actor."""

    learning_rate: float = setting(2e-3, "The actor's step size.", above=0)
    activation: sf.nn.Activation = setting("elu", "The hidden layers' activation.")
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

    def unused(self) -> dict[str, str]:
        names = ["critic_learning_rate", "critic_net_arch", "critic_keys"]
        names += ["n_epochs", "batch_size", "gae_lambda", "tau"]
        return super().unused() | dict.fromkeys([] if self.use_critic else names, "with no critic")

    def adjustable(self) -> set[str]:
        return {"critic_learning_rate"}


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
    discount = sf.nn.linear_scan(starts.float().flip(0), (gamma * ~starts).flip(0)).flip(0)
    gain = reward + gamma * torch.where(ends & ~terminated, final_value, 0)
    return -torch.where(valid, discount * gain, 0).mean()


class SHAC(sf.Agent[SHACConfig, sf.nn.Policy[sf.nn.Actor]]):
    """Learns from the gradient of the reward itself. The env needs `requires_grad=True`."""

    def accept(self, env: sf.Env) -> None:
        if not env.requires_grad:
            raise sf.ConfigError(
                f"SHAC backpropagates through the simulator, and {env.name} gives no gradients. "
                "Make a Brax or Playground env, or a Task, with requires_grad=True."
            )

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config = self.config
        self.policy = sf.nn.policy_for(
            config,
            self.observation_space,
            self.action_space,
            networks,
            squash=True,
            log_std_init=config.log_std_init,
            log_std_min=config.log_std_min,
        )
        betas = (config.adam_beta1, config.adam_beta2)
        adam = partial(sf.nn.Adam, betas=betas, max_grad_norm=config.max_grad_norm)
        self.actor_optimizer = adam(self.policy.parameters(), config.learning_rate)
        if config.use_critic:
            self.critic = sf.nn.value_critic_for(config, self.policy, networks, layer_norm=True)
            self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
            self.critic_optimizer = adam(self.critic.parameters(), config.critic_learning_rate)
            self._update_critic = self.compiled(self._minimize_value_error)

    def iterate(self) -> dict[str, Tensor]:
        config, policy = self.config, self.policy
        rate = self.scheduled_rate()
        self.actor_optimizer.lr.fill_(rate)
        self.env.detach()  # the graph is cut between windows, and the state goes on
        rollout = self.collect(config.n_steps, partial(policy, deterministic=False), grad=True)
        self.env.detach()
        reward, valid = rollout.reward * config.reward_scale, rollout.valid
        final_value = torch.zeros_like(reward)
        if config.use_critic:
            final_obs = policy.normalizer.as_batch(rollout.final_obs)
            final_value = self.target_critic(final_obs).view_as(reward)
        loss = actor_loss(
            reward, final_value, rollout.terminated, rollout.done, valid, config.gamma
        )
        metrics = {"actor_loss": loss, "grad_norm": self.actor_optimizer.minimize(loss)}

        rollout = sf.tree.map(torch.detach, rollout)
        if config.use_critic:
            critic_rate = config.critic_learning_rate * rate / config.learning_rate
            self.critic_optimizer.lr.fill_(critic_rate)
            metrics["value_loss"] = self._fit_critic(rollout, final_value.detach(), valid)
        policy.normalizer.update(rollout.obs, valid)  # last, so that it is fixed within a window
        return metrics | {"learning_rate": self.actor_optimizer.lr}

    def _fit_critic(self, rollout: sf.Rollout, final_value: Tensor, valid: Tensor) -> Tensor:
        config, obs = self.config, self.policy.normalizer.as_batch(rollout.obs)
        _, target = sf.gae(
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
        sf.nn.soft_update(self.target_critic, self.critic, config.tau)
        return torch.stack(losses)

    def _minimize_value_error(self, data: Tree, rows: Tensor) -> Tensor:
        obs, target, valid = sf.tree.map(lambda x: x[rows], data)
        loss = torch.where(valid, self.critic(obs) - target, 0).square().mean()
        self.critic_optimizer.minimize(loss)
        return loss.detach()
