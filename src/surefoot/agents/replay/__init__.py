"""Replay buffers: plain, with each picture kept once, and with goals relabelled in hindsight."""

from surefoot.agents.replay.buffer import ReplayBuffer, Transitions  # noqa: F401  # MOVED
