"""The public interface. Whatever is not reachable from here is private and may change."""

from surefoot import adapters, bridge, nn, testing, transforms, tree
from surefoot.agents.agent import Agent
from surefoot.agents.config import AgentConfig
from surefoot.agents.estimators import gae
from surefoot.agents.evaluation import Evaluation, evaluate
from surefoot.agents.loading import load
from surefoot.agents.ppo import PPO, PPOConfig
from surefoot.agents.replay import ReplayBuffer, Transitions
from surefoot.agents.sac import SAC, SACConfig
from surefoot.agents.shac import SHAC, SHACConfig
from surefoot.agents.sunrise import Sunrise, SunriseConfig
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
from surefoot.core.randomization import Offset, Scale, Uniform
from surefoot.core.records import Act, Rollout, Step
from surefoot.core.settings import setting
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.runs.export import export
from surefoot.runs.plots import plot
from surefoot.runs.training import train
from surefoot.runs.video import record_video
from surefoot.tasks.task import Array, Control, Outcome, Sim, Start, Task

__all__ = [
    "PPO",
    "SAC",
    "SHAC",
    "Act",
    "ActionError",
    "Agent",
    "AgentConfig",
    "Array",
    "CheckpointError",
    "ConfigError",
    "Control",
    "DependencyError",
    "DeviceError",
    "Env",
    "Evaluation",
    "Offset",
    "Outcome",
    "PPOConfig",
    "ReplayBuffer",
    "Rollout",
    "SACConfig",
    "SHACConfig",
    "Scale",
    "Sim",
    "SimulatorError",
    "Start",
    "Step",
    "Sunrise",
    "SunriseConfig",
    "SurefootError",
    "SurefootWarning",
    "Task",
    "TooLargeError",
    "Transitions",
    "Uniform",
    "adapters",
    "best_device",
    "bridge",
    "evaluate",
    "export",
    "gae",
    "load",
    "make",
    "nn",
    "plot",
    "record_video",
    "setting",
    "testing",
    "train",
    "transforms",
    "tree",
]
