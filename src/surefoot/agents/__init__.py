"""`Agent`, and what algorithms share.

Begin at `agent`, whose loop runs an `iteration` at a time. `config` has its settings, `recipe`
their tuned values, and `reconfigure` gives effect to changes. `state` is what it keeps between
iterations, `attributes` finds and saves what the algorithm keeps, and `networks` has the rule for
modes. `acting`, `evaluation`, `staging`, `loading` and `warm_start` are what users do with an
agent. `replay` has the buffers, and `off_policy` builds one from a config. `demonstrations` holds
recorded steps, and `demonstrated` is the base of the agents that take them.
"""
