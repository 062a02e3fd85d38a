"""Has Inductor build C++ code as quickly as it can.

Reading PyTorch's headers is most of the compiler's work on a small graph. The header that Inductor
precompiles leaves out those of the kernels, so each graph would read them again. Ours holds all.
"""

import contextlib
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

_PREFIX = str(Path(__file__).with_name("prefix.h"))


@contextlib.contextmanager
def quickly() -> Iterator[None]:
    """For while a CPU graph is compiled."""
    from torch._inductor import config
    from torch._inductor.codecache import CppWrapperCodeCache

    options = {}
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        options["cpp.vec_isa_ok"] = True  # every compiler there knows AVX, and to try takes seconds
    if hasattr(config.aot_inductor, "enable_line_tables"):  # PyTorch 2.11 writes none
        options["aot_inductor.enable_line_tables"] = False
    header = mock.patch.object(CppWrapperCodeCache, "_get_uncompiled_header", lambda _: _PREFIX)
    with config.patch(options), header:
        yield


def library(source: str) -> Any:
    """C++ code, compiled and loaded. It has a graph's flags, so that one header serves both."""
    from torch._inductor.codecache import CppCodeCache, CppWrapperCodeCache

    with quickly():

        class Cache(CppCodeCache):
            cpp_compile_command_flags = CppWrapperCodeCache.cpp_compile_command_flags
            _get_uncompiled_header = staticmethod(CppWrapperCodeCache._get_uncompiled_header)

        return Cache.load(source)
