from surefoot.robots.barkour_v0 import Barkour  # noqa: F401  # MOVED
