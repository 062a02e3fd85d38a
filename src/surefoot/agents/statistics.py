from surefoot.agents.metrics import Statistics  # noqa: F401  # MOVED
