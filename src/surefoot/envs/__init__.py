"""Batched environments in tensors.

`make` works out what kind of source it was given, and `table` chooses an engine for it and builds
the env. `env` has what the envs of all engines share. `catalog` and `upstream` know tasks by name.
`factories` makes those that are stepped one by one, with `given` for a user's object, `masking` for
legal actions, and `games` and `groups` for many agents.
`world` and `trials` know an env by its content, and `description` is what a checkpoint keeps.
"""
