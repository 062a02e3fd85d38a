"""`Agent`, its training state, and what algorithms share."""
