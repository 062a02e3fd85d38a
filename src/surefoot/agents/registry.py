"""The algorithms that this process has defined, so that a file can name one and import nothing."""

from collections.abc import Mapping
from typing import Any

from surefoot.agents.config import AgentConfig
from surefoot.checkpoints.file import Owner
from surefoot.core.errors import CheckpointError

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
    """The config of stored values, which may have come from a subclass of `base` of that `name`."""
    fitting = [
        x for x in (*_subclasses(base), base) if values.keys() <= x.__dataclass_fields__.keys()
    ]
    if not fitting and name not in (None, base.__name__):
        raise CheckpointError(f"This agent's config is your own {name}. Import its module first.")
    named = [x for x in fitting if x.__name__ == name]
    return (named or fitting or [base])[-1](**values)


def _subclasses(cls: type[AgentConfig]) -> list[type[AgentConfig]]:
    return [x for child in cls.__subclasses__() for x in (child, *_subclasses(child))]
