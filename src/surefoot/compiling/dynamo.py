"""Has PyTorch's Dynamo capture a function, and check before each call what the capture assumed.

All that depends on Dynamo's insides is here. Dynamo is imported only when it is first used, since
that takes seconds.
"""

import builtins
import contextlib
import logging
import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import reset_code, set_eval_frame
from torch.utils._pytree import tree_map_only

from surefoot.compiling.tracing import ReadsValue, Refusal
from surefoot.core.tree import Tree

_CONFIG = {
    "trace_autograd_ops": True,  # so that the backward pass is a part of the graph
    "allow_rnn": True,
    "specialize_float": True,
    "trace_numpy": True,  # else Dynamo would write to the user's arrays as it captures
    "use_numpy_random_stream": True,
    "rewrite_assert_with_torch_assert": False,
    "suppress_errors": False,
    "error_on_recompile": False,
    "run_gc_after_compile": False,
    "record_runtime_overhead": False,
    # Each of these shortcuts would let some change pass the guards.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # The compiler has limits of its own, which a checkpoint carries.
    "recompile_limit": 10_000,
    "accumulated_recompile_limit": 10_000,
}
"""Dynamo's settings during a capture. At all other times they are the user's."""
_VALUE_GUARDS = ("CONSTANT_MATCH", "EQUALS_MATCH")
_LIBRARIES = {"surefoot", "torch", *sys.stdlib_module_names}
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])


class Call(NamedTuple):
    function: Callable[..., Tree]
    args: tuple[Tree, ...]
    kwargs: dict[str, Tree]

    def eagerly(self) -> Tree:
        return self.function(*self.args, **self.kwargs)


@dataclass(eq=False)
class Capture:
    """The tensor operations of a function, for one set of the Python values that it reads."""

    module: fx.GraphModule
    """Takes every tensor that the function uses, weights included."""
    names: list[str]
    """Of those tensors, as a user would write them, such as `self.policy.weight`."""
    assumed: dict[str, str] = field(default_factory=dict)
    """The guarded numbers, texts, lengths and shapes, by name."""

    def place_of_read(self) -> str:
        """Where a call such as `item` first takes a number out of a tensor."""
        for node in self.module.graph.nodes:
            if isinstance(node.meta.get("example_value"), torch.types.py_sym_types):
                return _place_of(node)
        return ""


Runner = Callable[[Capture, Sequence[Tensor]], Sequence[Tensor]]
"""Works out a capture's outputs from its inputs."""


class NotCaptured(Exception):
    """The guards of no capture hold for this call, so nothing has run."""


class ChangesPython(Refusal):
    """An audit runs a function an extra time, and can undo only what that does to tensors."""


class _Found(Exception):
    """Stops a call just before its tensor operations. It holds the capture and its inputs."""


_this_thread = threading.local()
"""Dynamo keeps its backends for good, so what they need of an agent is lent to them here."""


def obstacle() -> str | None:
    """Why this PyTorch cannot capture an update, if it cannot."""
    import torch._dynamo

    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        return f"PyTorch {torch.__version__} cannot capture a backward pass (upgrade it)"
    return None


def is_argument(name: str) -> bool:
    """Whether a name in a capture belongs to the call's arguments."""
    return name.startswith(("args[", "kwargs["))


