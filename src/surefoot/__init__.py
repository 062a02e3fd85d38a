"""Surefoot: reinforcement learning in PyTorch, on any simulator and any device.

The public interface is the names below, and the `__all__` of the submodules among them. All else is
private. Names load on first use, so importing this costs nothing and pulls in no optional package.
"""

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# JAX takes three quarters of a GPU at its first operation, which leaves too little for PyTorch.
if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_")) for name in os.environ):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

_SUBMODULES = ("adapters", "bridge", "nn", "robots", "testing", "transforms", "tree")
_EXPORTS = {
    "agents.agent": "Agent",
    "agents.config": "AgentConfig",
    "agents.estimators": "gae",
    "agents.evaluation": "Evaluation evaluate",
    "agents.fit": "misfits",
    "agents.frames": "FrameBuffer",
    "agents.hindsight": "HindsightBuffer",
    "agents.loading": "load",
    "agents.replay": "ReplayBuffer Transitions",
    "agents.session": "Session",
    "algorithms.distill": "Distill DistillConfig",
    "algorithms.dqn": "DQN DQNConfig",
    "algorithms.ppo": "PPO PPOConfig",
    "algorithms.sac": "SAC SACConfig",
    "algorithms.shac": "SHAC SHACConfig",
    "algorithms.sunrise": "Sunrise SunriseConfig",
    "algorithms.xqc": "XQC XQCConfig",
    "bridge.host": "best_device",
    "core.errors": "ActionError CheckpointError ConfigError DependencyError DeviceError "
    "SimulatorError SurefootError SurefootWarning TooLargeError",
    "core.randomization": "Offset Scale Uniform",
    "core.records": "Act Rollout Step",
    "core.settings": "read_setting setting",
    "core.spaces": "space_nbytes",
    "core.tree": "Tree",
    "deploy.export": "export",
    "deploy.video": "record_video",
    "deploy.viewer.play": "play",
    "engines.simulator": "Simulator",
    "envs.env": "Env",
    "envs.make": "make",
    "runs.loggers.logger": "Logger",
    "runs.loggers.tensorboard": "TensorBoardLogger",
    "runs.loggers.wandb": "WandbLogger",
    "runs.plots": "plot",
    "runs.studies.comparison": "Comparison compare",
    "runs.studies.seeds": "train_seeds",
    "runs.training": "train",
    "tasks.mirror": "Mirror",
    "tasks.task": "Array Control Memory Outcome Sim Start Task",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if TYPE_CHECKING:  # the same names, for editors. A test holds the two lists together.
    from surefoot._names import *  # noqa: F403
else:
    __all__ = sorted([*_SUBMODULES, *_HOMES])

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"surefoot.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"surefoot.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
