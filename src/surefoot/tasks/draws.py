"""How to redraw a model field at each reset: the values of `make`'s `randomize`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from surefoot.core import settings
from surefoot.core.errors import ConfigError


@dataclass(frozen=True)
class Draw:
    """A uniform draw from `low` to `high` for each chosen element of a field.

    Args:
        names: The bodies, geoms, joints or actuators to change. By default all.
        column: The column to change, in a field that has several. By default all.
        shared: Use one draw for all the chosen elements.
    """

    low: float
    high: float
    _: KW_ONLY
    names: Sequence[str] | None = None
    column: int | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        names = [self.names] if isinstance(self.names, str) else self.names
        for name, value, kind in [
            ("low", self.low, float),
            ("high", self.high, float),
            ("names", names, tuple[str, ...] | None),
            ("column", self.column, int | None),
            ("shared", self.shared, bool),
        ]:
            object.__setattr__(self, name, settings.coerce(name, value, kind))
        if self.low > self.high:
            raise ConfigError(f"{self} has low above high. Swap them.")

    def apply(self, nominal: Any, draw: Any) -> Any:
        """The field's value, from the model's own and a draw between the bounds."""
        raise NotImplementedError


class Scale(Draw):
    """Multiply the nominal value by a uniform draw. Takes `names`, `column` and `shared`."""

    def apply(self, nominal: Any, draw: Any) -> Any:
        return nominal * draw


class Offset(Draw):
    """Add a uniform draw to the nominal value. Takes `names`, `column` and `shared`."""

    def apply(self, nominal: Any, draw: Any) -> Any:
        return nominal + draw


class Uniform(Draw):
    """Replace the nominal value by a uniform draw. Takes `names`, `column` and `shared`."""

    def apply(self, nominal: Any, draw: Any) -> Any:
        return 0 * nominal + draw


_KINDS = {kind.__name__.lower(): kind for kind in (Scale, Offset, Uniform)}


def parse(randomize: Mapping[str, Any]) -> dict[str, list[Draw]]:
    """Each field's draws. A draw may also be a table, as in `{"kind": "scale", "low": ...}`."""

    def draw(field: str, value: Any) -> Draw:
        if type(value) in _KINDS.values():
            return value
        try:
            options = dict(value)
            return _KINDS[options.pop("kind").lower()](**options)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            if isinstance(error, ConfigError):
                raise
            raise ConfigError(
                f"randomize[{field!r}] must be a Scale, an Offset or a Uniform, such as "
                f'sf.Scale(0.8, 1.2) or {{kind = "scale", low = 0.8, high = 1.2}}, not {value!r}.'
            ) from None

    return {
        field: [draw(field, item) for item in (value if isinstance(value, list) else [value])]
        for field, value in randomize.items()
    }


def as_table(draw: Draw) -> dict[str, Any]:
    options = {key: value for key, value in dataclasses.asdict(draw).items() if value is not None}
    return {"kind": type(draw).__name__.lower(), **options}
