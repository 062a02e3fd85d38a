"""Moved."""  # MOVED

from surefoot.engines.mujoco import Untimed  # noqa: F401  # MOVED
