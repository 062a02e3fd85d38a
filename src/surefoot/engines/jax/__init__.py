"""The `jax` engine: Brax, Playground and MJX under one jitted step."""
