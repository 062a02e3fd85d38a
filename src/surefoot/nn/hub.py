"""Sums over the processes of one machine, through Unix sockets.

Gloo hands each sum between three threads, which takes as long as a small network's whole update
where a process has one core. Here the calling thread does it all.
"""

import select
import socket
import tempfile

import torch
import torch.distributed as dist
from torch import Tensor

from surefoot.core import ranks, waiting


class Hub:
    """Rank 0 adds the others' tensors to its own, in the order of their ranks, and answers."""

    def __init__(self) -> None:
        self._first = dist.get_rank() == 0
        own = socket.socket(socket.AF_UNIX)
        own.settimeout(ranks.STALL_SECONDS)
        # Not under TMPDIR, which can be longer than a socket's path may be.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            address = [f"{folder}/hub"]
            if self._first:
                own.bind(address[0])
                own.listen(dist.get_world_size())
            dist.broadcast_object_list(address)
            if self._first:
                with own:
                    peers = [own.accept()[0] for _ in range(1, dist.get_world_size())]
                for peer in peers:
                    peer.settimeout(ranks.STALL_SECONDS)
                self._peers = sorted(peers, key=lambda x: int(_receive(x, torch.zeros(1))))
            else:
                own.connect(address[0])
                own.sendall(_bytes(torch.tensor([float(dist.get_rank())])))
                self._peers = [own]

    def sum_(self, x: Tensor) -> None:
        """Replace a contiguous CPU tensor by its sum over all ranks."""
        for peer in self._peers if self._first else ():
            x += _receive(peer, torch.empty_like(x))
        for peer in self._peers:
            peer.sendall(_bytes(x))
        if not self._first:
            _receive(self._peers[0], x)


def _bytes(x: Tensor) -> memoryview:
    return x.view(-1).view(torch.uint8).numpy().data


def _receive(peer: socket.socket, into: Tensor) -> Tensor:
    missing, poller = _bytes(into), select.poll()
    poller.register(peer, select.POLLIN)
    waiting.spin(poller, 0.005)
    while missing:
        if not (count := peer.recv_into(missing)):
            raise ConnectionError("Another rank has ended. Its error is in torchrun's output.")
        missing = missing[count:]
    return into
