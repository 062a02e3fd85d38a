"""Moved."""  # MOVED

import sys  # MOVED

from surefoot.engines import mujoco  # MOVED
from surefoot.engines.mujoco import Camera, gl_backend  # noqa: F401  # MOVED

sys.modules[__name__] = mujoco  # so that tests patch the real one  # MOVED
