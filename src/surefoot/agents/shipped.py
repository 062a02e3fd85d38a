"""Importing this defines, and so registers, the algorithms that come with Surefoot."""

from surefoot.agents.agent import Agent
from surefoot.agents.ppo import PPO
from surefoot.agents.sac import SAC
from surefoot.agents.shac import SHAC
from surefoot.agents.sunrise import Sunrise

SHIPPED: dict[str, type[Agent]] = {"ppo": PPO, "sac": SAC, "sunrise": Sunrise, "shac": SHAC}
