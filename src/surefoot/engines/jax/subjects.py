from surefoot.engines.jax.task import task_check as of_task  # noqa: F401  # MOVED
