"""NumPy's ufuncs on scalars of a program, by name. Their arguments already have the right kind."""

import functools
import math
import operator
from collections.abc import Callable

from surefoot.lanes import functions as f
from surefoot.lanes.program import Kind, Scalar, Value, binary, cast, kind_of, select


def _is_nan(x: Scalar) -> Scalar:
    return kind_of(x) is float and f.unequal(x, x)


def _absolute(x: Scalar) -> Scalar:
    return f.fabs(x) if kind_of(x) is float else select(x < 0, -x, x)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if kind_of(a) is float:
        return f.rint(binary("truediv", a - _remainder(a, b), b))
    if not isinstance(a, Value) and not isinstance(b, Value):
        return a // b
    is_safe = (b > 0) | (b < -1)  # the others can trap, and NumPy gives a * b for them
    quotient = binary("quotient", a, select(is_safe, b, 1))
    rest = a - quotient * b
    return select(is_safe, quotient - (f.unequal(rest, 0) & ((rest ^ b) < 0)), a * b)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    if kind_of(a) is float:
        return a - f.floor(binary("truediv", a, b)) * b
    return select(f.equal(b, 0), 0, a - _floor_divide(a, b) * b)


def fitting(op: Callable[..., Scalar], kind: Kind | None = None) -> Callable[..., Scalar]:
    """`op`, perhaps with a cast after it. A lane whose integer overflows is left to NumPy."""

    def checked(*args: Scalar) -> Scalar:
        result = op(*args) if kind is None else cast(op(*args), kind)
        if isinstance(result, Value) and result.kind is int and result not in args:
            result.program.gave_up |= f.fabs(op(*[cast(x, float) for x in args])) > 2e9
        return result

    return checked


def _power(x: Scalar, exponent: Scalar) -> Scalar:
    if kind_of(result := f.power(x, exponent)) is not kind_of(x):
        raise TypeError("it takes an integer to a power that is large or varies")
    return result


def _tanh(x: Scalar) -> Scalar:
    small = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return select(f.fabs(x) < 0.06, small, 1 - 2 / (f.exp(2 * x) + 1))


def _on_masks(
    logical: Callable[..., Scalar], other: Callable[..., Scalar]
) -> Callable[..., Scalar]:
    return lambda a, *more: (logical if kind_of(a) is bool else other)(a, *more)


def _logical(op: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Scalar]:
    return lambda a, b: op(cast(a, bool), cast(b, bool))


UFUNCS: dict[str, Callable[..., Scalar]] = {
    "add": _on_masks(operator.or_, fitting(operator.add)),
    "subtract": fitting(operator.sub),
    "multiply": fitting(operator.mul),
    "divide": functools.partial(binary, "truediv"),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": _on_masks(lambda x: x, _absolute),
    "fabs": f.fabs,
    "sign": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "minimum": lambda a, b: select((b < a) | _is_nan(b), b, a),
    "maximum": lambda a, b: select((a < b) | _is_nan(b), b, a),
    "floor": f.floor,
    "ceil": lambda x: -f.floor(-x),
    "rint": f.rint,
    "square": fitting(lambda x: x * x),
    "sqrt": f.sqrt,
    "hypot": lambda a, b: f.sqrt(a * a + b * b),
    "power": fitting(_power),
    "exp": f.exp,
    "log": f.log,
    "tanh": _tanh,
    "sin": lambda x: f.sincos(x)[0],
    "cos": lambda x: f.sincos(x)[1],
    "tan": lambda x: operator.truediv(*f.sincos(x)),
    "arctan2": f.arctan2,
    "arctan": lambda x: f.arctan2(x, 1.0),
    "arcsin": lambda x: f.arctan2(x, f.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: f.arctan2(f.sqrt((1 - x) * (1 + x)), x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": f.equal,
    "not_equal": f.unequal,
    "isnan": _is_nan,
    "isfinite": lambda x: f.fabs(x) < math.inf,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": _on_masks(f.negation, lambda x: x ^ -1),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": f.negation,
}
