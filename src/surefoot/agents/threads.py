from surefoot.agents.resources import threads_for as suited_to  # noqa: F401  # MOVED
