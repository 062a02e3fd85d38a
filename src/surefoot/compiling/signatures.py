"""What a graph takes for granted about a call's arguments."""

import dataclasses
import zlib
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, fx

from surefoot.compiling.guards import PLAIN
from surefoot.compiling.journal import memory_of
from surefoot.core.tree import Tree


def signature_of(arguments: Tree) -> tuple[Hashable, list[Tensor]]:
    """All of some arguments but their tensors' values, with PyTorch's modes; and the tensors."""
    tensors: list[Tensor] = []
    return (_structure(arguments, tensors), _modes()), tensors


def _structure(value: Tree, tensors: list[Tensor]) -> tuple[object, ...]:
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.dtype, value.device, value.requires_grad
    if isinstance(value, dict):
        return dict, *value, *[_structure(item, tensors) for item in value.values()]
    if isinstance(value, (tuple, list)):
        return type(value), *[_structure(item, tensors) for item in value]
    if hasattr(type(value), "__dataclass_fields__"):
        fields = [getattr(value, x.name) for x in dataclasses.fields(value)]
        return type(value), _structure(fields, tensors)
    # Another object stands for itself. What is read of it is the guard's to watch.
    return type(value), value if isinstance(value, Hashable) else id(value)


def _modes() -> tuple[Hashable, ...]:
    casts = torch._C._is_any_autocast_enabled() and (
        *map(torch.is_autocast_enabled, ("cpu", "cuda")),
        *map(torch.get_autocast_dtype, ("cpu", "cuda")),
    )
    return torch.is_grad_enabled(), casts, torch.get_default_dtype()


def key_of(traced: fx.GraphModule, examples: Sequence[Tensor]) -> str:
    """Equal for graphs that one kernel serves: their code, constants and inputs' layouts."""
    constants = [(x.tolist(), x.dtype) for x in traced.buffers()]
    memories = [memory_of(x) for x in examples]
    layouts = [
        (x.shape, x.stride(), x.dtype, x.device, x.storage_offset(), memories.index(memory))
        for x, memory in zip(examples, memories, strict=True)
    ]
    return repr((traced.code, constants, layouts))


def digest(signature: Tree) -> str:
    """A checksum that is the same in another process."""
    plain = [x for x in _flat(signature) if isinstance(x, (*PLAIN, torch.dtype))]
    return f"{zlib.crc32(repr(plain).encode()):08x}"


def _flat(value: object) -> list[object]:
    return [x for item in value for x in _flat(item)] if isinstance(value, tuple) else [value]
