"""Importing this defines, and so registers, the algorithms that come with Surefoot."""

from surefoot.agents.agent import Agent
from surefoot.agents.ppo import PPO

SHIPPED: dict[str, type[Agent]] = {"ppo": PPO}
