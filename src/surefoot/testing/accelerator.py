"""A PyTorch device, written in Python, that is as strict as `cuda` and `mps` together."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = "simulated"
aten = torch.ops.aten

_pending: list[Callable[[], Any]] = []
"""Non-blocking copies that are under way."""

_TAKES_HOST_INDICES = (
    aten.index.Tensor,
    aten.index_put_.default,
    aten.index_put.default,
    aten._index_put_impl_.default,
)


@functools.cache
def simulated_accelerator() -> torch.device:
    """A device with memory of its own, for finding device faults on a machine with no GPU.

    It refuses operations that mix it with the CPU, float64, NumPy and shared memory. A
    non-blocking copy reads its source only at the next synchronisation, and until then its
    destination holds garbage. `torch.simulated.synchronize()` and any blocking copy synchronise.

    Provisional: it rests on a private PyTorch hook, and takes the process's one slot for a custom
    device. Call it before the process's first backward pass.
    """
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME)
    backend = getattr(torch, NAME)  # PyTorch's stand-in for a module such as `torch.cuda`
    backend.synchronize, backend.get_amp_supported_dtype = synchronize, lambda: []
    backend.get_rng_state = lambda device=None: torch.get_rng_state()  # it draws from the CPU's
    backend.set_rng_state = lambda state, device=None: None
    library = backend.library = torch.library.Library("aten", "IMPL")  # which must stay alive
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_out):
        library.impl(op, functools.partial(_dispatch, op), "PrivateUse1")
    # Some of PyTorch's own code copies with Python subclasses switched off.
    library.impl(
        "_copy_from",
        lambda source, to, non_blocking=False: _copy(to, source, non_blocking),
        "PrivateUse1",
    )
    return torch.device(NAME, 0)


class DeviceTensor(Tensor):
    """A tensor on the simulated device. `memory` is a CPU tensor that nothing else can reach."""

    memory: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, memory: Tensor) -> "DeviceTensor":  # noqa: ANN001
        if memory.dtype in (torch.float64, torch.complex128):
            raise TypeError(f"The {NAME} device has no {memory.dtype}. Use float32.")
        tensor = Tensor._make_wrapper_subclass(
            cls,
            memory.shape,
            memory.stride(),
            memory.storage_offset(),
            dtype=memory.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.memory = memory
        return tensor

    def __init__(self, memory: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, *args, **(kwargs or {}))

    # With these two, Module.to swaps a parameter's contents and keeps its identity, as on a GPU.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["memory"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "DeviceTensor":
        return DeviceTensor(inner["memory"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({key: value for key, value in vars(self).items() if key != "memory"})
        return memo.setdefault(id(self), copy)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.cpu()!r} on {self.device}"

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"A tensor on {self.device} cannot become an array. Call .cpu() first.")
        return self.detach().cpu().numpy()

    def share_memory_(self) -> Any:
        raise RuntimeError(f"The {NAME} device has no shared memory.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError(f"The {NAME} device has no shared memory. Move the tensor to the CPU.")


def synchronize(device: Any = None) -> None:
    """Finish the copies that are under way."""
    while _pending:
        _pending.pop(0)()


def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op is aten.copy_.default:
        return _copy(*args, **kwargs)
    target = kwargs.get("device")
    to_host = target is not None and torch.device(target).type == "cpu"
    if op is aten._to_copy.default and (to_host or not isinstance(args[0], DeviceTensor)):
        blank = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        to = blank if to_host else DeviceTensor(blank)
        return _copy(to, args[0], kwargs.get("non_blocking", False))
    if op is aten._local_scalar_dense.default:
        synchronize()

    def unwrap(value: Any) -> Any:
        if isinstance(value, DeviceTensor):
            return value.memory
        indexes = op in _TAKES_HOST_INDICES and isinstance(args[0], DeviceTensor)
        on_host = isinstance(value, Tensor) and value.ndim > 0
        if on_host and not (indexes and value.dtype in (torch.int64, torch.bool)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} found {NAME}:0 and cpu."
            )
        return value

    if op._schema.is_mutable and type(args[0]) is Tensor:
        raise RuntimeError(
            f"Expected all tensors to be on the same device: {op} writes to the cpu."
        )
    inner_args, inner_kwargs = pytree.tree_map(unwrap, (args, kwargs))
    if target is not None:
        inner_kwargs["device"] = "cpu"
    result = op(*inner_args, **inner_kwargs)
    if to_host:  # such as zeros_like(x, device="cpu")
        return result
    resized = args[0] if op is aten.resize_.default else kwargs.get("out")
    if isinstance(resized, DeviceTensor):
        if resized.shape != resized.memory.shape:
            resized.data = DeviceTensor(resized.memory)
        return resized
    wrapped = pytree.tree_map_only(Tensor, DeviceTensor, result)
    if not any(isinstance(value, DeviceTensor) for value in pytree.tree_leaves(args)):
        return wrapped
    return return_and_correct_aliasing(op, args, kwargs, wrapped)


def _copy(to: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    destination, origin = (
        x.memory if isinstance(x, DeviceTensor) else x.detach() for x in (to, source)
    )
    crossing = isinstance(to, DeviceTensor) != isinstance(source, DeviceTensor)
    if crossing and non_blocking:
        garbage = math.nan if to.is_floating_point() else 1 if to.dtype.itemsize < 4 else 1065353217
        destination.fill_(garbage)
        _pending.append(lambda: destination.copy_(origin))
        return to
    if crossing:
        synchronize()
    destination.copy_(origin)
    return to
