"""Other libraries' vector envs, as slots of the `batched` engine."""
