"""MOVED."""

from surefoot.agents.config import SettingsWatch as SettingsWatch
