"""Tasks: MuJoCo problems written as batched array code."""
