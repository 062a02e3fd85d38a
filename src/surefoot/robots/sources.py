from surefoot.robots.shipped import is_available as holds  # noqa: F401  # MOVED
