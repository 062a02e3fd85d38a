from surefoot.envs.env import WARNINGS, RootEnv  # noqa: F401  # MOVED
