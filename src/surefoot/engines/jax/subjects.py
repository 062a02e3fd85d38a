"""What `engines.agreement` is to check, for a task and for an env that holds an MJX model."""

import dataclasses
import hashlib
import inspect
import types
from collections.abc import Callable, Iterable, Sequence

import mujoco
from mujoco import mjx

from surefoot.core.errors import brief, notify
from surefoot.engines.agreement.subject import Fields, Subject
from surefoot.engines.jax import edits
from surefoot.engines.jax.under_test import Mjx
from surefoot.tasks import felt
from surefoot.tasks.compiled import FORCES, CompiledTask
from surefoot.tasks.randomizer import FIELDS, SAMPLES, Randomizer

_DRAWS = 6
_ENOUGH = 8
"""With fewer slots, a draw that is felt only now and then could be taken for one that never is."""
_LIBRARIES = {"builtins", "flax", "jax", "mujoco", "numpy"}
"""Their code reads fields for its own ends, not for an env's."""


def of_task(compiled: CompiledTask, randomizer: Randomizer | None) -> Subject:
    model, fields = compiled.model, frozenset(compiled.fields)
    draws = randomizer.samples[:_DRAWS] if randomizer else ()
    return Subject(model, Mjx(model), fields, bool(fields & FORCES), draws, compiled.starts)


def of_env(
    layers: Sequence[object], known: Iterable[object], draws: Sequence[Fields]
) -> Subject | None:
    """For an env and its wrappers, if they hold an MJX model and the `MjModel` that it came from.

    Those are looked for in `known`, and then among their attributes.
    """
    stored = [*known, *(x for layer in layers for x in getattr(layer, "__dict__", {}).values())]
    held = next((x for x in stored if isinstance(x, mjx.Model)), None)
    if held is None or held.impl != mjx.Impl.JAX:
        return None
    for model in stored:
        if isinstance(model, mujoco.MjModel) and model.names == held.names:
            try:
                model = edits.as_held(model, held)
            except mujoco.FatalError as error:
                notify(f"an env's edits to its MJX model cannot be checked ({brief(error)})")
                return None
            public = {field.name for field in mjx.Data.fields()} - {"_impl"}
            fields = frozenset(public & _names_in_code(map(type, layers)))
            return Subject(model, Mjx(model, held), fields, draws=draws[:_DRAWS])
    return None


def with_function(
    subject: Subject, held: mjx.Model, function: Callable[..., object], drawn: Fields
) -> Subject:
    """Where a user's function drew some fields, `[N, ...]`, and left the others as they were.

    Only now are its draws known, so this is where those that cannot be felt are warned of.
    """
    names = edits.writable(subject.model, {name: rows[0] for name, rows in drawn.items()})
    samples = {name: drawn[name][:SAMPLES] for name in names if name in FIELDS}
    parts = [x for name in samples for x in felt.of_field(subject.model, name, samples[name])]
    if len(next(iter(drawn.values()), ())) >= _ENOUGH:
        felt.warn_of_unfelt(subject.model, samples, parts, read=subject.fields)
    slots = zip(*(drawn[name][:_DRAWS] for name in names), strict=True)
    code = getattr(function, "__code__", None)
    identity = [names, code.co_code if code else type(function).__qualname__]
    return dataclasses.replace(
        subject,
        engine=Mjx(subject.model, held, derives=False),
        draws=[edits.settings(held) | dict(zip(names, slot, strict=True)) for slot in slots],
        drawn_by=hashlib.sha256(repr(identity).encode()).hexdigest(),
    )


def _names_in_code(classes: Iterable[type]) -> set[str]:
    """The attribute names and strings in some classes' methods, and in the functions they call.

    An env steps its own physics, so unlike a task it cannot be watched as it reads the result.
    """
    pending = [x for cls in classes for base in cls.__mro__ for x in vars(base).values()]
    names, seen = set[str](), set[types.FunctionType]()
    while pending:
        value = pending.pop()
        function = value.fget if isinstance(value, property) else value
        function = inspect.unwrap(function) if callable(function) else function
        if not inspect.isfunction(function) or function in seen or _is_library(function.__module__):
            continue
        seen.add(function)
        names |= (own := _names_in(function.__code__))
        for called in map(function.__globals__.get, own):
            module = inspect.ismodule(called)
            pending += map(vars(called).get, own) if module else [called]
    return names


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}.union(*inner)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
