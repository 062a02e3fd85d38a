"""The algorithms that this process has defined, so that a file can name one and import nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from surefoot.agents.config import AgentConfig
from surefoot.checkpoints.file import Owner
from surefoot.core.errors import CheckpointError
from surefoot.core.settings import field_types

_DEFINED: dict[tuple[str, str], type] = {}
"""The subclasses of `Agent` by module and name, the latest last."""


def register(cls: type) -> None:
    _DEFINED.pop((cls.__module__, cls.__name__), None)
    _DEFINED[cls.__module__, cls.__name__] = cls


def owner_of(cls: type) -> Owner:
    return "surefoot" if cls.__module__.startswith("surefoot.") else "user"


def defined(owner: Owner) -> list[type]:
    """That owner's algorithms, the latest last."""
    return [cls for cls in _DEFINED.values() if owner_of(cls) == owner]


def find(name: str, owner: Owner, module: str | None) -> type | None:
    """That owner's class of this name. The module only breaks a tie: a script's class comes from
    `__main__` as it trains, and from the script's own name once it is imported."""
    found = {cls.__module__: cls for cls in defined(owner) if cls.__name__ == name}
    if module in found:
        return found[module]
    if len(found) > 1:
        raise CheckpointError(
            f"{' and '.join(found)} each define {name}, and the file does not name either. Import "
            "only the one that it was trained with."
        )
    return next(iter(found.values()), None)


def stored_config(
    base: type[AgentConfig], values: Mapping[str, Any], name: str | None = None
) -> AgentConfig:
    """The config of stored values, which may have come from a subclass of `base` of that `name`.

    If this process has not defined that subclass, one is made up that has its fields.
    """
    extra = {key: value for key, value in values.items() if key not in field_types(base)}
    if not extra and name in (None, base.__name__):
        return base(**values)
    for cls in reversed(_subclasses(base)):
        is_named = name in (None, cls.__name__) and cls.__module__ != __name__
        if is_named and values.keys() <= {x.name for x in dataclasses.fields(cls)}:
            return cls(**values)
    fields = [(key, _kind_of(value)) for key, value in extra.items()]
    made = dataclasses.make_dataclass(
        name or base.__name__, fields, bases=(base,), frozen=True, kw_only=True
    )
    made.__module__ = __name__
    return made(**values)


def _subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [x for child in children for x in (child, *_subclasses(child))]


def _kind_of(value: object) -> Any:
    if isinstance(value, list | tuple):
        return tuple[_kind_of(value[0]) if value else int, ...]  # type: ignore[misc]
    return type(value)
