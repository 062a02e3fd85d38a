from surefoot.agents.acting import Session  # noqa: F401  # MOVED
