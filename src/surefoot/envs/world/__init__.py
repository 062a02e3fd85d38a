"""What an env is, by content and behaviour and not by name, so that a run can tell when it changes.

`parts` has the record itself. `model`, `code`, `files` and `reader` fill it from a MuJoCo model, a
function, a path and any object. `record` puts those together, and `trial` steps a copy of the env.

Workers of `parallel` run all this, so it imports no PyTorch.
"""
