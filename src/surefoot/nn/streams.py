"""An agent's own random stream."""

import threading
from typing import Any, Self

import torch

GENERATOR_LOCK = threading.RLock()
"""PyTorch has one set of default generators for all threads, so streams take turns with them."""


class Stream:
    """Within `with stream:`, PyTorch's default generators are this stream's.

    So an algorithm can call `torch.randn` anywhere, compiled or not, and still resume exactly,
    while the user's own random numbers are neither used nor disturbed.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._devices = [torch.device("cpu")] + [device] * (device.type in ("cuda", "mps"))
        self.states = {
            d.type: torch.Generator(d).manual_seed(seed).get_state() for d in self._devices
        }

    @classmethod
    def ahead(cls, device: torch.device) -> Self:
        """A stream of the numbers that the default generators will give next."""
        stream = cls(0, device)
        stream.states = {d.type: _state_of(d) for d in stream._devices}
        return stream

    def __enter__(self) -> None:
        GENERATOR_LOCK.acquire()
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()
        GENERATOR_LOCK.release()

    def _swap(self) -> None:
        for device in self._devices:
            outgoing, (module, where) = _state_of(device), _generator(device)
            module.set_rng_state(self.states[device.type], *where)
            self.states[device.type] = outgoing


def _generator(device: torch.device) -> tuple[Any, tuple[torch.device, ...]]:
    """The module that holds a device's default generator, and the arguments that choose it."""
    return (torch, ()) if device.type == "cpu" else (getattr(torch, device.type), (device,))


def _state_of(device: torch.device) -> torch.Tensor:
    module, where = _generator(device)
    return module.get_rng_state(*where)
