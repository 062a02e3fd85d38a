from surefoot.runs.loggers import TensorBoardLogger  # noqa: F401  # MOVED
