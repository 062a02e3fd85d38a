from surefoot.checkpoints.file import LATEST, Best, Checkpoint, Owner  # noqa: F401  # MOVED
