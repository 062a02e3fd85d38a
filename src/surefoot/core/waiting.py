"""Waiting for another process."""

import os
import time
from typing import Any


def spin(poller: Any, seconds: float) -> bool:
    """Look for a message for a while, without sleeping: waking takes as long as a quick step."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        if poller.poll(0):
            return True
        os.sched_yield()
    return False
