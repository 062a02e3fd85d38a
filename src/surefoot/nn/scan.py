from surefoot.nn.normalizer import linear_scan  # noqa: F401  # MOVED
