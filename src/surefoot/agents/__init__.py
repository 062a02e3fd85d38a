"""`Agent`, and what algorithms share.

Begin at `agent`, which runs the loop. `state` holds what it keeps between iterations, and
`attributes` finds and saves what the algorithm keeps. `acting`, `evaluation`, `loading` and
`warm_start` are what users do with an agent, and `replay` has the buffers.
"""
