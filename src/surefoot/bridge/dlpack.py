"""Arrays across the border between PyTorch and JAX, one at a time or packed together.

DLPack shares memory, and JAX runs asynchronously, wants aligned row-major buffers, and narrows
64-bit types without a word. So nothing is handed over but a fresh copy made for the purpose.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from surefoot.bridge import host
from surefoot.core.errors import ConfigError, DeviceError

_NARROWER = {
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
}

_in_flight = collections.deque[tuple[Callable[[], bool], Any]]()
"""GPU buffers that a copy on the other framework's stream may still be reading. Each allocator
knows only its own streams, and would reuse the memory as soon as the last reference went."""
_lock = threading.Lock()


def stage(tensor: Tensor) -> Tensor:
    """The buffer to hand over: new, aligned, row-major, and of a type that JAX keeps."""
    tensor = tensor.detach()
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.contiguous().cpu()
    x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    dtype = tensor.dtype if x64 else _NARROWER.get(tensor.dtype, tensor.dtype)
    staged = torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
    narrowed_integers = dtype != tensor.dtype and not (dtype.is_floating_point or dtype.is_complex)
    if narrowed_integers and not torch.equal(staged.to(tensor.dtype), tensor):
        raise ConfigError(
            f"A {tensor.dtype} tensor holds a value that does not fit in JAX's {dtype}. Use "
            'smaller values, or call jax.config.update("jax_enable_x64", True).'
        )
    return staged


def to_jax(leaf: Any) -> Any:
    """A tensor or NumPy array as a JAX array. Anything else is returned as it is."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        leaf = _from_host(np.asarray(leaf))
    if not isinstance(leaf, Tensor):
        return leaf
    staged = stage(leaf)
    if staged.is_cpu:
        return jax.dlpack.from_dlpack(staged)
    if jax_device(staged.device) is None:
        raise DeviceError(
            f"This tensor is on {staged.device}, which JAX cannot use. Install its CUDA plugin "
            '(pip install "jax[cuda13]"), or move the tensor to the CPU first.'
        )
    with torch.cuda.device(staged.device):
        owned: Any = jnp.copy(jax.dlpack.from_dlpack(staged))
    _keep_alive(staged, until=lambda: owned.is_deleted() or owned.is_ready())
    return owned


def to_torch(leaf: Any, device: torch.device | None = None) -> Any:
    """A JAX or NumPy array as a new tensor. Anything else is returned as it is."""
    if not isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise ConfigError("A typed PRNG key cannot be a tensor. Pass jax.random.key_data(key).")
    if leaf.dtype == jax.dtypes.float0:  # the gradient of an integer
        leaf = np.zeros(leaf.shape, np.float32)
    on_gpu = isinstance(leaf, jax.Array) and torch_device(leaf).type == "cuda"
    if on_gpu and (device is None or device.type == "cuda"):
        with torch.cuda.device(torch_device(leaf)):
            shared = torch.from_dlpack(leaf)
            tensor = shared.clone(memory_format=torch.contiguous_format)
            _keep_alive(shared, until=torch.cuda.current_stream().record_event().query)
    else:
        tensor = _from_host(np.asarray(leaf))
    if device is None or tensor.device == device:
        return tensor
    return host.to_tensor(tensor, device) if tensor.dtype == torch.float64 else tensor.to(device)


@jax.tree_util.register_pytree_node_class
class Packed:
    """A pytree with its arrays joined. Each array that enters or leaves a program costs time."""

    def __init__(self, buffers: dict[str, jax.Array], layout: Any) -> None:
        self._buffers, self._layout = buffers, layout

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        ends, places = collections.Counter[str](), []
        for leaf in leaves:
            kind = leaf.dtype.name
            places.append((kind, leaf.shape, (ends[kind], ends[kind] + leaf.size)))
            ends[kind] += leaf.size
        buffers = {
            kind: jnp.concatenate([leaf.ravel() for leaf in leaves if leaf.dtype.name == kind])
            for kind in ends
        }
        return cls(buffers, (structure, tuple(places)))

    def unpacked(self) -> Any:
        """The pytree again, within a jitted function."""
        structure, leaves = self._layout
        return structure.unflatten(
            [self._buffers[kind][slice(*span)].reshape(shape) for kind, shape, span in leaves]
        )

    def to_tensors(self, device: torch.device) -> Any:
        """The pytree, with a tensor of its own for each array."""
        return self._on_host() if device.type == "cpu" else self._on_device(device)

    def _on_host(self) -> Any:
        """All but the copying is done while JAX still computes, and in NumPy, which is quicker."""
        structure, leaves = self._layout
        arrays = [np.empty(shape, kind) for kind, shape, _ in leaves]
        result = structure.unflatten([torch.from_numpy(array) for array in arrays])
        targets = [array.ravel() for array in arrays]
        buffers = {kind: np.asarray(buffer) for kind, buffer in self._buffers.items()}
        for target, (kind, _, (start, end)) in zip(targets, leaves, strict=True):
            target[:] = buffers[kind][start:end]
        return result

    def _on_device(self, device: torch.device) -> Any:
        structure, leaves = self._layout
        parts = {}
        for kind, buffer in self._buffers.items():
            sizes = [end - start for name, _, (start, end) in leaves if name == kind]
            parts[kind] = iter(
                torch.ops.aten.split_with_sizes_copy(to_torch(buffer, device), sizes)
            )
        # In place, since a view could not be written to once it has a gradient function.
        return structure.unflatten([next(parts[kind]).resize_(shape) for kind, shape, _ in leaves])

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._buffers,), self._layout

    @classmethod
    def tree_unflatten(cls, layout: Any, children: Any) -> "Packed":
        return cls(children[0], layout)


def torch_device(where: Any) -> torch.device:
    """PyTorch's name for a JAX device, or an array's. The CPU, if PyTorch cannot reach it."""
    devices = where.devices() if isinstance(where, jax.Array) else {where}
    device = next(iter(devices))
    if len(devices) == 1 and device.platform in ("gpu", "cuda") and torch.cuda.is_available():
        return torch.device("cuda", device.local_hardware_id)
    return host.CPU


@functools.cache
def jax_device(device: torch.device) -> Any:
    """JAX's name for a CUDA device, or None if it has none."""
    with contextlib.suppress(RuntimeError):
        return next(
            (d for d in jax.local_devices(backend="gpu") if torch_device(d) == device), None
        )
    return None


def _from_host(array: np.ndarray) -> Tensor:
    copy = np.array(array, np.dtype(array.dtype.type), order="C")  # in this machine's byte order
    if copy.dtype.isbuiltin == 1:
        return torch.from_numpy(copy)
    # bfloat16 and the 8-bit floats, which NumPy only knows as extensions
    bits = torch.from_numpy(copy.view(f"i{copy.dtype.itemsize}"))
    return bits.view(getattr(torch, copy.dtype.name))


def _keep_alive(buffer: Any, until: Callable[[], bool]) -> None:
    with _lock:
        while _in_flight and _in_flight[0][0]():
            _in_flight.popleft()
        _in_flight.append((until, buffer))
