from surefoot.runs.build import *  # noqa: F403  # MOVED
from surefoot.runs.config import RunConfig, merge  # noqa: F401  # MOVED

RUN_KEYS = RunConfig.names()  # MOVED
