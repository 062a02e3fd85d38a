"""A user's algorithm, as it was written for the first release. Stored files need its class."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

import surefoot as sf


@dataclass(frozen=True, kw_only=True)
class TD3Config(sf.AgentConfig):
    """Each field is checked, saved, and a flag."""

    learning_rate: float = sf.setting(1e-3, "Adam's step size.", above=0)
    buffer_size: int = sf.setting(200_000, "The transitions to keep.", above=0)
    learning_starts: int = sf.setting(1000, "Env steps before the first update.", at_least=0)
    batch_size: int = sf.setting(256, "Transitions in an update.", above=0)
    tau: float = sf.setting(0.01, "How far the targets move.", above=0, at_most=1)
    policy_delay: int = sf.setting(2, "Critic updates for each of the actor's.", above=0)
    action_noise: float = sf.setting(0.2, "The spread of the exploration noise.", at_least=0)
    target_noise: float = sf.setting(0.2, "The spread of the noise on target actions.", at_least=0)


class TD3(sf.Agent):
    Config = TD3Config

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        """Whatever is set here is moved to the device, saved and restored."""
        config, space = self.config, self.observation_space
        size = sf.nn.ActionMap(self.action_space).size
        encoder = sf.nn.Encoder(space, config.actor_keys, networks.get("actor"))
        body = sf.nn.mlp(encoder.features, config.net_arch, size, activation=config.activation)
        self.actor = nn.Sequential(encoder, body, nn.Tanh())
        encoder = sf.nn.Encoder(space, config.critic_keys, networks.get("critic"))
        self.critics = sf.nn.Critics(encoder, size, config.net_arch, activation=config.activation)
        self.target_actor, self.target_critics = copy.deepcopy((self.actor, self.critics))
        self.policy = sf.nn.Policy(
            space,
            self.action_space,
            self.actor,
            normalize_observations=config.normalize_observations,
        )
        self.actor_optimizer = sf.nn.Adam(self.actor.parameters(), config.learning_rate)
        self.critic_optimizer = sf.nn.Adam(self.critics.parameters(), config.learning_rate)
        self.replay = sf.ReplayBuffer(
            config.buffer_size, space, Box(-1, 1, (size,)), gamma=config.gamma, device=self.device
        )
        self.updates = 0
        self.compiled_update = self.compiled(self.update)

    def iterate(self) -> dict[str, Tensor]:
        """One step of every slot, and one update."""
        rollout = self.collect(1, self.explore)
        self.replay.add(rollout, rollout.extras["unscaled"])
        self.policy.normalizer.update(rollout.obs, ~rollout.info["diverged"])
        if self.steps <= self.config.learning_starts:
            return {}
        for optimizer in (self.actor_optimizer, self.critic_optimizer):
            optimizer.lr.fill_(self.scheduled_rate())
        self.updates += 1
        return self.compiled_update(self.updates % self.config.policy_delay == 0)

    def explore(self, obs: Tensor) -> sf.Act:
        action = self.actor(self.policy.normalizer(obs))
        spread = self.config.action_noise if self.steps >= self.config.learning_starts else 1.0
        action = (action + spread * torch.randn_like(action)).clamp(-1, 1)
        return sf.Act(self.policy.to_env(action), {"unscaled": action})

    def update(self, with_actor: bool) -> dict[str, Tensor]:
        """Tensors in and out, and no `.item()`: so it compiles whole."""
        config, batch = self.config, self.replay.sample(self.config.batch_size)
        obs, next_obs = self.policy.normalizer(batch.obs), self.policy.normalizer(batch.next_obs)
        with torch.no_grad():
            noise = (config.target_noise * torch.randn_like(batch.action)).clamp(-0.5, 0.5)
            next_action = (self.target_actor(next_obs) + noise).clamp(-1, 1)
            next_q = self.target_critics(next_obs, next_action).amin(0)
            target = config.reward_scale * batch.reward + batch.discount * next_q
        loss = ((self.critics(obs, batch.action) - target).square() * batch.valid).mean()
        self.critic_optimizer.minimize(loss)
        if with_actor:
            q = self.critics(obs, self.actor(obs))[0]
            self.actor_optimizer.minimize(-(q * batch.valid).mean())
            sf.nn.soft_update(self.target_actor, self.actor, config.tau)
            sf.nn.soft_update(self.target_critics, self.critics, config.tau)
        return {"critic_loss": loss}
