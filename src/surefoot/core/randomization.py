from surefoot.tasks.draws import Offset, Scale, Uniform, as_table, parse  # noqa: F401  # MOVED
