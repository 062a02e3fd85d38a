"""When an agent's functions are compiled, and what they share."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Literal, Protocol

import torch

from surefoot.compiling import cuda_graphs, toolchain
from surefoot.compiling.cpu import matmul
from surefoot.compiling.function import CompiledFunction, History
from surefoot.core import ranks
from surefoot.core.errors import notify
from surefoot.core.tree import Tree

Mode = bool | Literal["auto"]

AUTO_CALLS = 5000
"""`compile="auto"` runs this many calls eagerly, a few seconds' worth, so that short runs never
wait. Counting calls, not time, keeps a resumed run the same as an unbroken one."""
_AHEAD_SHARE = 0.8
"""After this share of those calls, the C++ compiler is already at work."""
_MOST_NAMESAKES = 32


class Settings(Protocol):
    """The part of an agent's config that says when to compile."""

    @property
    def compile(self) -> Mode: ...

    @property
    def compile_after(self) -> int: ...


class Compiler:
    """Runs the functions of one agent, eagerly or as graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.mode: Mode = False
        self.calls, self.seconds, self.audit_seconds = 0, 0.0, 0.0
        self.active = self.busy = self._given_up = False
        self.generates_code = True
        """Else graphs stay as they were traced, which is still worth recording as CUDA graphs."""
        self.histories = collections.defaultdict[str, History](History)
        self._functions: dict[Hashable, CompiledFunction] = {}
        self._names = collections.Counter[str]()
        self._said: set[str] = set()

    @property
    def builds_ahead(self) -> bool:
        """Whether an eager call should have its graph built for later."""
        soon = self.calls > _AHEAD_SHARE * AUTO_CALLS if self.mode == "auto" else self.mode
        return soon and self.device.type == "cpu" and not self._given_up

    def is_about_to_start(self, config: Settings, steps: int) -> bool:
        """Whether the next iteration is the first that may have to wait for a compiler."""
        return self._is_wanted(config, steps) and not self.active

    def prepare(self, config: Settings, steps: int) -> None:
        """Called before each iteration."""
        self.mode = config.compile
        if self.is_about_to_start(config, steps) and (reason := toolchain.obstacle(self.device)):
            self.give_up(reason)
        self.active = self._is_wanted(config, steps)

    def wrap(self, function: Callable[..., Tree], agent: object) -> Callable[..., Tree]:
        own = getattr(function, "__self__", None) is agent
        key = function.__func__ if own else function  # type: ignore[attr-defined]
        if key not in self._functions:
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            if self.calls and self._names[name] >= _MOST_NAMESAKES:
                if self.active:
                    self.say_once(
                        f"running {name} eagerly, which is slower, because it is made anew again "
                        "and again. Call self.compiled once, in build."
                    )
                return function
            self._names[name] += 1
            self._functions[key] = CompiledFunction(
                self, function, f"{name}#{self._names[name]}", own
            )
        return self._functions[key]

    def give_up(self, reason: str) -> None:
        if self.device.type in cuda_graphs.RECORDERS:
            self.say_once(f"using CUDA graphs of PyTorch's own kernels, unfused, because {reason}")
            self.generates_code = False
            return
        notify(f"running eagerly, which is slower, because {reason}")
        self._given_up, self.active = True, False

    def announce(self) -> None:
        if self.generates_code:
            self.say_once("compiling (up to a minute the first time, then cached)")

    def has_built(self) -> None:
        """Only now is a failure of our own kernel news: the toolchain itself works."""
        if self.device.type == "cpu" and self.generates_code and (reason := matmul.failure()):
            self.say_once(f"using PyTorch's matrix product in place of ours, because {reason}")

    def state_dict(self) -> dict[str, Tree]:
        histories = {name: dataclasses.asdict(x) for name, x in self.histories.items()}
        return {"calls": self.calls, "functions": histories}

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        self.calls = state["calls"]
        self.histories.clear()
        self.histories.update({name: History(**x) for name, x in state["functions"].items()})

    def _is_wanted(self, config: Settings, steps: int) -> bool:
        asked = self.calls >= AUTO_CALLS if config.compile == "auto" else config.compile
        return asked and steps >= config.compile_after and not self._given_up

    def say_once(self, message: str) -> None:
        if message not in self._said and ranks.rank() == 0:
            self._said.add(message)
            notify(message)
