"""`Agent`, and what algorithms share.

Begin at `agent`, which runs the loop. `config` has its settings, `state` what it keeps between
iterations, and `attributes` finds and saves what the algorithm keeps. `acting`, `evaluation`,
`loading` and `warm_start` are what users do with an agent. `replay` has the buffers, and
`off_policy` builds one from a config.
"""
