from surefoot.runs.config import seen_from  # noqa: F401  # MOVED
from surefoot.runs.training import resolve_for  # noqa: F401  # MOVED
from surefoot.runs.training import train_from_settings as launch  # noqa: F401  # MOVED
