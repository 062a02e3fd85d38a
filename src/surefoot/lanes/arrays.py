"""Lets NumPy code be traced. Its arrays hold a program's scalars, and NumPy does all the shaping.

What cannot be traced, such as a branch on a value or a sort, raises a `TypeError`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from surefoot.lanes.functions import clip, equal, where
from surefoot.lanes.program import Kind, Scalar, Value, kind_of, select
from surefoot.lanes.ufuncs import UFUNCS, fitting

_MOVING = {"append", "array_split", "atleast_1d", "atleast_2d", "block", "broadcast_to", "copy"}
_MOVING |= {"column_stack", "concatenate", "delete", "diagonal", "dstack", "expand_dims", "flip"}
_MOVING |= {"hstack", "moveaxis", "ravel", "repeat", "reshape", "roll", "split", "squeeze", "stack"}
_MOVING |= {"swapaxes", "tile", "transpose", "unstack", "vstack"}
"""NumPy's functions that only move elements about."""
_OF_TWO = {"cross", "dot", "inner", "outer", "tensordot"}
_ADDING = _OF_TWO | {"cumprod", "cumsum", "diff", "einsum", "prod", "sum", "trace"}
"""Those that only add and multiply them."""
_MOST_CHOICES = 1024
"""The most elements of a traced array that a traced index may choose among."""


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """An array of scalars of one kind. `values` has NumPy's own type if all are constants."""

    def __init__(self, values: Any, dtype: Any) -> None:
        self.values, self.dtype = np.asarray(values), np.dtype(dtype)

    shape = property(lambda self: self.values.shape)
    ndim = property(lambda self: self.values.ndim)
    size = property(lambda self: self.values.size)
    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.values)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.values.dtype == object and any(isinstance(x, Value) for x in self.values.flat):
            raise TypeError("it makes a plain NumPy array of a traced one")
        return self.values.astype(dtype or self.dtype)

    def __getattr__(self, name: str) -> Any:
        """Its methods are NumPy's functions of the same names."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name in ("reshape", "transpose"):  # which take their numbers one by one too
            return lambda *x: Traced(getattr(self.values, name)(*x), self.dtype)
        return functools.partial(getattr(np, "ravel" if name == "flatten" else name), self)

    def __getitem__(self, index: Any) -> Traced:
        index = [_plain(x) for x in (index if isinstance(index, tuple) else [index])]
        if any(isinstance(x, Traced) for x in index):
            return _made(_gather(self.values, index), self.dtype)
        return Traced(self.values[tuple(index)], self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.values[index] = scalars(value, self.dtype)

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        return _made(self.values, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        name, (out,) = ufunc.__name__, options.pop("out", [None])
        if name != "matmul" and (name not in UFUNCS or method not in ("__call__", "reduce")):
            raise TypeError(f"it calls {name}")
        with np.errstate(all="ignore"):
            samples = [x if np.isscalar(x) else np.ones(1, _dtype(x)) for x in args]
            dtype, common = (
                np.asarray(getattr(ufunc, method)(*samples)).dtype,
                np.result_type(*samples),
            )
        given = [scalars(x, common if dtype.kind == "b" else dtype) for x in args]
        each = (
            ufunc
            if name == "matmul"
            else np.frompyfunc(UFUNCS[name], ufunc.nin, 1, identity=ufunc.identity)
        )
        with np.errstate(all="ignore"):
            result = _made(getattr(each, method)(*given, **options), dtype)
        if out is not None:
            out[...] = result
        return result if out is None else out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if (name := function.__name__) in _COMPOSED:
            return _COMPOSED[name](*args, **options)
        if name not in _MOVING and name not in _ADDING:
            raise TypeError(f"it calls {name}")
        dtypes: list[Any] = []

        def unwrapped(x: Any, is_data: bool = False) -> Any:
            if isinstance(x, list | tuple):
                return type(x)(unwrapped(part, is_data) for part in x)
            if isinstance(x, Traced) or (is_data and not isinstance(x, str)):
                dtypes.append(_dtype(x))
                return (
                    x.values
                    if isinstance(x, Traced) and x.values.dtype == object
                    else scalars(x, _dtype(x))
                )
            return x

        data = len(args) if name == "einsum" else 1 + (name in _OF_TWO or name == "append")
        result = function(*unwrapped(args[:data], True), *args[data:], **options)
        dtype = np.result_type(*dtypes)
        dtype = np.dtype(int) if dtype.kind == "b" and name in _ADDING else dtype
        made = Traced if name in _MOVING and len(dtypes) == 1 else _made  # a view stays a view
        if isinstance(result, list | tuple):
            return type(result)(made(part, dtype) for part in result)
        return made(result, dtype)


class Namespace:
    """`sim.xp` while tracing: NumPy, but its new arrays take traced indices and elements."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(np, name)
        if name in ("zeros", "ones", "full", "empty"):
            return lambda *args, **options: self.array(function(*args, **options))
        return function

    def asarray(self, x: Any, dtype: Any = None) -> Traced:
        if isinstance(x, np.ndarray):  # perhaps a large table
            return Traced(np.asarray(x, dtype), dtype or x.dtype)
        return self.array(x, dtype)

    def array(self, x: Any, dtype: Any = None) -> Traced:
        if isinstance(x, list | tuple) and x:
            x = np.stack([self.array(part) for part in x])
        return _made(scalars(x, _dtype(x)), dtype or _dtype(x))


