"""Mathematics on `Value`s, numbers, and arrays of either, to about float32's precision.

A kernel may call nothing outside itself, so the elementary functions are series.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot.lanes.program import Scalar, Value, binary, cast, kind_of, select

_PI = (3.140625, 9.67502593994140625e-4, math.pi - 3.140625 - 9.67502593994140625e-4)
_LN2 = (0.693359375, math.log(2) - 0.693359375)
"""In parts so short that their whole multiples are exact in float32."""
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(7)]
_EXP = [1 / math.factorial(k) for k in range(8)]
_ATAN = [(-1) ** k / (2 * k + 1) for k in range(9)]


def elementwise(function: Callable[..., Scalar]) -> Callable[..., Any]:
    """Lets a function of scalars take arrays too, which broadcast."""

    @functools.wraps(function)
    def mapped(*args: Any) -> Any:
        if any(isinstance(x, np.ndarray) for x in args):
            return np.frompyfunc(function, len(args), 1)(*args)
        return function(*args)

    return mapped


def _instruction(op: str) -> Callable[..., Any]:
    def function(x: Scalar) -> Scalar:
        if isinstance(x, Value):
            return x.program.record(op, float, cast(x, float))
        return float(getattr(np, op)(x))

    return elementwise(function)


sqrt, fabs, floor, rint = map(_instruction, ("sqrt", "fabs", "floor", "rint"))
where = elementwise(select)
equal, unequal = (functools.partial(binary, op) for op in ("eq", "ne"))


def negation(mask: Scalar) -> Scalar:
    return binary("xor", cast(mask, bool), True)


@elementwise
def minimum(a: Scalar, b: Scalar) -> Scalar:
    """`a`, if either is NaN."""
    return a if b == math.inf else select(b < a, b, a)


@elementwise
def maximum(a: Scalar, b: Scalar) -> Scalar:
    return a if b == -math.inf else select(a < b, b, a)


def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def sincos(x: Scalar) -> tuple[Scalar, Scalar]:
    if not isinstance(x, Value):
        return math.sin(x), math.cos(x)
    half_turns = rint(x * (1 / math.pi))
    for part in _PI:
        x = x - half_turns * part
    sign = select(cast(half_turns, int) & 1, -1.0, 1.0)
    return sign * x * _series(_SIN, x * x), sign * _series(_COS, x * x)


def arctan2(y: Scalar, x: Scalar) -> Scalar:
    small, large = minimum(fabs(y), fabs(x)), maximum(fabs(y), fabs(x))
    far = small > large * math.tan(math.pi / 8)  # so the series is about 45 degrees, and not 0
    ratio = select(far, small - large, small) / maximum(select(far, small + large, large), 1e-37)
    angle = ratio * _series(_ATAN, ratio * ratio) + select(far, math.pi / 4, 0.0)
    angle = select(fabs(y) > fabs(x), math.pi / 2 - angle, angle)
    angle = select(x < 0, math.pi - angle, angle)
    return select(unequal(x, x), x, select(y < 0, -angle, angle))


def exp(x: Scalar) -> Scalar:
    if not isinstance(x, Value):
        return float(np.exp(x))
    rest = clip(x, -87.0, 88.0)
    twos = rint(rest * (1 / math.log(2)))
    for part in _LN2:
        rest = rest - twos * part
    result = _series(_EXP, rest) * _same_bits((cast(twos, int) + 127) << 23, float)
    return select(x < -87.0, 0.0, select(x > 88.0, math.inf, result))


def log(x: Scalar) -> Scalar:
    if not isinstance(x, Value):
        return float(np.log(x))
    bits = _same_bits(x := cast(x, float), int)
    twos = ((bits + 0x004AFB0D) >> 23) - 127  # which leaves a factor between 0.707 and 1.414
    rest = _same_bits(bits - (twos << 23), float)
    ratio = (rest - 1) / (rest + 1)
    result = 2 * ratio * _series([abs(c) for c in _ATAN[:5]], ratio * ratio) + twos * math.log(2)
    unusual = select(equal(x, 0), -math.inf, select(x > 0, math.inf, math.nan))
    return select((x > 0) & (x < math.inf), result, unusual)


def power(x: Scalar, exponent: Scalar) -> Scalar:
    if not isinstance(exponent, Value) and exponent in range(-8, 9):
        product = math.prod([x] * abs(int(exponent)), start=kind_of(x)(1))
        return product if exponent >= 0 else binary("truediv", 1.0, product)
    if exponent == 0.5:
        return sqrt(x)
    size = select(equal(exponent, 0), 1.0, exp(exponent * log(fabs(x))))
    sign = select(equal(floor(exponent), exponent), 1 - 2 * (cast(exponent, int) & 1), math.nan)
    return select(x < 0, sign * size, size)


def _series(coefficients: list[float], x: Scalar) -> Scalar:
    return functools.reduce(lambda total, next: total * x + next, reversed(coefficients))


def _same_bits(x: Value, kind: type[int] | type[float]) -> Value:
    return x.program.record("bitcast", kind, x)
