"""What the files beneath `agent` know of an `Agent`.

They hold functions, not methods, so that an algorithm's own names cannot clash with them.
"""

from collections.abc import Mapping
from typing import ClassVar, Protocol

import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.agents.config import AgentConfig
from surefoot.agents.networks import ObservationSample
from surefoot.agents.state import TrainingState
from surefoot.envs.env import Env


class Learner(Protocol):
    Config: ClassVar[type[AgentConfig]]
    network_names: ClassVar[tuple[str, ...]]
    dropout_in_policy: ClassVar[bool]

    steps: int
    seed: int
    device: torch.device
    num_envs: int
    observation_space: Space
    action_space: Space
    _training_state: TrainingState
    _observation_sample: ObservationSample
    _further_fall: list[int]

    @property
    def config(self) -> AgentConfig: ...

    @property
    def policy(self) -> nn.Module: ...

    @property
    def env(self) -> Env: ...

    def build(self, networks: Mapping[str, nn.Module]) -> None: ...

    def iterate(self) -> Mapping[str, Tensor | float]: ...
