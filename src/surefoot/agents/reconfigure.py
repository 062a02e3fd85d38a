"""MOVED."""

from surefoot.agents.agent import restore_config as restore_config
