"""The checks that `make` runs on a user's own model, against C MuJoCo.

`randomization` finds draws that have no effect. `comparison` holds another engine to C MuJoCo, and
`verdicts` keeps what it finds. Both checks put the model in the same `situations`.
"""
