"""The public interface. Whatever is not reachable from here is private and may change."""

from surefoot import bridge, nn, tree
from surefoot.agents.agent import Agent
from surefoot.agents.config import AgentConfig
from surefoot.agents.estimators import gae
from surefoot.agents.evaluation import Evaluation, evaluate
from surefoot.agents.loading import load
from surefoot.agents.ppo import PPO, PPOConfig
from surefoot.bridge.host import best_device
from surefoot.core.errors import (
    ActionError,
    CheckpointError,
    ConfigError,
    DependencyError,
    DeviceError,
    SimulatorError,
    SurefootError,
    SurefootWarning,
    TooLargeError,
)
from surefoot.core.records import Act, Rollout, Step
from surefoot.core.settings import setting
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.runs.plots import plot
from surefoot.runs.training import train

__all__ = [
    "PPO",
    "Act",
    "ActionError",
    "Agent",
    "AgentConfig",
    "CheckpointError",
    "ConfigError",
    "DependencyError",
    "DeviceError",
    "Env",
    "Evaluation",
    "PPOConfig",
    "Rollout",
    "SimulatorError",
    "Step",
    "SurefootError",
    "SurefootWarning",
    "TooLargeError",
    "best_device",
    "bridge",
    "evaluate",
    "gae",
    "load",
    "make",
    "nn",
    "plot",
    "setting",
    "train",
    "tree",
]
