"""Carries the Gymnasium ids of the main script to a worker, which does not run that script."""

import contextlib
import pickle
import sys

import cloudpickle
import gymnasium as gym


def to_send(*wanted: str) -> list[bytes]:
    """Those whose entry point is in the script, and those that are `wanted` by name."""
    found = []
    for spec in gym.registry.values():
        module, _, name = str(spec.entry_point).partition(":")
        with contextlib.suppress(Exception):  # what cannot be sent may not be needed
            if module == "__main__":
                found.append(cloudpickle.dumps((spec, {name: vars(sys.modules[module])[name]})))
            elif spec.id in wanted or getattr(spec.entry_point, "__module__", "") == "__main__":
                found.append(cloudpickle.dumps((spec, {})))
    return found


def take_in(sent: list[bytes]) -> None:
    for spec, script in map(pickle.loads, sent):
        gym.registry[spec.id] = spec
        vars(sys.modules["__main__"]).update(script)
