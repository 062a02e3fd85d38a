"""What off-policy algorithms share: their settings, and the replay buffer that those describe."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiDiscrete

from surefoot.agents.agent import ConfigT, PolicyT
from surefoot.agents.config import AgentConfig
from surefoot.agents.demonstrated import LearnsFromDemonstrations
from surefoot.agents.demonstrations import Demonstrations
from surefoot.agents.replay.buffer import ReplayBuffer
from surefoot.agents.replay.frames import FrameBuffer
from surefoot.agents.replay.hindsight import HindsightBuffer
from surefoot.bridge import host
from surefoot.core.errors import ConfigError
from surefoot.core.settings import setting
from surefoot.envs.env import Env
from surefoot.nn import Policy


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig):
    """The settings of learning from a replay buffer. An iteration is `train_freq` steps of each
    slot, then `gradient_steps` updates."""

    buffer_size: int = setting(1_000_000, "The transitions that the replay buffer keeps.", above=0)
    learning_starts: int = setting(1000, "Env steps of random actions before updates.", at_least=0)
    batch_size: int = setting(256, "Transitions in an update.", above=0)
    tau: float = setting(0.005, "How far the targets move in an update.", above=0, at_most=1)
    train_freq: int = setting(1, "Steps that each slot takes in an iteration.", above=0)
    gradient_steps: int = setting(1, "Updates an iteration; -1 is one an env step.", at_least=-1)
    n_steps: int = setting(1, "The rewards that a target sums.", above=0, at_most=100)
    her: bool = setting(False, "Also learn as if what was achieved had been the goal.")
    her_goals: int = setting(4, "Such transitions in a batch, for each real one.", above=0)
    demonstrations: str | None = setting(None, "A file of Demonstrations, or minari:ID.")
    demonstration_share: float = setting(
        0.25, "The share of each batch that is drawn from demonstrations.", above=0, at_most=1
    )

    def unused(self) -> dict[str, str]:
        return super().unused() | ({} if self.her else {"her_goals": "without her"})

    def updates_after(self, env_steps: int) -> int:
        """How many updates follow an iteration that has collected `env_steps`."""
        return self.gradient_steps if self.gradient_steps >= 0 else env_steps


class OffPolicyAgent(LearnsFromDemonstrations[ConfigT, PolicyT]):
    """An `Agent` with an `OffPolicyConfig`, whose `build` sets `self.replay` by `replay_for`.

    Its `demonstrations` stay in that buffer for good, and fill a share of every batch.
    """

    replay: ReplayBuffer

    def accept(self, env: Env) -> None:
        if self.config.her:  # type: ignore[attr-defined]
            HindsightBuffer.accept(env)

    def take_in(self, demonstrations: Demonstrations | None) -> None:
        share = vars(self.config)["demonstration_share"]
        if demonstrations is None and share != OffPolicyConfig.demonstration_share:
            raise ConfigError("demonstration_share has no effect without demonstrations.")
        if demonstrations is not None:
            steps = demonstrations.fitted(self.observation_space, self.action_space)
            self._training_state.settings.in_build.add("demonstration_share")
            self.replay.keep(steps, share)
            self.policy.normalizer.update(host.move(steps.obs, self.device))  # type: ignore[union-attr, operator]


def replay_for(
    config: OffPolicyConfig,
    policy: Policy,
    num_envs: int,
    device: torch.device,
    *,
    extras: dict[str, Space] | None = None,
    stacked_frames: bool | Literal["auto"] | None = None,
) -> ReplayBuffer:
    """The buffer that the config describes, for `policy`'s observations and flat actions.

    With `her` it is a `HindsightBuffer`, so learn from its `relabelled` batch whenever that is not
    None. Otherwise it is a `FrameBuffer` if `stacked_frames` is given, and a plain `ReplayBuffer`
    if not. `extras` are the spaces of more data to keep with each step.
    """
    if config.buffer_size < num_envs:
        raise ConfigError(f"buffer_size cannot hold one step of {num_envs} envs. Raise it.")
    size, choices = policy.to_env.size, policy.to_env.choices
    actions = MultiDiscrete(choices) if len(choices) == size else Box(-1, 1, (size,))
    stored = (config.buffer_size, policy.observation_space, actions)
    options: dict[str, Any] = {"gamma": config.gamma, "n_steps": config.n_steps, "extras": extras}
    options["encode"] = policy.to_env.inverse
    if config.her:
        return HindsightBuffer(*stored, goals=config.her_goals, device=device, **options)
    if stacked_frames is not None:
        return FrameBuffer(*stored, stacked=stacked_frames, device=device, **options)
    return ReplayBuffer(*stored, device=device, **options)
