from surefoot.agents.metrics import Metrics  # noqa: F401  # MOVED
