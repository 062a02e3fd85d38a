"""Moved."""  # MOVED

from surefoot.engines.serial import GymSlot  # noqa: F401  # MOVED
