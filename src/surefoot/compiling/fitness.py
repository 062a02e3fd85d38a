"""Whether a graph can stand for a function, and whether making another still pays."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from surefoot.compiling import audit, signatures
from surefoot.compiling.guards import PLAIN, Guard
from surefoot.compiling.trial import Call, Trial
from surefoot.compiling.watching import Irreversible
from surefoot.core import tree

_MOST_VALUES, _MOST_SIGNATURES = 4, 32
"""Beyond so many sets of Python values, or of arguments, compiling again and again does not pay."""
_MOST_SET_UP_CALLS = 3
_FREE_RETRACES, _CALLS_A_RETRACE = 16, 200


class Unfit(Exception):
    """The function cannot be a graph. The text follows its name."""

    def __init__(self, reason: str, cure: str, *, fatal: bool = False) -> None:
        super().__init__(reason)
        self.cure, self.fatal = cure, fatal
        """If `fatal`, it is an error under `compile=True`."""


@dataclass
class History:
    """What decides whether a function still gets graphs. It is saved, so resuming is exact."""

    calls: int = 0
    retraces: int = 0
    set_up_calls: int = 0
    digests: dict[str, list[int]] = field(default_factory=dict)
    """For each signature, those of the Python values that it has been compiled for."""
    unfit: str | None = None


def repeatable_trial(call: Call, history: History) -> Trial | None:
    """A trial that a graph can repeat, or None if this call sets something up."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors):
        raise Unfit("an argument carries a gradient, which a graph would cut", "Detach it")
    try:
        first = Trial(call)
        trial = _without_changes(call, first, history) if first.changes else first
    except Irreversible as error:
        raise Unfit(f"it {error}", "Do that outside it") from None
    if trial is None:
        return None
    history.set_up_calls = 0
    if trial.writes_arguments:
        raise Unfit("it writes to an argument", "Return a new tensor instead")
    if trial.differentiable and not trial.ran_backward:
        raise Unfit("its result carries a gradient, which a graph would cut", "Detach it")
    if odd := [x for x in tree.leaves(trial.result) if not isinstance(x, (Tensor, *PLAIN))]:
        raise Unfit(f"it returns a {type(odd[0]).__name__}", "Return tensors", fatal=True)
    return trial


def _without_changes(call: Call, first: Trial, history: History) -> Trial | None:
    """After a trial that changed Python values. If it only filled a cache, a second gives the same
    and changes nothing. If it set up state, as an optimiser's first step does, a later one may."""
    try:
        second = Trial(call)
    except BaseException:
        first.undo()
        raise
    same = len(first.values) == len(second.values) and not any(
        map(audit.distance, first.values, second.values)
    )
    if same and not second.changes:
        return second
    second.undo()
    first.undo()
    history.set_up_calls += 1
    cure = "Keep it in a tensor and change that in place, or change it outside"
    own = [path for path in second.changes if path.removeprefix("self.").isidentifier()]
    if own and own[0].startswith("self."):
        raise Unfit(f"it assigns to {own[0]}, which a graph cannot do", cure, fatal=True)
    if history.set_up_calls >= _MOST_SET_UP_CALLS:
        raise Unfit(f"it changes {first.changes[0]}, which a graph cannot do", cure)
    return None


def count_trace(
    history: History, signature: Hashable, guard: Guard, failed: Guard | None, kinds: int
) -> None:
    """Enter a new trace in the history. `failed` is the guard of the last for this signature, and
    `kinds` counts the signatures in this process, where each new object among them makes one."""
    digests = history.digests.setdefault(signatures.digest(signature), [])
    if (digest := guard.digest()) not in digests:
        digests.append(digest)
    history.retraces += bool(failed or history.retraces)
    if max(len(history.digests), kinds) > _MOST_SIGNATURES:
        cure = "Pass numbers that change as tensors, and keep to a few shapes"
        raise Unfit("its arguments keep changing in shape or in Python values", cure)
    if len(digests) > _MOST_VALUES or (
        history.retraces > _FREE_RETRACES + history.calls // _CALLS_A_RETRACE
    ):
        culprit = failed.culprit() if failed else "a Python value"
        cure = "Keep it in a tensor and change that in place, or pass a bool worked out from it"
        raise Unfit(f"it reads {culprit}, which keeps changing", cure)
