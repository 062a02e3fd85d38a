"""The `native` engine: a `Task` in batched NumPy, on `mujoco.batch` and its threads."""
