"""The `jax` and `warp` engines: Brax, Playground, MJX and MuJoCo Warp under one jitted step.

A `source.Source` is the reset and the step of one slot: `brax_style` for an env object, `task` for
a `Task` on MJX, and `warp` for one on Warp. `tracing` traces a source and finds the state that
matters. `programs` maps that over the slots and adds the rules of an episode. `envs/jax_env.py`
calls those programs.

`check` offers MJX to the check against C MuJoCo, and `to_mujoco` gives a slot as C MuJoCo has it.
"""
