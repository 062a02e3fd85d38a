"""MuJoCo's step as plain arithmetic on one env, which `lanes` traces for one model.

The files are MuJoCo's stages, and `forward` puts them in order: `smooth`, `passive`, `actuation`,
`collision` (with `primitives`, `mesh` and `height_field`), `constraint`, `solver` (with `cone` and
`contacts`) and `sensor`. `data` holds their results, `fields` gives those as `MjData` has them, and
`support` says what they cannot do. MuJoCo's manual has the theory, under "Computation".
"""
