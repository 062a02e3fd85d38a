from surefoot.agents.replay.hindsight import HindsightBuffer  # noqa: F401  # MOVED
