"""Inductor, and the C++ compiler behind it. What fails here is never the fault of a user's code."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor, fx

from surefoot.compiling import tracing
from surefoot.compiling.cpu import background, extensions
from surefoot.compiling.cpu.extensions import Kernel
from surefoot.core import machine
from surefoot.core.errors import brief, hushed

T = TypeVar("T")

_COMPILERS = {
    "darwin": ("clang++", "run xcode-select --install"),
    "win32": ("cl", "start from the x64 Native Tools prompt of Visual Studio's Build Tools"),
}
UNPROBED = (
    {"cpp.vec_isa_ok": True} if (sys.platform, platform.machine()) == ("linux", "x86_64") else {}
)
"""Spares the seconds in which Inductor tries whether the compiler knows AVX, as all there do."""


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


def build(
    traced: fx.GraphModule, examples: Sequence[Tensor], device: torch.device, draws: bool = False
) -> Kernel:
    """Compile a graph. With `draws`, it has random operations, which must stay in their order."""
    inputs, options = [x.detach() for x in examples], _options(device, draws)
    source = extensions.source_of(traced, inputs, options) if device.type == "cpu" else None
    if source:
        background.wait_for(source)
        if kept := extensions.load(source):
            return kept
    if machine.cores() < machine.visible_cores():
        options["compile_threads"] = machine.cores()

    def attempt(**more: object) -> Kernel:
        return twice(lambda: _compile(traced, inputs, options | more, source))

    with torch.no_grad(), hushed("torch.utils.cpp_extension"):
        try:
            return attempt()
        except ToolchainError as error:
            if _compiler_output(error.__cause__) is not None:
                raise
            # Inductor's own faults are mostly in joining loops, as for a weight written twice.
            return attempt(max_fusion_size=1)


def build_ahead(traced: fx.GraphModule, examples: Sequence[Tensor], draws: bool) -> None:
    """Generate a CPU graph's code and start the C++ compiler on it, for `build` to find."""
    inputs, options = [x.detach() for x in examples], _options(torch.device("cpu"), draws)
    source = extensions.source_of(traced, inputs, options)
    if source is None or background.is_building(source) or extensions.load(source):
        return
    from torch._inductor.compile_fx import compile_fx

    finder = extensions.Finder(traced)
    with torch.no_grad(), hushed("torch.utils.cpp_extension"), background.deferring():
        wrapped = cast(Kernel, compile_fx(traced, [*inputs], finder, options | background.OPTIONS))
    background.keep(source, finder.entry(wrapped, inputs))


def _options(device: torch.device, draws: bool) -> dict[str, object]:
    options: dict[str, object] = {}
    if device.type == "cpu":
        options |= {"cpp_wrapper": True, "size_asserts": False, "cpp.use_decompose_tanh": True}
        options |= UNPROBED
    if draws:
        options |= {"fallback_random": True, "reorder_for_locality": False}
    return options


def _compile(
    traced: fx.GraphModule, inputs: list[Tensor], options: dict[str, object], source: str | None
) -> Kernel:
    from torch._inductor.compile_fx import compile_fx

    finder = extensions.Finder(traced)
    wrapped = cast(Kernel, compile_fx(traced, [*inputs], finder, options))
    return finder.bare(wrapped, inputs, source) if source else wrapped


def twice(attempt: Callable[[], T]) -> T:
    """The C++ compiler gets a second try: a signal that the program survives may have ended it."""
    try:
        try:
            return attempt()
        except Exception as error:
            if _compiler_output(error) is None:
                raise
            return attempt()
    except Exception as error:
        raise ToolchainError(_reason(error)) from error


def try_out(device: torch.device) -> str | None:
    """Compile and run a small graph. Returns why that failed, if it did."""
    if reason := obstacle(device):
        return reason
    x = torch.arange(4.0, device=device)
    try:
        (result,) = build(tracing.trace(lambda x: [x * x + 1], [x]), [x], device)(x)
    except ToolchainError as error:
        return str(error)
    return None if result.tolist() == [1, 2, 5, 10] else "a compiled graph gave wrong numbers"


def _compiler_output(error: BaseException | None) -> str | None:
    """What the C++ compiler printed, if it is what failed."""
    return getattr(getattr(error, "inner_exception", error), "output", None)


def _reason(error: Exception) -> str:
    if (output := _compiler_output(error)) is None:
        return f"PyTorch's compiler failed ({brief(error)[:200]})"
    lines = sorted(str(output).splitlines(), key=lambda line: "error" not in line)
    said = " ".join(lines[0].rpartition("error:")[2].split())[:200] if lines else "no output"
    return f"the C++ compiler failed ({said}). `surefoot doctor` tries it by itself"
