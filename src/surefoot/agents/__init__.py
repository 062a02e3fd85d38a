"""`Agent`, and what algorithms share.

Begin at `agent`. `building` makes one, `iteration` runs it, and `state` is what it keeps between
iterations. `config` has its settings and `recipe` their tuned values. `watch` finds which are read,
`choices` refuses those without effect, and `reconfigure` changes them. `attributes` finds what the
algorithm keeps, `capture` saves that, and `networks` has the rule for the modes of a user's own.
`acting`, `evaluation`, `loading` and `warm_start` are what users do with an agent. `replay` has the
buffers, and `off_policy` builds one from a config.
"""
