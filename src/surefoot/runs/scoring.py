from surefoot.runs.evaluation import SCORE  # noqa: F401  # MOVED
