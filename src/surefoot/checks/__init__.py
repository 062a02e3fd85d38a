"""The checks that `make` runs on a user's own model, against C MuJoCo.

`randomization` finds draws that have no effect. `verdicts` holds another `engine` to C MuJoCo: it
keeps what `comparison` finds, which steps that engine beside the `reference`. Both checks put the
model in the same `situations`.
"""
