"""Behaviour cloning: the policy under which some recorded actions are likeliest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium.spaces import Dict
from torch import Tensor, nn

import surefoot as sf
from surefoot import Tree, setting


@dataclass(frozen=True, kw_only=True)
class BCConfig(sf.AgentConfig):
    """BC's settings. Its `steps` count the recorded steps that it has learnt from."""

    demonstrations: str | None = setting(None, "A file of Demonstrations, or minari:ID.")
    learning_rate: float = setting(3e-3, "The step size, at the start of any schedule.", above=0)
    batch_size: int = setting(256, "Steps in an update.", above=0)
    gradient_steps: int = setting(32, "Updates in an iteration.", above=0)
    optimizer: Literal["adam", "soap"] = setting("soap", "SOAP learns more from each update.")
    max_grad_norm: float | None = setting(1.0, "Gradients are scaled down to this norm.", above=0)
    log_std_min: float = setting(-2.3, "The least log std, which PPO would go on to explore with.")

    def unused(self) -> dict[str, str]:
        names = ("gamma", "reward_scale", "critic_net_arch", "critic_keys", "stagger_steps")
        return super().unused() | dict.fromkeys(names, "in BC, which takes no step in its env")


class BC(sf.LearnsFromDemonstrations[BCConfig, sf.nn.Policy[sf.nn.Actor]]):
    """Copies recorded actions, of any space. The env gives the spaces, and is where it is scored.

    It takes `Agent`'s arguments, and `demonstrations`. Its policy is PPO's, so PPO can go on from
    it with `warm_start` or `--init`.
    """

    network_names = ("actor",)
    dropout_in_policy = True

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config = self.config
        least = config.log_std_min if sf.nn.ActionMap(self.action_space).reals else None
        self.policy = sf.nn.policy_for(
            config,
            self.observation_space,
            self.action_space,
            networks,
            log_std_init=config.log_std_min,
            log_std_min=least,
        )
        sf.nn.init_orthogonal(self.policy.actor.head, 0.01)
        self.optimizer = sf.nn.optimizer_for(config, self.policy.parameters())
        self.examples: Any = None
        """The recorded observations and their flat actions."""
        self._update = self.compiled(self._minimize)

    def take_in(self, demonstrations: sf.Demonstrations | None) -> None:
        if demonstrations is None:
            raise sf.ConfigError(
                "BC needs demonstrations. Pass demonstrations=, or on the command line, "
                "--demonstrations FILE."
            )
        space, keys = self.observation_space, self.config.actor_keys
        if keys and isinstance(space, Dict) and isinstance(demonstrations.obs, dict):
            # What only a critic sees need not have been recorded.
            needed = {*keys, *demonstrations.obs, "action_mask"}
            space = Dict([(key, x) for key, x in space.items() if key in needed])
        fitted = demonstrations.fitted(space, self.action_space)
        obs, action = sf.tree.map(lambda x: x.to(self.device), (fitted.obs, fitted.action))
        self.examples = obs, self.policy.to_env.inverse(action)
        self.policy.normalizer.update(obs)
        self.policy.normalizer.settle()  # a clone can fall over at the least shift in its inputs

    def iterate(self) -> dict[str, Tensor]:
        config = self.config
        self.optimizer.lr.fill_(self.scheduled_rate())
        results = [self._update(self.examples) for _ in range(config.gradient_steps)]
        self.optimizer.realign()
        self.steps += config.gradient_steps * config.batch_size
        return sf.tree.map(lambda *values: torch.stack(values), *results)

    def _minimize(self, examples: tuple[Tree, Tensor]) -> dict[str, Tensor]:
        rows = torch.randint(len(examples[1]), (self.config.batch_size,), device=self.device)
        obs, action = sf.tree.map(lambda x: x[rows], examples)
        choice = self.policy.actor(self.policy.normalizer(obs))
        loss = -choice.log_prob(action).mean()
        error = (choice.mode() - action).float().abs().mean()
        norm = self.optimizer.minimize(loss)
        return {"loss": loss.detach(), "action_error": error.detach(), "grad_norm": norm}
