"""A faster matrix product for compiled graphs on AMD processors.

There PyTorch's MKL keeps to AVX2, and takes up to six times too long on the narrow products of a
network's first and last layers. oneDNN's cost a call is as large as a small product. Everywhere
else PyTorch's own product is used.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surefoot.compiling import toolchain
from surefoot.compiling.tracing import Replacements

aten = torch.ops.aten

torch.library.define(
    "surefoot::matmul", "(Tensor a, Tensor b) -> Tensor", tags=[torch.Tag.flexible_layout]
)
torch.library.register_fake("surefoot::matmul", lambda a, b: a.new_empty(*a.shape[:2], b.shape[2]))


def replacements() -> Replacements:
    """What to trace in place of PyTorch's products. Empty where those are as fast."""
    if not _applies() or failure():
        return {}
    return {aten.mm.default: _product, aten.bmm.default: _product, aten.addmm.default: _affine}


@functools.cache
def failure() -> str | None:
    """Builds the kernel where it applies, and returns why that failed, if it did."""
    if not _applies():
        return None
    try:
        toolchain.load_library(Path(__file__).with_suffix(".cpp").read_text())
    except toolchain.ToolchainError as error:
        return str(error)
    return None


def _product(a: Tensor, b: Tensor) -> Any:
    if a.dtype != torch.float32 or not (a.numel() and b.numel()):
        return NotImplemented
    matmul = torch.ops.surefoot.matmul
    return matmul(a, b) if a.ndim == 3 else matmul(a[None], b[None])[0]


def _affine(bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _product(a, b)
    return product if product is NotImplemented else product + bias


@functools.cache
def _applies() -> bool:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        with open("/proc/cpuinfo") as file:
            return "AuthenticAMD" in file.read(256)
    except OSError:
        return False
