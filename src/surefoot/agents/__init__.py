"""`Agent`, and what algorithms share.

Begin at `agent`, which runs the loop. `config` has its settings and `recipe` their tuned values.
`state` is what it keeps between iterations, `attributes` finds and saves what the algorithm keeps,
and `networks` has the rule for modes. `acting`, `evaluation`, `loading` and `warm_start` are what
users do with an agent. `replay` has the buffers, and `off_policy` builds one from a config.
"""
