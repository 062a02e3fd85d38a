from surefoot.checks import comparison, verdicts  # noqa: F401  # MOVED
