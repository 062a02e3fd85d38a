from surefoot.engines.jax.warp import WarpTaskSource  # noqa: F401  # MOVED
