"""When an agent's functions are compiled, and when their graphs no longer hold."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from surefoot.compiling import graphs
from surefoot.core import ranks, tree
from surefoot.core.errors import ConfigError, SurefootError, brief, notify
from surefoot.core.tree import Tree

AUTO_CALLS = 5000
"""`compile="auto"` runs this many calls eagerly, a few seconds' worth, so that short runs never
wait. Counting calls, not time, keeps a resumed run the same as an unbroken one."""


class Compiler:
    """Runs the functions of one agent, eagerly or as graphs."""

    def __init__(self, agent: Any, mode: bool | str, device: torch.device) -> None:
        self._agent, self._mode, self._device = agent, mode, device
        self.calls, self.seconds, self.active = 0, 0.0, False
        self._graphs: dict[Any, tuple[graphs.Graph, dict[str, Any]]] = {}
        self._inventory: Any = None

    @property
    def about_to_start(self) -> bool:
        """Whether the next iteration is the first that may have to wait for a compiler."""
        wanted = self.calls >= AUTO_CALLS if self._mode == "auto" else bool(self._mode)
        return wanted and not self.active

    def prepare(self, inventory: Any) -> None:
        """Called before each iteration, with the agent's current tensors."""
        if inventory is not self._inventory:
            self._inventory, self._graphs = inventory, {}
        if self.about_to_start:
            reason = graphs.obstacle(self._device)
            if reason:
                self._give_up(reason)
            self.active = reason is None

    def state_dict(self) -> dict[str, Tree]:
        return {"calls": self.calls}

    def load_state_dict(self, state: dict[str, Tree]) -> None:
        self.calls = state["calls"]

    def wrap(self, fn: Callable[..., Tree]) -> Callable[..., Tree]:
        def call(*args: Any) -> Tree:
            self.calls += 1
            if not self.active:
                return fn(*args)
            leaves = tree.leaves(args)
            shapes = [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves]
            key = (fn, torch.is_grad_enabled(), *shapes)
            try:
                graph, constants = self._graphs.get(key) or self._compile(key, fn, args)
                if not constants.items() <= vars(self._agent).items():
                    raise _stale(fn, constants, vars(self._agent))
            except Exception as error:
                if self._mode == "auto":
                    self._give_up(f"{fn.__name__} cannot be compiled ({brief(error)})")
                    return fn(*args)
                if isinstance(error, SurefootError):
                    raise
                raise ConfigError(
                    f"{fn.__name__} cannot be compiled ({brief(error)}). It must not read a "
                    "tensor's value in Python. Mend it, or set compile=False."
                ) from error
            return graph([x for x in leaves if isinstance(x, Tensor)])

        return call

    def _compile(self, key: Any, fn: Callable[..., Tree], args: Tree) -> Any:
        assert self._inventory is not None
        if not self._graphs and ranks.rank() == 0:
            notify("compiling (up to a minute the first time, then cached)")
        start, before = time.perf_counter(), dict(vars(self._agent))
        try:
            with _numbers_read(self._agent) as constants:
                graph = graphs.Graph(fn, args, self._inventory.tensors, self._device)
            changed = [k for k, v in vars(self._agent).items() if v is not before.get(k)]
        finally:
            vars(self._agent).update(before)
        if changed:
            raise ConfigError(
                f"{fn.__name__} assigns to self.{changed[0]}, which a compiled graph cannot do. "
                "Keep it in a tensor and change that in place, or assign to it outside."
            )
        self.seconds += time.perf_counter() - start
        self._graphs[key] = graph, constants
        return self._graphs[key]

    def _give_up(self, reason: str) -> None:
        notify(f"running eagerly, which is slower, because {reason}")
        self._mode = self.active = False


@contextlib.contextmanager
def _numbers_read(agent: Any) -> Iterator[dict[str, Any]]:
    """Note the agent's Python numbers that are read: a graph holds them as constants."""
    read: dict[str, Any] = {}

    def spy(self: Any, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if self is agent and isinstance(value, (int, float)) and name in vars(agent):
            read.setdefault(name, value)
        return value

    cls: Any = type(agent)
    cls.__getattribute__ = spy
    try:
        yield read
    finally:
        del cls.__getattribute__


def _stale(fn: Callable[..., Tree], constants: dict[str, Any], now: dict[str, Any]) -> ConfigError:
    name = next(name for name, value in constants.items() if now.get(name) != value)
    return ConfigError(
        f"{fn.__name__} reads self.{name}, which has changed since it was compiled as a constant. "
        "Keep it in a tensor, or pass a bool that is worked out from it as an argument."
    )
