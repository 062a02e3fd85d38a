"""Importing large packages quickly."""

import gc
import importlib
import sys
from types import ModuleType


def load(name: str) -> ModuleType:
    """Import a module, with the garbage collector held back meanwhile.

    PyTorch, JAX and Brax make a million objects that last. Searching those for garbage again and
    again would take a quarter of the time.
    """
    if name in sys.modules or not gc.isenabled() or gc.get_freeze_count():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()  # there and back moves all objects to the oldest generation, unsearched
        gc.unfreeze()
        gc.enable()
