"""An agent's own random stream."""

from typing import Any

import torch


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

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for device in self._devices:
            module: Any = torch if device.type == "cpu" else getattr(torch, device.type)
            where = () if device.type == "cpu" else (device,)
            outgoing = module.get_rng_state(*where)
            module.set_rng_state(self.states[device.type], *where)
            self.states[device.type] = outgoing
