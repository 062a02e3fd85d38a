"""Chooses between a graph and eager code, for each call of an agent's compiled functions."""

import collections
import contextlib
import dataclasses
import functools
import time
import types
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from surefoot.compiling import audit, cuda_graphs, dynamo, matmul, toolchain
from surefoot.compiling.dynamo import Call, Capture, Captures, ChangesPython, NotCaptured
from surefoot.compiling.graphs import Graph
from surefoot.compiling.toolchain import ToolchainError
from surefoot.compiling.tracing import Refusal
from surefoot.core import garbage, machine, signals
from surefoot.core.errors import ConfigError, brief, notify
from surefoot.core.tree import Tree

Mode = bool | Literal["auto"]

_UPDATE_WORK = 10
"""A call is one unit of work, or so many if gradients are on, as a graph then saves more."""
AUTO_WORK = 400_000
"""`compile="auto"` needs so much work ahead, in which PPO wins back a cold compile threefold.
Counting work, not time, keeps a resumed run the same as an unbroken one."""
AUTO_WARM_UP = 5000
"""It still does this much eagerly, and the C++ compiler starts halfway through."""
_MOST_BUILT_AHEAD = 3
_MOST_VALUES = 4
"""A function gets graphs for so many sets of the Python values that it reads."""
_MOST_KINDS = 32
"""A function gets graphs for so many kinds of arguments, and so many functions may share a name."""
_MOST_REPEATS = 16
"""A function may be captured so many times for values that look like an earlier capture's."""


class Settings(Protocol):
    """The part of an agent's config that says when to compile."""

    @property
    def compile(self) -> Mode: ...

    @property
    def compile_after(self) -> int: ...


@dataclasses.dataclass
class History:
    """What decides whether a function still gets graphs. It is saved, so resuming is exact."""

    digests: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """For each kind of arguments, checksums of the sets of values that it was compiled for."""
    unfit: str | None = None
    """Why it runs eagerly for good, if it does."""

    def add(self, capture: Capture, previous: Capture | None) -> None:
        """Note a capture, and refuse it if compiling again and again does not pay."""
        arguments = {k: x for k, x in capture.assumed.items() if dynamo.is_argument(k)}
        values = {k: x for k, x in capture.assumed.items() if k not in arguments}
        digests = self.digests.setdefault(f"{_digest(arguments):08x}", [])
        if _digest(values) not in digests:
            digests.append(_digest(values))
        if len(self.digests) > _MOST_KINDS:
            raise Refusal(
                "its arguments keep changing in shape or in Python values",
                "Pass numbers that change as tensors, and keep to a few shapes",
            )
        if len(digests) > _MOST_VALUES:
            before = previous.assumed if previous else {}
            changed = (name for name, x in values.items() if before.get(name, x) != x)
            raise _keeps_changing(next(changed, "a Python value"))


