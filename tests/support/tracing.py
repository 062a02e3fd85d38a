"""Runs a function of traced arrays as a kernel."""

import numpy as np

from surefoot.lanes.arrays import Namespace, Traced, scalars
from surefoot.lanes.kernel import Blocks, Kernel, Layout, Plan
from surefoot.lanes.program import Program


def compiled(function, *arrays):
    """`function(program, *rows)` for each slot, as (its results, the slots where it gave up)."""
    program, layout, size = Program(), Layout("state"), len(arrays[0])
    given = {f"in {k}": np.asarray(x) for k, x in enumerate(arrays)}
    for name, array in given.items():
        layout.declare(name, array[0])
    results = function(program, *[layout.load(program, name) for name in given])
    for k, (values, dtype) in enumerate(results):
        layout.declare(f"out {k}", np.zeros(np.shape(values), dtype))
        layout.store(program, f"out {k}", values)
    state = Blocks(layout, size)
    state.write(given)
    gave_up = Plan([Kernel(program)], state, state, 1).run(np.arange(size))
    return [*state.read(f"out {k}" for k in range(len(results))).values()], gave_up


def as_numpy(function, *arrays):
    """`function(xp, *batches)` gives a list of batches. This gives them from a kernel."""
    dtypes = []

    def on_rows(program, *rows):
        batches = [Traced(row[None], x.dtype) for row, x in zip(rows, arrays, strict=True)]
        results = function(Namespace(), *batches)
        dtypes.extend(x.dtype for x in results)
        return [(scalars(x, x.dtype)[0], x.dtype) for x in results]

    results, gave_up = compiled(on_rows, *arrays)
    return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)], gave_up
