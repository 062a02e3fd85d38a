from surefoot.tasks.prepared import FORCES  # noqa: F401  # MOVED
from surefoot.tasks.prepared import PreparedTask as CompiledTask  # noqa: F401  # MOVED
