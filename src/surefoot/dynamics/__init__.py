"""MuJoCo's step as plain arithmetic on one env, which `lanes` traces for one model.

The files are MuJoCo's stages, and `forward` puts them in order: `smooth`, `collision` (with
`primitives`, `box`, `scenery`, `mesh` and `height_field`), `constraint`, `passive`, `actuation` and
`solver` (with `cone` and `contacts`). `step` integrates. `data` holds the results, `fields` and
`sensor` give them as `MjData` has them, and `support` says what is lacking. MuJoCo's manual has the
theory.
"""
