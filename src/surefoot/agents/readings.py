from surefoot.agents.metrics import REWARD  # noqa: F401  # MOVED
