from surefoot.runs.loggers import WandbLogger  # noqa: F401  # MOVED