class Compiler:
    """Runs the functions of one agent, eagerly or as graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.mode: Mode = False
        self.work = self._work_weighed = self._warm_up = 0
        self.seconds_spent = {"compiling": 0.0, "auditing": 0.0}
        self.active = self._given_up = False
        self.busy = False
        """Whether a function is being compiled or audited, so that its calls do not count."""
        self.generates_code = True
        """If not, graphs stay as they were traced, and are still worth recording as CUDA graphs."""
        self.histories = collections.defaultdict[str, History](History)
        self._functions: dict[Hashable, CompiledFunction] = {}
        self._names = collections.Counter[str]()
        self._said: set[str] = set()

    def wrap(self, function: Callable[..., Tree], agent: object) -> Callable[..., Tree]:
        own = getattr(function, "__self__", None) is agent
        key = function.__func__ if own else function  # type: ignore[attr-defined]
        if key not in self._functions:
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            if self.work and self._names[name] >= _MOST_KINDS:
                if self.active:
                    cause = "it is made anew again and again. Call self.compiled once, in build."
                    self.say_once(f"running {name} eagerly, which is slower, because {cause}")
                return function
            self._names[name] += 1
            self._functions[key] = CompiledFunction(
                self, f"{name}#{self._names[name]}", key, agent if own else None
            )
        return self._functions[key]

    def prepare(self, config: Settings, steps: int) -> None:
        """Called before each iteration."""
        self.mode = config.compile
        if self.is_about_to_start(config, steps):
            with self.working():
                if reason := toolchain.obstacle(self.device):
                    self.do_without_toolchain(reason)
                if not self._given_up and (reason := dynamo.obstacle()):
                    self._give_up(reason)
        self.active = self._is_wanted(config, steps)

    def weigh(self, iterations_left: float) -> None:
        """Called after each iteration, which counts as warm-up if enough like it are to come."""
        latest, self._work_weighed = self.work - self._work_weighed, self.work
        if latest * iterations_left >= AUTO_WORK or 2 * self._warm_up >= AUTO_WARM_UP:
            self._warm_up += latest

    def is_about_to_start(self, config: Settings, steps: int) -> bool:
        """Whether the next iteration is the first that may have to wait for a compiler."""
        return self._is_wanted(config, steps) and not self.active

    @property
    def builds_ahead(self) -> bool:
        """Whether an eager call should have its graph built for later."""
        soon = 2 * self._warm_up >= AUTO_WARM_UP if self.mode == "auto" else self.mode
        return soon and self.device.type == "cpu" and not self._given_up

    @property
    def seconds(self) -> float:
        return self.seconds_spent["compiling"]

    @contextlib.contextmanager
    def working(self, job: str = "compiling") -> Iterator[None]:
        self.busy, start = True, time.perf_counter()
        try:
            with garbage.seldom_collected():
                yield
        finally:
            self.busy = False
            self.seconds_spent[job] += time.perf_counter() - start

    def do_without_toolchain(self, reason: str) -> None:
        if self.device.type in cuda_graphs.RECORDERS:
            self.say_once(f"using CUDA graphs of PyTorch's own kernels, unfused, because {reason}")
            self.generates_code = False
        else:
            self._give_up(reason)

    def announce(self) -> None:
        if self.generates_code:
            self.say_once("compiling (up to a minute the first time, then cached)")

    def say_once(self, message: str) -> None:
        if message not in self._said and machine.rank() == 0:
            self._said.add(message)
            notify(message)

    def state_dict(self) -> dict[str, Tree]:
        histories = {name: dataclasses.asdict(x) for name, x in self.histories.items()}
        return {"calls": self._warm_up, "functions": histories}

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        self._warm_up = state["calls"]
        self.histories.clear()
        for name, saved in state["functions"].items():
            self.histories[name] = History(saved["digests"], saved["unfit"])

    def _is_wanted(self, config: Settings, steps: int) -> bool:
        asked = self._warm_up >= AUTO_WARM_UP if config.compile == "auto" else config.compile
        return asked and steps >= config.compile_after and not self._given_up

    def _give_up(self, reason: str) -> None:
        notify(f"running eagerly, which is slower, because {reason}")
        self._given_up, self.active = True, False


class _NotReady(Exception):
    """A call's graph must be built or audited first. Nothing has run."""


