"""The public names, for editors and type checkers. At run time `__init__` loads each lazily."""

from surefoot import adapters, bridge, nn, robots, testing, transforms, tree
from surefoot.agents.agent import Agent
from surefoot.agents.config import AgentConfig
from surefoot.agents.estimators import gae
from surefoot.agents.evaluation import Evaluation, evaluate
from surefoot.agents.fit import misfits
from surefoot.agents.frames import FrameBuffer
from surefoot.agents.hindsight import HindsightBuffer
from surefoot.agents.loading import load
from surefoot.agents.replay import ReplayBuffer, Transitions
from surefoot.agents.session import Session
from surefoot.algorithms.distill import Distill, DistillConfig
from surefoot.algorithms.dqn import DQN, DQNConfig
from surefoot.algorithms.ppo import PPO, PPOConfig
from surefoot.algorithms.sac import SAC, SACConfig
from surefoot.algorithms.shac import SHAC, SHACConfig
from surefoot.algorithms.sunrise import Sunrise, SunriseConfig
from surefoot.algorithms.xqc import XQC, XQCConfig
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
from surefoot.core.settings import read_setting, setting
from surefoot.core.spaces import space_nbytes
from surefoot.core.tree import Tree
from surefoot.deploy.export import export
from surefoot.deploy.video import record_video
from surefoot.deploy.viewer.play import play
from surefoot.engines.simulator import Simulator
from surefoot.envs.env import Env
from surefoot.envs.make import make
from surefoot.runs.loggers.logger import Logger
from surefoot.runs.loggers.tensorboard import TensorBoardLogger
from surefoot.runs.loggers.wandb import WandbLogger
from surefoot.runs.plots import plot
from surefoot.runs.studies.comparison import Comparison, compare
from surefoot.runs.studies.seeds import train_seeds
from surefoot.runs.training import train
from surefoot.tasks.mirror import Mirror
from surefoot.tasks.task import Array, Control, Memory, Outcome, Sim, Start, Task

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "SHAC",
    "XQC",
    "Act",
    "ActionError",
    "Agent",
    "AgentConfig",
    "Array",
    "CheckpointError",
    "Comparison",
    "ConfigError",
    "Control",
    "DQNConfig",
    "DependencyError",
    "DeviceError",
    "Distill",
    "DistillConfig",
    "Env",
    "Evaluation",
    "FrameBuffer",
    "HindsightBuffer",
    "Logger",
    "Memory",
    "Mirror",
    "Offset",
    "Outcome",
    "PPOConfig",
    "ReplayBuffer",
    "Rollout",
    "SACConfig",
    "SHACConfig",
    "Scale",
    "Session",
    "Sim",
    "Simulator",
    "SimulatorError",
    "Start",
    "Step",
    "Sunrise",
    "SunriseConfig",
    "SurefootError",
    "SurefootWarning",
    "Task",
    "TensorBoardLogger",
    "TooLargeError",
    "Transitions",
    "Tree",
    "Uniform",
    "WandbLogger",
    "XQCConfig",
    "adapters",
    "best_device",
    "bridge",
    "compare",
    "evaluate",
    "export",
    "gae",
    "load",
    "make",
    "misfits",
    "nn",
    "play",
    "plot",
    "read_setting",
    "record_video",
    "robots",
    "setting",
    "space_nbytes",
    "testing",
    "train",
    "train_seeds",
    "transforms",
    "tree",
]
