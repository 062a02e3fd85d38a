"""Importing this defines, and so registers, the algorithms that come with Surefoot."""

from surefoot.agents.agent import Agent
from surefoot.algorithms.ppo import PPO
from surefoot.algorithms.sac import SAC
from surefoot.algorithms.shac import SHAC
from surefoot.algorithms.sunrise import Sunrise

SHIPPED: dict[str, type[Agent]] = {"ppo": PPO, "sac": SAC, "sunrise": Sunrise, "shac": SHAC}