class CompiledFunction:
    """What `Agent.compiled` returns. With an `agent`, `function` is a method of its class."""

    def __init__(
        self, compiler: Compiler, name: str, function: Callable[..., Tree], agent: object
    ) -> None:
        self._compiler, self._name, self._function = compiler, name, function
        self._label = name.partition("#")[0]
        # Weak, so that a dropped agent and its replay buffer need no garbage collector.
        self._agent = None if agent is None else weakref.ref(agent)
        self._graphs: dict[Capture, Graph] = {}
        self._times_captured, self._builds_ahead_left = 0, _MOST_BUILT_AHEAD

    @property
    def __wrapped__(self) -> Callable[..., Tree]:
        if self._agent is None:
            return self._function
        return types.MethodType(self._function, self._agent())

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of an agent compiles for itself."""
        agent = None if self._agent is None else self._agent()
        return type(self), (self._compiler, self._name, self._function, agent)

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        if torch.compiler.is_dynamo_compiling() or self._compiler.busy:  # within another function
            owner = () if self._agent is None else (self._agent(),)
            return self._function(*owner, *args, **kwargs)
        compiler, call = self._compiler, Call(self.__wrapped__, args, kwargs)
        compiler.work += _UPDATE_WORK if torch.is_grad_enabled() else 1
        if not compiler.active:
            if self._builds_ahead_left and compiler.builds_ahead:
                self._build_ahead(call)
            return call.eagerly()
        if unfit := compiler.histories[self._name].unfit:
            self._say_eager(unfit)
            return call.eagerly()
        try:
            return self._captures.run(call, self._run_graph)
        except (NotCaptured, _NotReady, Refusal):
            pass
        return self._prepare_and_run(call)

    @functools.cached_property
    def _captures(self) -> Captures:
        """Made late, since it imports Dynamo."""
        return Captures()

    def _run_graph(self, capture: Capture, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        graph = self._graphs.get(capture)
        if graph is None or graph.calls >= graph.audit_at:
            raise _NotReady
        graph.check(inputs)
        graph.calls += 1
        return graph.run(inputs, graph.fastest)

    def _prepare_and_run(self, call: Call) -> Tree:
        compiler = self._compiler
        try:
            self._prepare(call)
        except ToolchainError as error:
            compiler.do_without_toolchain(str(error))
            return self._prepare_and_run(call) if compiler.active else call.eagerly()
        except Refusal as refusal:
            reason, may_be_setting_up = str(refusal), isinstance(refusal, ChangesPython)
        else:
            return self._captures.run(call, self._run_graph)
        result = call.eagerly()  # if this raises, the fault was the call's and not the function's
        if may_be_setting_up and self._can_capture(call):
            compiler.say_once(f"ran {self._label} eagerly for one call, because {reason}")
        else:
            compiler.histories[self._name].unfit = reason
            self._say_eager(reason)
            self._graphs.clear()
        return result

    def _prepare(self, call: Call) -> None:
        """See that the call has a graph, and audit that if an audit is due."""
        while (found := self._captures.find(call)) is None or found[0] not in self._graphs:
            with self._compiler.working(), signals.long_wait():
                found = found or self._capture(call)
                self._graphs[found[0]] = self._compile(*found)
        capture, inputs = found
        graph = self._graphs[capture]
        graph.check(inputs)
        if graph.calls >= graph.audit_at:
            self._audit(call, graph, inputs)

    def _capture(self, call: Call) -> tuple[Capture, Sequence[Tensor]]:
        self._times_captured += 1
        digests = self._compiler.histories[self._name].digests
        if self._times_captured > _MOST_REPEATS + sum(map(len, digests.values())):
            raise _keeps_changing("an object")
        return self._captures.add(call)

    def _can_capture(self, call: Call) -> bool:
        with self._compiler.working(), contextlib.suppress(Refusal):
            return bool(self._captures.find(call) or self._capture(call))
        return False

    def _compile(self, capture: Capture, inputs: Sequence[Tensor]) -> Graph:
        compiler = self._compiler
        compiler.histories[self._name].add(capture, next(reversed(self._graphs), None))
        graph = Graph(capture, inputs, compiler.device)
        compiler.announce()
        if compiler.generates_code:
            graph.build(inputs)
            # A failure of our own kernel is news only once the toolchain is known to work.
            if compiler.device.type == "cpu" and (reason := matmul.failure()):
                compiler.say_once(f"using PyTorch's matrix product and not ours, because {reason}")
        if reason := graph.record(inputs):
            compiler.say_once(f"running {self._label} with no CUDA graph, because {reason}")
        return graph

    def _audit(self, call: Call, graph: Graph, inputs: Sequence[Tensor]) -> None:
        with self._compiler.working("auditing"):
            try:
                mismatch = audit.audit(call, self._captures, graph, inputs)
            except Exception as error:
                raise Refusal(f"its audit failed ({brief(error)})", "Set compile=False") from None
        if mismatch:
            problem = f"its graph and eager code disagree on {mismatch.name}, by {mismatch.by:.3g}"
            cure = "If it uses a value that changes, pass that in as a tensor"
            if self._compiler.mode is True:
                raise ConfigError(
                    f"{self._label} cannot be compiled: {problem}. {cure}, or set compile=False."
                )
            raise Refusal(problem, cure)
        graph.schedule_audit()

    def _build_ahead(self, call: Call) -> None:
        """This only fills the cache. Whatever fails here is met again, and told, when it counts."""
        compiler, allowed = self._compiler, self._builds_ahead_left
        if allowed < _MOST_BUILT_AHEAD and self._captures.find(call):
            return
        self._builds_ahead_left = 0
        with compiler.working(), contextlib.suppress(Exception):
            if not (toolchain.obstacle(compiler.device) or dynamo.obstacle()):
                compiler.announce()
                capture, inputs = self._captures.find(call) or self._captures.add(call)
                Graph(capture, inputs, compiler.device).build_ahead(inputs)
                self._builds_ahead_left = allowed - 1

    def _say_eager(self, reason: str) -> None:
        self._compiler.say_once(f"running {self._label} eagerly, which is slower, because {reason}")


def _keeps_changing(name: str) -> Refusal:
    return Refusal(
        f"it reads {name}, which keeps changing",
        "Keep it in a tensor and change that in place, or pass a bool worked out from it",
    )


def _digest(values: Mapping[str, str]) -> int:
    """A checksum that is the same in another process, where Dynamo's names may not be."""
    return zlib.crc32(repr([values[name] for name in sorted(values)]).encode())
