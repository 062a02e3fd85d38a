"""Moved."""  # MOVED

from surefoot.engines.mujoco import MujocoSlot, data_at, not_on_mujoco, state_of  # noqa: F401  # MOVED
from surefoot.engines.runner import Result  # noqa: F401  # MOVED
