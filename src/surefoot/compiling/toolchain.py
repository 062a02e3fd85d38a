"""Builds graphs into libraries, and keeps those on disk for later processes.

What fails here is never the fault of a user's code. A library is kept as
`DIGEST_OF_ITS_SOURCE/DIGEST_OF_ITS_BYTES`, with the system's suffix for an extension module. So
changed code finds nothing, a damaged file is passed over, and processes that write at once never
write different bytes to one name.
"""

import contextlib
import ctypes
import hashlib
import importlib.machinery
import importlib.util
import operator
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from typing import TypeVar

import torch
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]
from torch import Tensor, fx

from surefoot.compiling import inductor, tracing
from surefoot.compiling.inductor import Kernel
from surefoot.core.errors import brief
from surefoot.core.files import cache_folder, replacing

T = TypeVar("T")

_COMPILERS = {
    "darwin": ("clang++", "run xcode-select --install"),
    "win32": ("cl", "start from the x64 Native Tools prompt of Visual Studio's Build Tools"),
}
_pool = futures.ThreadPoolExecutor(4, "surefoot-compiler")
_building: dict[str, futures.Future[None]] = {}
"""The builds that go on beside the program, by their sources."""


class ToolchainError(Exception):
    """Its text follows "because"."""


def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for this device here, where that shows without trying."""
    if device.type not in ("cpu", "cuda"):
        return f"compiling is not supported on {device.type}"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    usual, cure = _COMPILERS.get(sys.platform, ("g++", "install g++"))
    compiler = os.environ.get("CXX") or usual
    if shutil.which(compiler) is None:
        cure = cure if compiler == usual else f"install {compiler}"
        return f"there is no C++ compiler ({cure}, or name one in CXX)"
    version = [compiler, "/help" if sys.platform == "win32" else "--version"]
    if subprocess.run(version, capture_output=True, start_new_session=True).returncode:
        return f"the C++ compiler {compiler} does not run (install it, or name another in CXX)"
    return None


def try_out(device: torch.device) -> str | None:
    """Compile and run a small graph. Returns why that failed, if it did."""
    if reason := obstacle(device):
        return reason
    x = torch.arange(4.0, device=device)
    try:
        (result,) = build(tracing.trace(lambda x: [x * x + 1], [x]).module, [x], device)(x)
    except ToolchainError as error:
        return str(error)
    return None if result.tolist() == [1, 2, 5, 10] else "a compiled graph gave wrong numbers"


def build(module: fx.GraphModule, examples: Sequence[Tensor], device: torch.device) -> Kernel:
    """Compile a graph, or load it from the cache. No written input may share its memory."""
    options = inductor.options_for(module, device)
    source = source_of(module, examples, options) if device.type == "cpu" else None
    if source in _building:
        futures.wait([_building.pop(source)])  # if that fails, it leaves nothing in the cache
    kept = load(source, inductor.open_extension) if source else None
    if kept is not None:
        return kept
    try:
        kernel, path = _twice(lambda: inductor.compile_graph(module, examples, options))
    except ToolchainError as error:
        if inductor.compiler_output(error.__cause__) is not None:
            raise
        # Inductor's own faults are mostly in joining loops, as for a weight written twice.
        unfused = options | {"max_fusion_size": 1}
        kernel, path = _twice(lambda: inductor.compile_graph(module, examples, unfused))
    if source and path:
        keep(source, path)
    return kernel


def build_ahead(module: fx.GraphModule, examples: Sequence[Tensor]) -> None:
    """Start the C++ compiler on a CPU graph, and return. `build` will find the library."""
    options = inductor.options_for(module, torch.device("cpu"))
    source = source_of(module, examples, options)
    if source is None or source in _building or load(source, inductor.open_extension) is not None:
        return
    if finished := inductor.start_compiling(module, examples, options, _pool):
        _building[source] = _pool.submit(lambda: keep(source, finished()))


def load_library(source: str) -> None:
    """Load C++ code of our own into this process, after building it if it is not in the cache."""
    if load(source, lambda path: ctypes.CDLL(str(path))) is None:
        keep(source, _twice(lambda: inductor.compile_library(source)))


def source_of(module: fx.GraphModule, examples: Sequence[Tensor], options: object) -> str | None:
    """All that decides a graph's code. None if it has an operation whose meaning could change
    while its name does not, as a user's own could."""
    called = {x.target for x in module.graph.nodes if x.op.startswith("call")} - {operator.getitem}
    if any(getattr(op, "namespace", None) not in ("aten", "surefoot") for op in called):
        return None
    constants = [(x.tolist(), x.dtype) for x in module.buffers()]
    layouts = [(x.shape, x.stride(), x.dtype, x.storage_offset()) for x in examples]
    modes = (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        *[getattr(torch.backends.mkldnn, x).fp32_precision for x in ("matmul", "conv")],
        torch.are_deterministic_algorithms_enabled(),
    )
    return repr((module.code, constants, layouts, options, modes))


def load(source: str, open_library: Callable[[Path], T]) -> T | None:
    """What `open_library` makes of the library that was kept for `source`, if there is one."""
    for path in sorted(_folder(source).glob(f"*{_suffix()}")):
        with contextlib.suppress(OSError, ImportError, AttributeError):  # then it is built anew
            if path.stem == _digest(path.read_bytes()):
                return open_library(path)
    return None


def keep(source: str, library: Path) -> None:
    """Put a library into the cache. One that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        content = library.read_bytes()
        with replacing(_folder(source) / f"{_digest(content)}{_suffix()}") as temporary:
            temporary.write_bytes(content)


def _folder(source: str) -> Path:
    """A library is built for one processor, Python, PyTorch and compiler."""
    settings = {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(("TORCHINDUCTOR_", "CXX")) and name != "TORCHINDUCTOR_CACHE_DIR"
    }
    processor = sorted(__cpu_features__.items()), torch.backends.cpu.get_cpu_capability()
    key = source, settings, processor, sys.version, torch.__version__, torch.version.git_version
    return cache_folder() / "libraries" / _digest(repr(key).encode())


def _suffix() -> str:
    """The plainest one that Python loads here: `.so`, or `.pyd` on Windows."""
    return importlib.machinery.EXTENSION_SUFFIXES[-1]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _twice(attempt: Callable[[], T]) -> T:
    """The C++ compiler gets a second try: a signal that the program survives may have ended it."""
    try:
        try:
            return attempt()
        except Exception as error:
            if inductor.compiler_output(error) is None:
                raise
            return attempt()
    except Exception as error:
        raise ToolchainError(_reason(error)) from error


def _reason(error: Exception) -> str:
    if (output := inductor.compiler_output(error)) is None:
        return f"PyTorch's compiler failed ({brief(error)[:200]})"
    lines = sorted(str(output).splitlines(), key=lambda line: "error" not in line)
    said = " ".join(lines[0].rpartition("error:")[2].split())[:200] if lines else "no output"
    return f"the C++ compiler failed ({said}). `surefoot doctor` tries it by itself"
