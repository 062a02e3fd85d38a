"""The algorithms that this process has defined, so that a file can name one and import nothing."""

from typing import TYPE_CHECKING

from surefoot.checkpoints.content import Owner
from surefoot.core.errors import warn

if TYPE_CHECKING:
    from surefoot.agents.agent import AnyAgent

_DEFINED: dict[tuple[str, str], type["AnyAgent"]] = {}
"""By module and name, the latest last."""


def register(cls: type["AnyAgent"]) -> None:
    _DEFINED.pop((cls.__module__, cls.__name__), None)
    _DEFINED[cls.__module__, cls.__name__] = cls


def owner_of(cls: type["AnyAgent"]) -> Owner:
    return "surefoot" if cls.__module__.startswith("surefoot.") else "user"


def defined(owner: Owner) -> list[type["AnyAgent"]]:
    """That owner's algorithms, the latest last."""
    return [cls for cls in _DEFINED.values() if owner_of(cls) == owner]


def find(name: str, owner: Owner, module: str | None) -> type["AnyAgent"] | None:
    """That owner's class of this name. The module only breaks a tie: a script's class comes from
    `__main__` as it trains, and from the script's own name once it is imported."""
    found = {cls.__module__: cls for cls in defined(owner) if cls.__name__ == name}
    if module in found:
        return found[module]
    if len(found) > 1:
        warn(
            f"{' and '.join(found)} each define {name}, and the file does not name either. It "
            "loads as the last. To choose another, import only that one."
        )
    return next(reversed(found.values()), None)
