"""The `simd` engine: a `Task` and its physics, compiled with one env in each vector lane.

`physics` compiles the step of a model, and `task` the methods of a task, with `random` for their
draws. `slots` runs both. It has `native` behind it by way of `simulations`, takes its starts from
`spares`, and traces again if `watch` sees a change. `build` makes one, once `check` has passed it.
"""
