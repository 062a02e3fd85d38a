import sys  # MOVED

from surefoot.envs import table  # MOVED

sys.modules[__name__] = table  # MOVED
