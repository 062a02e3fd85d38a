"""Batched environments in tensors: `Env`, `make` and transforms."""
