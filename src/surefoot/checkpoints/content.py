"""What a checkpoint holds. docs/runs.md describes each entry."""

from typing import Literal, NotRequired, TypedDict

from torch import Tensor

from surefoot.core.tree import Tree
from surefoot.envs.description import Description

LATEST = "checkpoint.safetensors"
"""The name of a run folder's latest checkpoint."""

Owner = Literal["surefoot", "user"]


class RankState(TypedDict):
    """What one process needs, beside the policy, to train on."""

    attributes: dict[str, Tree]
    env: dict[str, Tree] | None
    random: dict[str, Tensor]
    compiler: dict[str, Tree]
    statistics: dict[str, Tree]
    settings_read: list[str] | None


class Best(TypedDict):
    score: float
    by: str
    """What was scored, and where. Scores compare only if this is the same."""


class Checkpoint(TypedDict):
    agent: str
    owner: Owner
    module: str | None
    """Where the class was defined. It tells a user's classes apart, and is never imported."""
    config: dict[str, Tree]
    observation_space: dict[str, Tree]
    action_space: dict[str, Tree]
    env: Description
    networks: list[str]
    seed: int
    steps: int
    compiled: bool
    versions: dict[str, str]
    policy: dict[str, Tensor]
    training: list[RankState] | None
    best: NotRequired[Best]
    """Only in a run's best policy."""
    run: NotRequired[str | None]
    """The `config.toml` of the run that the agent last trained in."""
