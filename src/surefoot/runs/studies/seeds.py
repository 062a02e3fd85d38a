from surefoot.studies.seeds import read_seeds, train_seeds  # noqa: F401  # MOVED
