"""MOVED."""

from surefoot.agents.agent import set_up as set_up
