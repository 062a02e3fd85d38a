# The public names. Editors and type checkers read this file, and `__init__.py` loads them from it.

from . import adapters, bridge, nn, robots, testing, transforms, tree
from .agents.acting import Session
from .agents.agent import Agent
from .agents.config import AgentConfig
from .agents.demonstrated import LearnsFromDemonstrations
from .agents.demonstrations import Demonstrations
from .agents.evaluation import Evaluation, evaluate
from .agents.loading import load
from .agents.off_policy import OffPolicyAgent, OffPolicyConfig, replay_for
from .agents.replay.buffer import ReplayBuffer, Transitions
from .agents.replay.frames import FrameBuffer
from .agents.replay.hindsight import HindsightBuffer
from .agents.staging import misfits
from .algorithms.bc import BC, BCConfig
from .algorithms.distill import Distill, DistillConfig
from .algorithms.dqn import DQN, DQNConfig
from .algorithms.ppo import PPO, PPOConfig
from .algorithms.sac import SAC, SACConfig
from .algorithms.shac import SHAC, SHACConfig
from .algorithms.sunrise import Sunrise, SunriseConfig
from .algorithms.xqc import XQC, XQCConfig
from .bridge.host import best_device
from .core.errors import (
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
from .core.records import Act, Rollout, Step
from .core.settings import read_setting, setting
from .core.spaces import space_nbytes
from .core.tree import Tree
from .deploy.export import export
from .deploy.video import record_video
from .deploy.viewer.play import play
from .engines.simulator import Simulator
from .envs.env import Env
from .envs.make import make
from .nn.returns import gae
from .runs.build import build
from .runs.loggers import Logger, TensorBoardLogger, WandbLogger
from .runs.plots import plot
from .runs.training import train
from .studies.comparison import Comparison, compare
from .studies.seeds import train_seeds
from .studies.tune import Tuning, tune
from .tasks.draws import Offset, Scale, Uniform
from .tasks.task import Array, Control, Memory, Mirror, Outcome, Sim, Start, Task

__version__: str

__all__ = [
    "BC",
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
    "BCConfig",
    "CheckpointError",
    "Comparison",
    "ConfigError",
    "Control",
    "DQNConfig",
    "Demonstrations",
    "DependencyError",
    "DeviceError",
    "Distill",
    "DistillConfig",
    "Env",
    "Evaluation",
    "FrameBuffer",
    "HindsightBuffer",
    "LearnsFromDemonstrations",
    "Logger",
    "Memory",
    "Mirror",
    "OffPolicyAgent",
    "OffPolicyConfig",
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
    "Tuning",
    "Uniform",
    "WandbLogger",
    "XQCConfig",
    "adapters",
    "best_device",
    "bridge",
    "build",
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
    "replay_for",
    "robots",
    "setting",
    "space_nbytes",
    "testing",
    "train",
    "train_seeds",
    "transforms",
    "tree",
    "tune",
]
