"""Moved."""  # MOVED

from surefoot.envs.catalog import build_jax_env as build  # noqa: F401  # MOVED
from surefoot.envs.catalog import default_randomization  # noqa: F401  # MOVED
from surefoot.envs.catalog import jax_names as names  # noqa: F401  # MOVED
