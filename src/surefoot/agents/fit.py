from surefoot.agents.mismatch import misfits  # noqa: F401  # MOVED
