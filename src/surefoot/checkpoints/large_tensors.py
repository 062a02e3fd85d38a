"""A large tensor that stays in its file until it is copied, a piece at a time, to its place."""

import json
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from surefoot.core import tree
from surefoot.core.tree import Tree

PIECE = 2**21
"""The bytes that are read at a time."""

_TYPES = {
    **{f"F{kind.itemsize * 8}": kind for kind in (torch.float16, torch.float32, torch.float64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
}


class OpenFile:
    """A safetensors file, open while a tensor needs it. The library reads only whole tensors, or
    maps the file, and either way holds as much memory as the tensor takes."""

    def __init__(self, path: Path) -> None:
        self.file = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def large_tensors(self, within: str) -> dict[str, "StoredTensor"]:
        """Those whose names contain `within`. The library must have checked the header."""
        size = int.from_bytes(self.file.read(8), "little")
        found = {}
        for name, entry in json.loads(self.file.read(size)).items():
            if within in name and entry["dtype"] in _TYPES:
                start, end = (8 + size + offset for offset in entry["data_offsets"])
                if end - start > PIECE and entry["shape"]:
                    found[name] = StoredTensor(self, start, entry["shape"], _TYPES[entry["dtype"]])
        return found


class StoredTensor:
    """Stands for a tensor in `target.copy_(stored)`. Any other use reads all of it."""

    def __init__(self, source: OpenFile, start: int, shape: list[int], dtype: torch.dtype) -> None:
        self._source, self._start = source, start
        self.shape, self.dtype = torch.Size(shape), dtype

    def __len__(self) -> int:
        return self.shape[0]

    def pieces(self) -> Iterator[Tensor]:
        """Its rows in order, some at a time. Each piece overwrites the one before."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        rows = max(1, PIECE // row_bytes)
        space, file = torch.empty(rows * row_bytes, dtype=torch.uint8), self._source.file
        for first in range(0, len(self), rows):
            piece = space[: (len(self) - first) * row_bytes]
            file.seek(self._start + first * row_bytes)
            if file.readinto(piece.numpy().data) != len(piece):
                raise ValueError("the file was cut short while it was being read")
            yield piece.view(self.dtype).view(-1, *self.shape[1:])

    def read(self) -> Tensor:
        return self._fill(torch.empty(self.shape, dtype=self.dtype))

    def _fill(self, target: Tensor) -> Tensor:
        first = 0
        for piece in self.pieces():
            target[first : first + len(piece)] = piece
            first += len(piece)
        return target

    def __reduce__(self) -> tuple[Callable[[Tensor], Tensor], tuple[Tensor]]:
        return Tensor.detach, (self.read(),)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Tree],
        types: object,
        args: tuple[Tree, ...] = (),
        kwargs: Mapping[str, Tree] | None = None,
    ) -> Tree:
        if function is Tensor.copy_ and args[0].shape == args[1].shape:
            return args[1]._fill(args[0])
        whole = tree.map(lambda x: x.read() if isinstance(x, cls) else x, (args, kwargs or {}))
        return function(*whole[0], **whole[1])
