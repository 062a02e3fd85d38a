from surefoot.runs.user_code import own_path  # noqa: F401  # MOVED
