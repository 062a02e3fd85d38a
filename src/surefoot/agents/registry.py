"""The algorithms that this process has defined, so that a file can name one and import nothing."""

from surefoot.checkpoints.file import Owner
from surefoot.core.errors import warn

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
        warn(
            f"{' and '.join(found)} each define {name}, and the file does not name either. It "
            "loads as the last. To choose another, import only that one."
        )
    return next(reversed(found.values()), None)
