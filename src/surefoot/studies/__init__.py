"""Many runs at once.

`seeds` trains a run for each seed, on a `pool` of processes, each a `worker`. `comparison` sets
groups of runs against each other, by the scores from `judging`. `tuning` runs a `search` over a
`space`, keeps it in a `journal`, and reads its `objective` from evaluations in one `arena`.
"""