class Captures:
    """The captures of one function of one agent."""

    def __init__(self) -> None:
        # Dynamo files captures under a code object, so a copy keeps agents' captures apart.
        names = {"__name__": __name__, "__builtins__": vars(builtins)}
        names |= {x: globals()[x] for x in ("torch", "tree_map_only", "NotCaptured", "_detach")}
        self._entry = types.FunctionType(_entry.__code__.replace(), names)
        self._methods: dict[type, list[str]] = {}
        """Their names, for each class of the user's that a capture depends on."""
        self._classes_were = self._describe_classes()
        weakref.finalize(self, reset_code, self._entry.__code__).atexit = False

    def run(self, call: Call, runner: Runner) -> Tree:
        """The function's result, by way of the capture whose guards hold."""
        if self._methods and self._describe_classes() != self._classes_were:
            reset_code(self._entry.__code__)
            self._methods.clear()
        _this_thread.runner = runner
        usual = set_eval_frame(False)  # as torch._dynamo.run does, at a tenth of its cost
        try:
            return self._entry(*call)
        finally:
            set_eval_frame(usual)
            _this_thread.runner = None

    def find(self, call: Call) -> tuple[Capture, Sequence[Tensor]] | None:
        """The capture whose guards hold, if there is one, and its inputs. Nothing is run."""
        try:
            self.run(call, _stop)
        except _Found as found:
            return found.args
        except NotCaptured:
            pass
        return None

    def add(self, call: Call) -> tuple[Capture, Sequence[Tensor]]:
        """Capture a call, or raise a `Refusal`. Nothing is run."""
        guards: list[Any] = []

        def keep_all(offered: Sequence[Any]) -> list[bool]:
            guards.extend(x for x in offered if x.has_value)
            return [True] * len(offered)

        options: dict[str, Any] = {"guard_filter_fn": keep_all}
        _this_thread.runner, _this_thread.function = _stop, call.function
        try:
            with _capturing():
                torch.compile(
                    self._entry, backend=_backend, fullgraph=True, dynamic=False, options=options
                )(*call)
            raise NotCaptured
        except _Found as found:
            capture, inputs = found.args
            self._note_guards(capture, guards, call.function)
            return capture, inputs
        except Exception as error:
            raise _refusal(error) from None
        finally:
            _this_thread.runner = _this_thread.function = None
            guards.clear()

    def _note_guards(self, capture: Capture, guards: Iterable[Any], function: object) -> None:
        for guard in guards:
            value, name = guard.value, _readable(guard.name, function)
            if isinstance(value, Tensor):
                capture.assumed[name] = repr((value.shape, value.dtype, value.requires_grad))
            elif guard.guard_type in _VALUE_GUARDS and isinstance(value, int | float | str | tuple):
                capture.assumed[name] = repr(value)
            elif guard.guard_type == "SEQUENCE_LENGTH":
                capture.assumed[name] = f"{len(value)} items"
            for cls in (value if isinstance(value, type) else type(value)).__mro__:
                if cls.__module__.partition(".")[0] not in _LIBRARIES:
                    self._methods[cls] = [k for k, x in vars(cls).items() if hasattr(x, "__get__")]
        self._classes_were = self._describe_classes()

    def _describe_classes(self) -> list[tuple[object, ...]]:
        """Dynamo notices neither a replaced method nor a new name that hides an inherited one."""
        return [(len(vars(cls)), *map(vars(cls).get, x)) for cls, x in self._methods.items()]


def _entry(function: Callable[..., Tree], args: Tree, kwargs: Tree) -> Tree:
    """What Dynamo captures. It runs as Python only when no capture's guards hold."""
    if not torch.compiler.is_dynamo_compiling():
        raise NotCaptured
    torch.empty(0)  # with no operation at all, Dynamo would go round the backend
    return tree_map_only(torch.Tensor, _detach, function(*args, **kwargs))


def _detach(result: Tensor) -> Tensor:
    """Dynamo refuses to return a loss that has been differentiated. `_backend` takes this out."""
    return torch.ops.aten.detach.default(result) if result.requires_grad else result


def _backend(module: fx.GraphModule, examples: object) -> Callable[..., Sequence[Tensor]]:
    """Builds nothing: each call of the capture goes to the runner that came with that call."""
    function = _this_thread.function
    if changed := next(_python_changes(), None):
        raise ChangesPython(
            f"it changes {_readable(changed, function)}",
            "Change that outside the function, or keep it in a tensor and change that in place",
        )
    sources = [_source(node) for node in module.graph.find_nodes(op="placeholder")]
    if any(source.startswith("random_value") for source in sources):
        raise Refusal("it draws from `random`", "Draw with PyTorch")
    for node in module.graph.nodes:
        # Dynamo's imitation of NumPy gives other types and random numbers than NumPy does.
        origin = _source(node) if node.op == "placeholder" else type(node.target).__name__
        if origin.startswith(("___from_numpy", "numpy_")):
            raise Refusal(f"it uses NumPy{_place_of(node)}", "Use tensors and Python's own numbers")
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    module.recompile()
    capture = Capture(module, [_readable(source, function) for source in sources])
    return lambda *inputs: _this_thread.runner(capture, inputs)


