from surefoot.tasks.task import Mirror, Reflection, Reflections  # noqa: F401  # MOVED
