"""Trees: a leaf, or dicts, tuples, lists and dataclasses of trees. `None` holds no leaf."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Tree = Any


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Apply `fn` to each leaf of `tree` and the matching leaves of `rest`, matched by key."""
    if _is_leaf(type(tree)):  # type: ignore[arg-type]
        return fn(tree, *rest)
    if isinstance(tree, dict):
        if not rest:
            return {key: map(fn, value) for key, value in tree.items()}
        return {key: map(fn, value, *[r[key] for r in rest]) for key, value in tree.items()}
    if isinstance(tree, (tuple, list)):
        parts = [map(fn, *children) for children in zip(tree, *rest, strict=True)]
        return tree._make(parts) if hasattr(tree, "_make") else type(tree)(parts)
    if tree is None:
        return None
    return type(tree)(**map(fn, _fields(tree), *[_fields(r) for r in rest]))


def leaves(tree: Tree) -> list[Any]:
    """The leaves, in the order that `map` visits them."""
    if _is_leaf(type(tree)):  # type: ignore[arg-type]
        return [tree]
    found: list[Any] = []
    map(found.append, tree)
    return found


def unflatten(like: Tree, new_leaves: Iterable[Any]) -> Tree:
    """A tree shaped as `like` that holds `new_leaves`: the inverse of `leaves`."""
    remaining = iter(new_leaves)
    return map(lambda _: next(remaining), like)


def paths(tree: Tree) -> dict[str, Any]:
    """The leaves by path, such as `"camera/left"` or `"0"`, in the order of `leaves`."""
    return {"/".join(path): leaf for path, leaf in _walk(tree, ())}


def _walk(tree: Tree, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if hasattr(type(tree), "__dataclass_fields__"):
        tree = _fields(tree)
    if isinstance(tree, (dict, tuple, list)):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _walk(child, (*path, str(key)))
    elif tree is not None:
        yield path, tree


@functools.cache  # trees are walked on every env step
def _is_leaf(kind: Any) -> bool:
    is_record = hasattr(kind, "__dataclass_fields__")
    return not (is_record or kind is type(None) or issubclass(kind, (dict, tuple, list)))


def _fields(record: Any) -> Mapping[str, Any]:
    return {name: getattr(record, name) for name in _field_names(type(record))}  # type: ignore[arg-type]


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]
