"""Gymnasium envs, one a slot: `serial` steps them here, and `pool` in `worker` processes."""
