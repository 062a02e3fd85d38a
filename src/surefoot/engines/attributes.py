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


def call(owner: Any, value: Any, args: Any, kwargs: Any, changed: dict[str, Any]) -> Any:
    """`value`, or its result if it is a method. The numbers and text that a method such as
    `set_level` sets on `owner` are noted in `changed`, so that a saved state can keep them."""
    if not callable(value):
        return value
    before = dict(vars(owner))
    result = value(*args, **kwargs)
    for name, new in vars(owner).items():
        if isinstance(new, (bool, int, float, str)) and new is not before.get(name):
            changed[name] = new
    return result


def restore(owner: Any, changed: dict[str, Any]) -> dict[str, Any]:
    """Set again what `call` noted."""
    vars(owner).update(changed)
    return dict(changed)
