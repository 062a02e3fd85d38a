from surefoot.studies.tuning import tune  # noqa: F401  # MOVED
