"""Looking up the names given to `call` and `set_attr`."""

from typing import Any

from surefoot.core.errors import ConfigError, suggest


def attribute(owner: Any, name: str) -> Any:
    """An attribute that must exist."""
    if not hasattr(owner, name):
        raise missing(owner, name)
    return getattr(owner, name)


def missing(owner: Any, name: str) -> ConfigError:
    hint = suggest(name, dir(owner), "Check its spelling.")
    return ConfigError(f"{type(owner).__name__} has no attribute {name!r}. {hint}")
