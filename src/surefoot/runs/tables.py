from surefoot.runs.build import recipes  # noqa: F401  # MOVED
from surefoot.runs.config import read, read_as_written, write  # noqa: F401  # MOVED
