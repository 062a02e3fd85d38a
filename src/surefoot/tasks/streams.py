from surefoot.tasks.task import SlotRandom  # noqa: F401  # MOVED
