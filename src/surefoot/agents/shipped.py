"""Importing this defines, and so registers, the algorithms that come with Surefoot."""

from surefoot.agents.ppo import PPO

SHIPPED = {"ppo": PPO}
