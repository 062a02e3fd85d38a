"""One compiled function: its graphs, and the choice at each call between one and eager code."""

import contextlib
import time
import traceback
import types
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from torch import Tensor

from surefoot.compiling import audit, leaks, toolchain
from surefoot.compiling.fitness import History, Unfit, count_trace, repeatable_trial
from surefoot.compiling.graphs import Graph
from surefoot.compiling.guards import Guard
from surefoot.compiling.journal import memory_of
from surefoot.compiling.signatures import signature_of
from surefoot.compiling.toolchain import Kernel, ToolchainError
from surefoot.compiling.trial import Arguments, Call, Trial
from surefoot.core import garbage, signals
from surefoot.core.errors import ConfigError, brief, notify
from surefoot.core.tree import Tree

if TYPE_CHECKING:
    from surefoot.compiling.compiler import Compiler

_AUDIT_GROWTH, _LONGEST_AUDIT_GAP = 4, 20_000
_MOST_BUILT_AHEAD = 3


class _Variant:
    """A graph, with the conditions under which it stands for the function."""

    def __init__(self, graph: Graph, guard: Guard, trial: Trial) -> None:
        self.graph, self.guard, self.digest = graph, guard, guard.digest()
        self.names = {memory_of(x): trial.name_of(x) for x in trial.state}
        self.calls = self.audit_at = 0
        self._written = set(map(memory_of, trial.written))

    def takes(self, tensors: list[Tensor]) -> bool:
        """A graph takes its arguments to share no memory with what it writes."""
        return not self._written or self._written.isdisjoint(map(memory_of, tensors))


