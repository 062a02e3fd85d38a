from surefoot.tasks.model import holding_control  # noqa: F401  # MOVED
