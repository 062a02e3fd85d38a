"""The simulators, and the rules of an episode, in arrays.

`episodes` has the rules, and `runner` applies them to the `Slots` of a host engine: `native` for a
`Task`, `serial` and `parallel` for Gymnasium envs, `simulator` for a user's own batch, and `vector`
for other libraries' batches. `jax` applies the rules inside its jit.
"""
