"""Runs a function once to see what it does, and leaves no trace of that."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.compiling.guards import Attribute, Guard, Note
from surefoot.compiling.journal import Journal, memory_of
from surefoot.compiling.reach import TENSOR_HOOKS, Reach
from surefoot.compiling.signatures import signature_of
from surefoot.compiling.watching import watched
from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.nn import across_ranks
from surefoot.nn.streams import Stream

Arguments = tuple[tuple[Tree, ...], dict[str, Tree]]


@dataclass(frozen=True)
class Call:
    """A function with its arguments."""

    function: Callable[..., Tree]
    arguments: Arguments
    tensors: Sequence[Tensor]
    """Those among the arguments."""
    device: torch.device

    def copies(self) -> list[Tensor]:
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in self.tensors]

    def arguments_with(self, tensors: Sequence[Tensor]) -> Arguments:
        """With other tensors in their places, in containers of their own."""
        given = iter(tensors)
        return tree.map(lambda x: next(given) if torch.is_tensor(x) else x, self.arguments)

    def on(self, tensors: Sequence[Tensor]) -> Tree:
        args, kwargs = self.arguments_with(tensors)
        return self.function(*args, **kwargs)


@contextlib.contextmanager
def rehearsal(device: torch.device) -> Iterator[None]:
    """Draws the random numbers that come next without using them up, and waits for no rank.
    A network under `torch.compile` runs eagerly, so that its operations can be seen."""
    in_use = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if in_use else contextlib.nullcontext()
    with eager, Stream.ahead(device), across_ranks.alone():
        yield


class Trial:
    """What one call read and wrote. Its tensors are put back at once, and the rest by `undo`."""

    def __init__(self, call: Call) -> None:
        self._reach = reach = Reach()
        reach.meet(getattr(call.function, "__self__", None), "self")
        for value in (call.function, *tree.leaves(call.arguments)):
            if not torch.is_tensor(value):
                reach.use(value, getattr(value, "__name__", type(value).__name__))
        inputs, journal = call.copies(), Journal()
        args, kwargs = call.arguments_with(inputs)
        before = _identity((args, kwargs))
        try:
            # On a GPU the backward pass has threads of its own, which would not be watched.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, rehearsal(call.device), journal, watched(reach):
                self.result = call.function(*args, **kwargs)
            self.values = [x.detach().clone() for x in _tensors(self.result)]
            self.values += [region.read() for region in journal.regions]
            results = enumerate(_tensors(self.result))
            self.differentiable = {index for index, x in results if _can_go_back(x, journal)}
            """The places of the results whose gradients a caller could take."""
            self._writes = reach.written()
            self.changes = [str(note.changed()) for note in self._writes]
            """The paths of the Python values that it changed."""
            self.changes += [f"{self.name_of(x)}.data" for x in journal.rebound()]
            self._gradients = [(x, old) for x, old in reach.gradients if x.grad is not old]
        except BaseException:
            self._writes = reach.written()
            self.undo()
            raise
        finally:
            journal.undo()
            for parameter, gradient in reach.gradients:
                parameter.grad = gradient
        given, written = set(inputs), {memory_of(region.tensor) for region in journal.regions}
        self.state = [x for x in journal.older if x not in given]
        """The older tensors that it used."""
        self.written = [x for x in self.state if memory_of(x) in written]
        replaced = _identity((args, kwargs)) != before
        self.writes_arguments = replaced or any(memory_of(x) in written for x in inputs)
        held, results = set(map(memory_of, self.state)), enumerate(_tensors(self.result))
        self.views = {i: x for i, x in results if memory_of(x) in held and not x.requires_grad}
        """By their places, the results that are no copies of the state, but the state itself."""
        self.generators = [generator for generator, _ in journal.generators]
        self.regions, self.ran_backward = journal.regions, journal.ran_backward
        self.with_new_gradients = [parameter for parameter, _ in self._gradients]

    def undo(self) -> None:
        for note in self._writes:
            if note.changed():
                note.restore()

    def name_of(self, tensor: Tensor) -> str:
        return self._reach.paths.get(id(tensor), f"a tensor of shape {tuple(tensor.shape)}")

    def guard(self) -> Guard:
        """Holds while the function would do the same again."""
        notes, state = list(self._reach.reads), set(self.state)
        if torch.is_grad_enabled():
            notes += [
                self._attribute(x, "requires_grad") for x in self.state if x.is_floating_point()
            ]
        for parameter, gradient in self._reach.gradients:
            if gradient in state:
                notes.append(self._attribute(parameter, "grad"))
            if self.ran_backward and parameter in state:
                notes += [self._attribute(parameter, name) for name in TENSOR_HOOKS]
        for x in dict.fromkeys([*self.with_new_gradients, *self._reach.asked_for_gradients]):
            path = f"{self.name_of(x)}.grad"
            notes.append(self._attribute(x, "grad") if x.grad is None else _HasGradient(path, x))
        return Guard(notes, list(dict.fromkeys([*self.state, *self._reach.tensors])))

    def _attribute(self, tensor: Tensor, name: str) -> Attribute:
        return Attribute(f"{self.name_of(tensor)}.{name}", tensor, name, getattr(tensor, name))


@dataclass
class _HasGradient(Note):
    """`backward` adds to a gradient if there is one, and an optimiser skips those with none."""

    parameter: Tensor

    def changed(self) -> str | None:
        return self.path if self.parameter.grad is None else None

    def restore(self) -> None:
        """`Trial` does."""


def _can_go_back(result: Tensor, journal: Journal) -> bool:
    if not (result.requires_grad and journal.ran_backward):
        return result.requires_grad
    parameters = [x for x in journal.older if x.requires_grad]
    try:
        torch.autograd.grad(result.sum(), parameters, allow_unused=True, retain_graph=True)
    except RuntimeError:  # the call's own backward pass has freed its graph
        return False
    return True


def _identity(arguments: Arguments) -> tuple[object, ...]:
    signature, tensors = signature_of(arguments)
    return signature, *map(id, tensors)


def _tensors(values: Tree) -> list[Tensor]:
    return [x for x in tree.leaves(values) if torch.is_tensor(x)]
