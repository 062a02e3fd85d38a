"""Moved."""  # MOVED
