"""Legged robots. They are written with Surefoot's public names alone."""

from surefoot.robots.joystick import Joystick
from surefoot.robots.rewards import Reading
from surefoot.robots.shipped import G1, BarkourVB, Go1, Go1Rough
from surefoot.robots.sources import menagerie

__all__ = ["G1", "BarkourVB", "Go1", "Go1Rough", "Joystick", "Reading", "menagerie"]
