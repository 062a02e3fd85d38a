"""Runs the C++ compiler beside the program, to fill the cache with graphs that are needed later.

Only the compiler's processes run meanwhile. Inductor's own work stays on the caller's thread, since
it patches PyTorch for all threads.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any
from unittest import mock

from surefoot.compiling.cpu import extensions

OPTIONS = {
    "cpp_cache_precompile_headers": False,  # which Inductor would wait for
    "fx_graph_cache": False,  # which would hand a later build this one's unfinished module
}
"""For Inductor, within `deferring`."""

submit = futures.ThreadPoolExecutor(4, "surefoot-compiler").submit
_building: dict[str, futures.Future[None]] = {}


class _Unfinished:
    """Stands in for the function of a module that is still being built."""

    def __init__(self, finished: Callable[[], Any]) -> None:
        self.finished = finished

    def __call__(self, *args: Any) -> Any:
        return self.finished()(*args)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Within it, Inductor starts the C++ compiler on a graph and does not wait."""
    from torch._inductor.codecache import CppWrapperCodeCache

    def start(*args: Any, **kwargs: Any) -> _Unfinished:
        finished = CppWrapperCodeCache.load_pybinding_async(*args, submit_fn=submit, **kwargs)  # type: ignore[misc]
        return _Unfinished(finished)

    with mock.patch.object(CppWrapperCodeCache, "load_pybinding", start):
        yield


def keep(source: str, entry: object) -> None:
    """Put a module from `deferring` into the cache, once it is built."""
    if isinstance(entry, _Unfinished):
        _building[source] = submit(lambda: extensions.keep(source, entry.finished()))


def is_building(source: str) -> bool:
    return source in _building and not _building[source].done()


def wait_for(source: str) -> None:
    """Until its build has ended, if there is one. A failed build leaves nothing in the cache."""
    if source in _building:
        futures.wait([_building.pop(source)])
