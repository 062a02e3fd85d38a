"""Takes the ids that a program has registered with Gymnasium to the workers of `parallel`."""

import contextlib
import pickle
import sys
import warnings

import cloudpickle
import gymnasium as gym

from surefoot.engines import members


def pack() -> list[bytes]:
    """Each id's spec, with the part of the main script that its entry point names.

    One that cannot be sent is left out, since it may not be needed.
    """
    packed = []
    for spec in gym.registry.values():
        entry, script = spec.entry_point, {}
        if callable(entry) and not members.is_users(entry):
            continue  # to send it would import its library, which registers it anyway
        with contextlib.suppress(Exception):
            if isinstance(entry, str) and entry.startswith("__main__:"):
                name = entry.partition(":")[2]
                script[name] = getattr(sys.modules["__main__"], name)
            packed.append(cloudpickle.dumps((spec, script)))
    return packed


def unpack(packed: list[bytes]) -> None:
    # A library that a factory imports will register its own ids once more.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for each in packed:
        with contextlib.suppress(Exception):
            spec, script = pickle.loads(each)
            gym.registry[spec.id] = spec
            vars(sys.modules["__main__"]).update(script)
