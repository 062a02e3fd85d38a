"""Speed beside the peers, and long learning runs."""