def scalars(x: Any, dtype: Any) -> np.ndarray:
    """The elements of any array, as scalars of the kind that stands for `dtype`."""
    values, kind = x.values if isinstance(x, Traced) else np.asarray(x), _kind(dtype)
    if values.dtype == object:
        return np.asarray(np.frompyfunc(fitting(lambda value: value, kind), 1, 1)(values), object)
    return values.astype(kind).astype(object)


def _kind(dtype: Any) -> Kind:
    if np.dtype(dtype).kind not in "bf" and dtype not in (int, np.int32, np.int64):
        raise TypeError(f"it computes in {np.dtype(dtype)}")
    return kind_of(np.dtype(dtype).type(0))


def _dtype(x: Any) -> Any:
    return x.dtype if isinstance(x, Traced) else np.asarray(x).dtype


def _made(values: Any, dtype: Any) -> Traced:
    return Traced(scalars(values, dtype), dtype)


def _plain(index: Any) -> Any:
    """An index as NumPy's, if it is known while tracing."""
    if isinstance(index, Traced) and not any(isinstance(x, Value) for x in index.values.flat):
        return np.asarray(index)
    if isinstance(index, Traced) and index.dtype == bool:
        raise TypeError("it indexes by a mask, so a shape depends on values")
    return index


def _gather(table: np.ndarray, index: list[Any]) -> np.ndarray:
    """NumPy places the elements, by indexing each axis's coordinates with stand-ins."""
    taking = [k for k, x in enumerate(index) if x is not None and x is not ...]
    skipped = next((k for k, x in enumerate(index) if x is ...), len(index))
    coordinates: list[Any] = [np.arange(size) for size in table.shape]
    for count, k in enumerate(taking):
        if isinstance(x := index[k], Traced):
            axis = count if k < skipped else count + table.ndim - len(taking)
            within = np.frompyfunc(functools.partial(_within, size=table.shape[axis]), 1, 1)
            coordinates[axis], index[k] = (
                within(x.values.ravel()),
                np.arange(x.size).reshape(x.shape),
            )
    grids = np.meshgrid(*coordinates, indexing="ij", copy=False)
    place = sum(x[tuple(index)] * math.prod(table.shape[k + 1 :]) for k, x in enumerate(grids))
    flat = table.ravel()
    if flat.dtype == object and len(flat) > _MOST_CHOICES:
        raise TypeError("it indexes a large traced array by a traced one")

    def element(at: Scalar) -> Scalar:
        if not isinstance(at, Value):
            return flat[at]
        if flat.dtype != object:
            return at.program.look_up(flat, at)
        return functools.reduce(
            lambda x, k: select(equal(at, k), flat[k], x), range(len(flat)), flat[0]
        )

    return np.frompyfunc(element, 1, 1)(place)


def _within(index: Scalar, size: int) -> Scalar:
    """A lane whose index is out of range is left to NumPy, which raises the error."""
    if not isinstance(index, Value):
        return range(size)[index]
    index.program.gave_up |= (index < -size) | (index >= size)
    return clip(select(index < 0, index + size, index), 0, size - 1)


def _where(mask: Any, yes: Any, no: Any) -> Traced:
    dtype = np.result_type(*[x if np.isscalar(x) else _dtype(x) for x in (yes, no)])
    return _made(where(scalars(mask, bool), scalars(yes, dtype), scalars(no, dtype)), dtype)


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _mean(x: Traced, axis: Any = None, keepdims: bool = False) -> Traced:
    total = np.sum(x, axis, keepdims=keepdims)
    return total / (x.size // total.size)


def _norm(x: Traced, ord: None = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None:
        raise TypeError("it calls norm with an ord")
    return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda x, axis=None, **options: ufunc.reduce(x, axis, **options)


def _filled(value: Any = None) -> Callable[..., Traced]:
    return lambda x, fill_value=value, *, dtype=None: _made(
        np.broadcast_to(scalars(fill_value, dtype or x.dtype), x.shape), dtype or x.dtype
    )


_COMPOSED: dict[str, Callable[..., Any]] = {
    "where": _where,
    "clip": _clip,
    "mean": _mean,
    "norm": _norm,
    "round": lambda x: np.rint(x).astype(x.dtype),
    "max": _reduction(np.maximum),
    "min": _reduction(np.minimum),
    "any": _reduction(np.logical_or),
    "all": _reduction(np.logical_and),
    "zeros_like": _filled(0),
    "ones_like": _filled(1),
    "full_like": _filled(),
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}
