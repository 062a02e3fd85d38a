from surefoot.runs.loggers import Logger  # noqa: F401  # MOVED
