from surefoot.tasks.model import set_fields as write  # noqa: F401  # MOVED
