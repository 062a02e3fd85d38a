"""A stand-in for CUDA graphs that keeps their rules on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from surefoot.compiling.journal import Journal, memory_of


def pinned(values):
    """The same memory, whatever later becomes of the tensors, with no tie to their versions."""
    return tree_map_only(torch.Tensor, lambda x: x.data, values)


def waits_for_the_host(op, args):
    if "index" in op.__name__ and isinstance(args[1], list | tuple):
        masked = any(x is not None and x.dtype == torch.bool for x in args[1])
        return masked and (op is torch.ops.aten.index.Tensor or args[2].ndim > 0)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


class NoHostReads(TorchDispatchMode):
    """Raises at each operation for which a GPU would make the host wait."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if waits_for_the_host(op, args):
            raise RuntimeError(f"{op} makes the host wait for the device")
        return op(*args, **(kwargs or {}))


class NoPythonReads(torch.overrides.TorchFunctionMode):
    """On a CPU these reach a tensor's memory through no operation."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "__array__", "cpu"):
            raise RuntimeError(f"{function.__name__} makes the host wait for the device")
        return function(*args, **(kwargs or {}))


class _Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(isinstance(x, torch.Generator) for x in tree_leaves((args, kwargs))):
            raise RuntimeError("only the default generator can be captured")
        inputs = pinned((args, kwargs))
        result = op(*args, **kwargs)
        given = {memory_of(x) for x in tree_leaves(inputs) if torch.is_tensor(x)}
        made = [
            (index, x.data)
            for index, x in enumerate(tree_leaves(result))
            if torch.is_tensor(x) and memory_of(x) not in given
        ]
        if made or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags):
            self.kernels.append((op, inputs, made))
        return result


class StrictCapture:
    """A `cuda_graphs.Recording`. Capturing has no effect and leaves garbage in the outputs."""

    replays = 0

    def __init__(self, run, device):
        journal, listing, random = Journal(), _Listing(), torch.get_rng_state()
        try:
            with journal, listing, NoHostReads(), NoPythonReads():
                self.outputs = run()
        finally:
            journal.undo()
            torch.set_rng_state(random)
        self._kernels = listing.kernels
        for _, _, made in self._kernels:
            for _, x in made:
                x.fill_(torch.nan if x.is_floating_point() else 1)

    @torch.no_grad()
    def replay(self):
        type(self).replays += 1
        for op, (args, kwargs), made in self._kernels:
            results = tree_leaves(op(*args, **kwargs))
            for index, place in made:
                place.copy_(results[index])
