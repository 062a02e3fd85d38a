from surefoot.compiling import matmul  # noqa: F401  # MOVED
