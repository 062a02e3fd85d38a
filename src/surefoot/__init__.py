"""Surefoot: reinforcement learning in PyTorch, on any simulator and any device.

The public interface is the names of `__init__.pyi`, and the `__all__` of the submodules among them.
All else is private. Names load on first use, so importing this pulls in no large package.
"""

import os

import lazy_loader

__version__ = "0.1.0"

# JAX takes three quarters of a GPU at its first operation, which leaves too little for PyTorch.
if not any(name.startswith(("XLA_PYTHON_CLIENT_", "XLA_CLIENT_MEM_")) for name in os.environ):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
