from surefoot.robots.terrain import KINDS  # noqa: F401  # MOVED
