"""The `parallel` engine: Gymnasium envs in worker processes."""
