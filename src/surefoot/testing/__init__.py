"""Checks for your own envs, and a device that shows device faults without a GPU."""

from surefoot.testing.accelerator import simulated_accelerator
from surefoot.testing.env_checks import check_env

__all__ = ["check_env", "simulated_accelerator"]