def _stop(capture: Capture, inputs: Sequence[Tensor]) -> NoReturn:
    raise _Found(capture, inputs)


def _python_changes() -> Iterator[str]:
    """What the function that is being captured changes, among the objects that are older."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    effects: Any = InstructionTranslator.current_tx().output.side_effects
    for owner in effects._get_modified_vars():
        if not isinstance(owner.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            continue
        path = owner.source.name
        assigned = {f".{k}": x for k, x in effects.store_attr_mutations.get(owner, {}).items()}
        if path.endswith("._buffers") and len(owner.items) == len(owner.original_items):
            new = {k.vt.value: x for k, x in owner.items.items()}
            old = {k.value: x for k, x in owner.original_items.items()}
            assigned = {f"[{k!r}]": x for k, x in new.items() if x is not old.get(k)}
        if not assigned:
            yield path
        yield from (
            path + k
            for k, x in assigned.items()
            if not (_is_updated_in_place(path + k, x) or _is_noise_switch(owner, k, x))
        )


def _is_noise_switch(owner: Any, name: str, value: Any) -> bool:
    """Whether a module ends in evaluation mode, as it began. Dropout's hooks leave it so."""
    ends_off = name == ".training" and getattr(value, "value", None) is False
    return ends_off and not owner.value.training


def _is_updated_in_place(path: str, value: Any) -> bool:
    """Whether an assignment leaves the same tensor where it was, as `self.total += 1` does."""
    if not isinstance(value, torch._dynamo.variables.TensorVariable):
        return False
    node = value.as_proxy().node
    return any(
        given.meta["example_value"] is node.meta["example_value"]
        and _readable(_source(given), None) == _readable(path, None)
        for given in node.graph.find_nodes(op="placeholder")
    )


def _source(placeholder: fx.Node) -> str:
    return placeholder.meta["grapharg"].source.name


def _readable(source: str, function: object) -> str:
    """Dynamo's name for a value, as a user would write it."""
    name = re.sub(r"\bL\['(\w+)'\]", r"\1", source)
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", name)
    name = re.sub(r"\bG\['__import_(\w+)'\]", lambda x: x[1].replace("_dot_", "."), name)
    name = name.replace("function.__self__", "self")
    for index, variable in enumerate(getattr(getattr(function, "__code__", 0), "co_freevars", ())):
        name = name.replace(f"function.__closure__[{index}].cell_contents", variable)
    return name


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    """Dynamo with our settings, kept quiet, and kept from changing the rest of the program."""
    config, distribution = torch._dynamo.config, torch.distributions.Distribution
    settings = {name: value for name, value in _CONFIG.items() if hasattr(config, name)}
    validates, silenced = distribution._validate_args, logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with config.patch(settings), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(silenced)
        distribution.set_default_validate_args(validates)  # torch.compile turns it off for good


def _refusal(error: Exception) -> Refusal:
    """One line in place of Dynamo's page."""
    if isinstance(ours := getattr(error, "inner_exception", None), Refusal):
        return ours
    if isinstance(error, NotCaptured):
        return Refusal("torch.compile is switched off", "Switch it on")
    what = str(error).strip().partition("\n")[0][:100]
    place = _place([(x.filename, x.lineno) for x in getattr(error, "real_stack", None) or ()])
    if "data-dependent" in what.lower():
        return ReadsValue(place)
    return Refusal(
        f"PyTorch cannot capture what it does{place} ({what})",
        "Keep to tensor operations and the parts of surefoot.nn",
    )


def _place_of(node: fx.Node) -> str:
    return _place(re.findall(r'File "(.*)", line (\d+)', node.stack_trace or ""))


def _place(stack: Sequence[tuple[str, object]]) -> str:
    """The last of a stack's files and lines that is the user's own, to follow a reason."""
    for file, line in reversed(stack):
        if not any(map(Path(file).is_relative_to, _LIBRARY_FOLDERS)):
            return f" at {Path(file).name}:{line}"
    return ""
