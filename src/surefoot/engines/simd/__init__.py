"""The `simd` engine: a `Task` and its physics, compiled with one env in each vector lane.

`physics` compiles the step of a model, and `task` the methods of a task. `slots` runs both, with
`native` behind them for all that they cannot do, and `check` holds them to C MuJoCo and to NumPy.
"""
