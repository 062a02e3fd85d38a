from surefoot.agents.replay.frames import FrameBuffer  # noqa: F401  # MOVED
