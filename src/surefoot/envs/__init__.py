"""Batched environments in tensors.

`make` works out what kind of source it was given, `table` says which engines can run that kind, and
`builders` builds the env on the chosen one. `env` has what the envs of all engines share.
"""