class CompiledFunction:
    def __init__(
        self, compiler: "Compiler", function: Callable[..., Tree], name: str, weak: bool
    ) -> None:
        """With `weak`, the function is a method of the agent that holds this."""
        self._compiler, self._name, self._weak = compiler, name, weak
        self._function = function
        self._variants: dict[Hashable, list[_Variant]] = {}
        self._kernels: dict[str, Kernel] = {}
        self._built_ahead: set[Hashable] = set()
        self._announced = False
        self._trial_failure: str | None = None
        if weak:
            assert isinstance(function, types.MethodType)
            # Guards hold the agent's attributes, and so this. That cycle must end with the agent.
            variants = self._variants
            self._function = weakref.WeakMethod(function, lambda _: variants.clear())

    @property
    def __wrapped__(self) -> Callable[..., Tree]:
        return self._function() if self._weak else self._function

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of an agent compiles for itself."""
        return type(self), (self._compiler, self.__wrapped__, self._name, self._weak)

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        compiler = self._compiler
        if compiler.busy:  # it is part of another function, which is being tried or traced
            return self.__wrapped__(*args, **kwargs)
        compiler.calls += 1
        if not compiler.active:
            if compiler.builds_ahead and len(self._built_ahead) < _MOST_BUILT_AHEAD:
                self._build_ahead((args, kwargs))
            return self.__wrapped__(*args, **kwargs)
        history = compiler.histories[self._name]
        history.calls += 1
        if history.unfit is None:
            signature, tensors = signature_of((args, kwargs))
            variant = self._usable(signature)
            if variant is None or variant.calls >= variant.audit_at:
                call = Call(self.__wrapped__, (args, kwargs), tensors, compiler.device)
                variant = self._prepare(call, signature, variant)
            if variant and variant.takes(tensors):
                variant.calls += 1
                return variant.graph(tensors)
        result = self.__wrapped__(*args, **kwargs)
        self._after_eager_call(history)
        return result

    def _build_ahead(self, arguments: Arguments) -> None:
        """This only fills the cache. Whatever fails here is met again, and told, when it counts."""
        compiler, start = self._compiler, time.perf_counter()
        signature, tensors = signature_of(arguments)
        if signature in self._built_ahead:
            return
        self._built_ahead.add(signature)
        if toolchain.obstacle(compiler.device):
            return
        call = Call(self.__wrapped__, arguments, tensors, compiler.device)
        compiler.busy = True
        try:
            with contextlib.suppress(Exception), garbage.seldom_collected():
                if trial := repeatable_trial(call, History()):
                    compiler.announce()
                    Graph(call, trial).build_ahead(call)
        finally:
            compiler.busy = False
            compiler.seconds += time.perf_counter() - start

    def _after_eager_call(self, history: History) -> None:
        """It has run, so whatever went wrong in its trial was no fault of its own."""
        if self._trial_failure:
            history.unfit, self._trial_failure = self._trial_failure, None
        if history.unfit and not self._announced:
            self._announced = True
            notify(f"running {self._label} eagerly, which is slower, because {history.unfit}")

    @property
    def _label(self) -> str:
        return self._name.partition("#")[0]

    def _usable(self, signature: Hashable) -> _Variant | None:
        for variant in self._variants.get(signature, ()):
            if variant.guard.holds():
                return variant
        return None

    def _prepare(
        self, call: Call, signature: Hashable, variant: _Variant | None
    ) -> _Variant | None:
        """Make a graph if there is none, and audit it. Returns None if this call must be eager."""
        compiler = self._compiler
        compiler.busy = True
        try:
            with garbage.seldom_collected():
                variant = variant or self._compile(call, signature)
            if variant:
                self._audit(call, variant)
            return variant
        except ToolchainError as error:
            compiler.give_up(str(error))
        except Unfit as unfit:
            if unfit.fatal and compiler.mode is True:
                problem = f"{self._label} cannot be compiled: {unfit}"
                raise ConfigError(f"{problem}. {unfit.cure}, or set compile=False.") from unfit
            compiler.histories[self._name].unfit = f"{unfit}. {unfit.cure}."
            self._variants.clear()
        finally:
            compiler.busy = False
        return None

    def _compile(self, call: Call, signature: Hashable) -> _Variant | None:
        compiler, start = self._compiler, time.perf_counter()
        history, variants = compiler.histories[self._name], self._variants.setdefault(signature, [])
        self._trial_failure = trial = None
        try:
            trial = repeatable_trial(call, history)
        except Unfit:
            raise
        except Exception as error:
            self._trial_failure = f"Surefoot could not follow what it does ({brief(error)})."
        if trial is None:
            return None
        guard = trial.guard()
        failed = variants[0].guard if variants else None
        count_trace(history, signature, guard, failed, len(self._variants))
        try:
            with signals.long_wait():
                compiler.announce()
                graph = Graph(call, trial)
        except ToolchainError:
            raise
        except leaks.Leak as leak:
            raise Unfit(f"it {leak}", "Keep to torch.where, torch.stack and the like") from None
        except Exception as error:
            raise _untraceable(error) from error
        with signals.long_wait():
            graph.build(call, self._kernels if compiler.generates_code else None)
            if reason := graph.record(call, trial):
                compiler.say_once(f"running {self._label} with no CUDA graph, because {reason}")
        compiler.has_built()
        variant = _Variant(graph, guard, trial)
        variants[:] = [variant, *(x for x in variants if x.digest != variant.digest)]
        compiler.seconds += time.perf_counter() - start
        return variant

    def _audit(self, call: Call, variant: _Variant) -> None:
        start = time.perf_counter()
        mismatch = audit.audit(call, variant.graph, variant.names)
        self._compiler.audit_seconds += time.perf_counter() - start
        if mismatch:
            raise Unfit(
                f"its graph and eager code disagree on {mismatch.name}, by {mismatch.by:.3g}",
                "If it uses a value that changes, such as the time, pass that in as a tensor",
                fatal=True,
            )
        gap = min((_AUDIT_GROWTH - 1) * variant.calls + 1, _LONGEST_AUDIT_GAP)
        variant.audit_at = variant.calls + gap


def _untraceable(error: Exception) -> Unfit:
    place = leaks.place(traceback.extract_tb(error.__traceback__))
    if not isinstance(error, leaks.ValueRead):
        return Unfit(f"tracing it failed{place} ({brief(error)})", "Mend that", fatal=True)
    return Unfit(
        f"it reads a tensor's value in Python{place}, as .item(), an if on a tensor, "
        "torch.optim.Adam and the checks of torch.distributions do",
        "Use torch.where and the parts of surefoot.nn",
        fatal=True,
    )
