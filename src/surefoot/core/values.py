from surefoot.core.settings import parse as parse  # MOVED
