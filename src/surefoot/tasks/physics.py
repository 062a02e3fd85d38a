from surefoot.tasks.driver import Fields, Substep  # noqa: F401  # MOVED
