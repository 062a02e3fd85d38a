from surefoot.checks.engine import Contacts, Fields, Step  # noqa: F401  # MOVED
from surefoot.checks.engine import EngineCheck as Subject  # noqa: F401  # MOVED
