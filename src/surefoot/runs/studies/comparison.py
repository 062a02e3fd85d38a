from surefoot.studies.comparison import Comparison, compare  # noqa: F401  # MOVED
