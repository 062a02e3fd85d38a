from surefoot.engines.jax.task import TaskSource  # noqa: F401  # MOVED
