"""An algorithm of your own: TD3 (Fujimoto et al., arXiv 1802.09477), from public parts alone.

It gets every env, the compiled update, exact resume, run folders and the command line:

    surefoot train examples/own_algorithm.py:TD3 Pendulum-v1 --num-envs 1 --steps 10k
"""

import argparse
import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import surefoot as sf


@dataclass(frozen=True, kw_only=True)
class TD3Config(sf.OffPolicyConfig):
    """Each field is checked, saved, and a flag. The base class has the replay buffer's."""

    learning_rate: float = sf.setting(1e-3, "Adam's step size.", above=0)
    buffer_size: int = sf.setting(200_000, "The transitions to keep.", above=0)
    tau: float = sf.setting(0.01, "How far the targets move.", above=0, at_most=1)
    policy_delay: int = sf.setting(2, "Critic updates for each of the actor's.", above=0)
    action_noise: float = sf.setting(0.2, "The spread of the exploration noise.", at_least=0)
    target_noise: float = sf.setting(0.2, "The spread of the noise on target actions.", at_least=0)


class TD3(sf.Agent[TD3Config]):
    def build(self, networks: Mapping[str, nn.Module]) -> None:
        """Whatever is set here is moved to the device, saved and restored."""
        config, space = self.config, self.observation_space
        size = sf.nn.ActionMap(self.action_space).size
        encoder = sf.nn.encoder_for(config, space, networks, "actor")
        body = sf.nn.mlp(encoder.features, config.net_arch, size, activation=config.activation)
        self.actor = nn.Sequential(encoder, body, nn.Tanh())
        self.policy = sf.nn.Policy(
            space,
            self.action_space,
            self.actor,
            normalize_observations=config.normalize_observations,
        )
        self.critics = sf.nn.q_critics_for(config, self.policy, networks)
        self.target_actor, self.target_critics = copy.deepcopy((self.actor, self.critics))
        self.actor_optimizer = sf.nn.Adam(self.actor.parameters(), config.learning_rate)
        self.critic_optimizer = sf.nn.Adam(self.critics.parameters(), config.learning_rate)
        self.replay = sf.replay_for(config, self.policy, self.num_envs, self.device)
        self.updates = 0
        self.compiled_update = self.compiled(self.update)

    def iterate(self) -> dict[str, Tensor]:
        """Take and store some steps of every slot, and then learn."""
        config = self.config
        rollout = self.collect(config.train_freq, self.explore)
        self.replay.add(rollout, rollout.extras["unscaled"])
        for obs in self.replay.to_normalize(rollout):
            self.policy.normalizer.update(obs, rollout.valid)
        if self.steps <= config.learning_starts:
            return {}
        for optimizer in (self.actor_optimizer, self.critic_optimizer):
            optimizer.lr.fill_(self.scheduled_rate())
        metrics = {}
        for _ in range(config.updates_after(rollout.reward.numel())):
            self.updates += 1
            hindsight = self.replay.relabelled(self.env, config.batch_size)  # None without `her`
            metrics = self.compiled_update(self.updates % config.policy_delay == 0, hindsight)
        return metrics

    def explore(self, obs: Tensor) -> sf.Act:
        action = self.actor(self.policy.normalizer(obs))
        spread = self.config.action_noise if self.steps >= self.config.learning_starts else 1.0
        action = (action + spread * torch.randn_like(action)).clamp(-1, 1)
        return sf.Act(self.policy.to_env(action), {"unscaled": action})

    def update(self, with_actor: bool, batch: sf.Transitions | None) -> dict[str, Tensor]:
        """Tensors in and out, and no `.item()`: so it compiles whole."""
        config = self.config
        batch = self.replay.sample(config.batch_size) if batch is None else batch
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()

    agent = TD3(sf.make("Pendulum-v1", seed=0), TD3Config(activation="relu"), seed=0)
    sf.train(agent, args.steps)
    print(f"Return: {sf.evaluate(agent, sf.make('Pendulum-v1', 50), 50).mean:.0f}")
