"""Traced NumPy code gives what NumPy gives, in the same types, or raises a `TypeError`."""

import numpy as np
import pytest
from tracing import as_numpy

from surefoot.lanes.ufuncs import UFUNCS

RANDOM = np.random.default_rng(0)
FLOATS = np.float32([0, 1, -1, 0.5, 2, -3, 1e-3, 40, -70, 1000, *RANDOM.normal(0, 2, 30)])
NUMBERS = {
    "d": FLOATS.astype(float),
    "l": RANDOM.integers(-9, 10, 40),
    "?": RANDOM.random(40) < 0.5,
}


def assert_as_numpy(function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(np, *arrays)
    results, gave_up = as_numpy(function, *arrays)
    assert not len(gave_up)
    for index, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        assert (ours.dtype.kind, ours.shape) == (theirs.dtype.kind, theirs.shape), index
        with np.errstate(over="ignore"):
            theirs = theirs.astype(np.float32) if theirs.dtype.kind == "f" else theirs
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-6, err_msg=f"result {index}")


@pytest.mark.parametrize("name", UFUNCS)
def test_each_ufunc_on_each_kind_that_it_takes(name):
    ufunc = getattr(np, name)
    kinds = [x for x in NUMBERS if any(t.startswith(x * ufunc.nin) for t in ufunc.types)]
    for kind in kinds:
        a, b = NUMBERS[kind], np.roll(NUMBERS[kind], 7)
        if name == "power":
            a, b = a.clip(-9, 9), b.clip(-5, 5).astype(float)
        if name in ("remainder", "floor_divide") and kind == "d":
            a, b = a.clip(-9, 9), np.where(np.abs(b) < 0.1, 0.37, b)
        if (name, kind) not in (("subtract", "?"), ("negative", "?")):
            assert_as_numpy(lambda xp, *x: [ufunc(*x[: ufunc.nin])], a, b)
    assert kinds


def test_nan_and_infinity_pass_through():
    x = np.array([np.nan, np.inf, -np.inf, -1, 0])
    names = ("exp", "log", "sqrt", "tanh", "isnan", "isfinite", "sin", "arccos", "arctan")
    assert_as_numpy(
        lambda xp, x: [xp.maximum(x, 0), xp.minimum(0, x), *(getattr(xp, f)(x) for f in names)], x
    )


def test_shaping_sums_and_products():
    def function(xp, x, n):
        y, total = x.reshape(len(x), 2, 3), xp.zeros(len(x))
        total += x[:, 0]
        filled = xp.zeros((len(x), 2))
        filled[:, 1] = n[:, 0]
        return [
            *(total, filled, xp.ones_like(n), xp.full_like(x, 2), x.astype(int), n.astype(bool)),
            xp.concatenate([x, n, x > 0, xp.ones((len(x), 1))], axis=1),
            xp.stack([x.sum(1), x.mean(axis=1), x.max(1), x.min(axis=-1), (x > 0).sum(1)], 1),
            *((x > 0).any(1), (n > 0).all(axis=1), x.cumsum(1), xp.prod(n, 1), xp.round(x)),
            *(y @ np.ones((3, 2)), np.ones((2, 2)) @ y, y.swapaxes(1, 2), y.transpose(0, 2, 1)),
            *(xp.einsum("bij,bkj->bik", y, y), xp.cross(y[:, 0], y[:, 1]), xp.roll(x, 1, 1)),
            *(xp.linalg.norm(y, axis=2, keepdims=True), xp.clip(n, 0, None), xp.tile(x, (1, 2))),
            *(xp.where(x > 0, x, 0), xp.where(n > 0, -1, n < -1), n / 2, n % 3, 2.0**n, x**2, n**3),
            *(*xp.split(x, 2, axis=1), xp.asarray([x[:, 0], x[:, 1]]).T, (x > 0) * 2.5),
        ]

    assert_as_numpy(function, FLOATS[:36].reshape(6, 6) / 9.0, NUMBERS["l"][:12].reshape(6, 2))


def test_indices_that_are_traced():
    table = RANDOM.normal(size=(5, 4, 3))

    def function(xp, x, n):
        constant, first = xp.asarray(table), n[:, 0]
        return [
            *(constant[first], constant[n, 1], constant[first, n[:, 1]], constant[1, n, ::2]),
            *(xp.moveaxis(constant[..., n % 3], 2, 0), x[np.arange(len(x)), first]),
            xp.asarray([True, False, True, True])[first],
        ]

    assert_as_numpy(function, RANDOM.normal(size=(9, 4)), RANDOM.integers(-4, 4, (9, 2)))


def test_an_index_out_of_range_is_left_to_numpy():
    _, gave_up = as_numpy(lambda xp, n: [xp.asarray(FLOATS[:3])[n]], np.array([2, 3, -3, -4]))
    assert gave_up.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda xp, x: x if x[0, 0] > 0 else -x, "branches on the value"),
        (lambda xp, x: xp.sort(x, 1), "calls sort"),
        (lambda xp, x: xp.sinh(x), "calls sinh"),
        (lambda xp, x: 2 ** x.astype(int), "an integer to a power"),
        (lambda xp, x: x[x > 0], "indexes by a mask"),
        (lambda xp, x: np.asarray(x), "plain NumPy array"),
        (lambda xp, x: xp.linalg.norm(x, 1, 1), "with an ord"),
    ],
)
def test_what_cannot_be_traced_says_so(function, reason):
    with pytest.raises(TypeError, match=reason):
        as_numpy(lambda xp, x: [function(xp, x)], np.ones((2, 2)))
