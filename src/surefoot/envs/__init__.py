"""Batched environments in tensors.

`make` works out what kind of source it was given, and `table` chooses an engine for it and builds
the env. `env` has what the envs of all engines share. `catalog` and `upstream` know tasks by name.
`world` and `trials` know an env by its content, and `description` is what a checkpoint keeps.
"""
