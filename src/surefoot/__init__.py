"""Surefoot: reinforcement learning in PyTorch, on any simulator and any device.

Names load on first use, so that importing this costs nothing and pulls in no optional package.
"""

import os
from typing import TYPE_CHECKING, Any

from surefoot.core import imports as _imports

__version__ = "0.1.0"

if TYPE_CHECKING:
    from surefoot._public import *  # noqa: F403

# JAX takes three quarters of a GPU at its first operation, which leaves too little for PyTorch.
if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_")) for name in os.environ):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

_SUBMODULES = ("adapters", "bridge", "nn", "testing", "transforms", "tree")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return _imports.load(f"surefoot.{name}")
    if name == "__all__" or not name.startswith("_"):
        public = _imports.load("surefoot._public")
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module 'surefoot' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
