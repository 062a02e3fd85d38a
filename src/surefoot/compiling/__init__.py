"""Compiling an agent's functions, and holding the result to what eager code would do.

`compiler` chooses between a graph and eager code at each call. `dynamo` has PyTorch capture a
function and guard the Python values that it reads. `graphs` makes a capture ready to run: it is
traced to ATen operations (`tracing`), built or found in the cache (`toolchain`, `inductor`,
`matmul`), and on a GPU recorded (`cuda_graphs`). Now and then `audit` compares a graph with its
function, and `journal` undoes what the two runs wrote.
"""
