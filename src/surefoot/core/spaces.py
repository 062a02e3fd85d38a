"""Gymnasium spaces as trees of leaves, in the types that tensors arrive in, and as JSON."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import DTypeLike

from surefoot.core import tree
from surefoot.core.errors import ConfigError
from surefoot.core.machine import require_memory
from surefoot.core.tree import Tree

Leaf = Box | Discrete | MultiDiscrete | MultiBinary

_LARGEST_LEAF = 2**26
_WIDER = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}  # PyTorch barely has these


def tensor_dtype(dtype: DTypeLike | None) -> np.dtype:
    """The type in which values of `dtype` reach the user."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32 if dtype.kind == "f" else _WIDER.get(dtype.name, dtype))


def as_tensor_type(values: np.ndarray) -> np.ndarray:
    """An array in that type. What is too large for it becomes its largest value, or infinity."""
    if values.dtype == np.uint64:
        values = values.clip(max=np.iinfo(np.int64).max)
    with np.errstate(over="ignore"):
        return np.asarray(values, tensor_dtype(values.dtype))


def as_tree(space: Space) -> Tree:
    """A dict or tuple of leaf spaces, shaped as the space's values are."""
    if isinstance(space, Dict):
        return {key: as_tree(child) for key, child in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(as_tree(child) for child in space.spaces)
    if isinstance(space, Leaf):
        return space
    raise ConfigError(
        f"The space {space} has no fixed shape, so it cannot be a tensor. Pass a factory that "
        "wraps the env to use only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple "
        "(see gymnasium.wrappers.FilterObservation)."
    )


def by_path(space: Space) -> dict[str, Leaf]:
    """The leaf spaces by path, such as `"camera/left"`."""
    layout = as_tree(space)
    leaves = tree.paths(layout)
    if len(leaves) < len(tree.leaves(layout)):
        raise ConfigError(
            f"Two entries of {space} have the same path, once their keys are joined by '/'. "
            "Rename one of them."
        )
    return leaves


def from_tree(spaces: Tree) -> Space:
    """The inverse of `as_tree`."""
    if isinstance(spaces, dict):
        return Dict([(key, from_tree(child)) for key, child in spaces.items()])
    if isinstance(spaces, (tuple, list)):
        return Tuple([from_tree(child) for child in spaces])
    return spaces


def as_delivered(space: Space) -> Space:
    """An observation space with the types that its tensors have."""

    def convert(leaf: Space) -> Space:
        if not isinstance(leaf, Box) or leaf.dtype == tensor_dtype(leaf.dtype):
            return leaf
        low, high = as_tensor_type(leaf.low), as_tensor_type(leaf.high)
        return Box(low, high, dtype=low.dtype.type)

    return from_tree(tree.map(convert, as_tree(space)))


def unbounded(shape: tuple[int, ...], dtype: Any) -> Box:
    """The space of every array of this shape and type."""
    dtype = tensor_dtype(dtype)
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Box(low, high, shape, dtype)


def of_batch(batch: Tree) -> Space:
    """The unbounded space of one row of a tree of `[N, ...]` arrays."""
    return from_tree(tree.map(lambda x: unbounded(tuple(x.shape[1:]), x.dtype), batch))


def zeros(space: Space, count: int) -> Tree:
    """A batch of zeros with the space's shapes and types."""
    return tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), as_tree(space))


def space_nbytes(space: Space) -> int:
    """The bytes that one value of a space takes."""
    return sum(leaf.nbytes for leaf in tree.leaves(zeros(space, 1)))


def integer_range(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest values of a leaf space."""
    if isinstance(leaf, Box):
        return leaf.low, leaf.high
    if isinstance(leaf, MultiBinary):
        return np.zeros(leaf.shape, np.int64), np.ones(leaf.shape, np.int64)
    count = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    return np.asarray(leaf.start), np.asarray(leaf.start + (count - 1))


def one_hot_code(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """For a discrete leaf: feature i says whether its entry `source[i]` holds `value[i]`."""
    low, high = (bound.ravel().astype(np.int64) for bound in integer_range(leaf))
    require_memory(64 * int((high - low + 1).sum()), f"A one-hot code of {leaf}", "Use a Box.")
    value = np.concatenate([a + np.arange(b - a + 1) for a, b in zip(low, high, strict=True)])
    return np.repeat(np.arange(len(low)), high - low + 1), value


def same(a: Space, b: Space) -> bool:
    """Whether two spaces hold the same values, in whatever order their keys come."""
    return bool(tree.paths(as_tree(a)) == tree.paths(as_tree(b)))


def to_json(space: Any) -> dict[str, Any]:
    """Describe a space in JSON values."""
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, to_json(s)] for key, s in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(child) for child in space.spaces]}
    low, high = integer_range(space)
    kind = next(k for k in (Box, Discrete, MultiDiscrete, MultiBinary) if isinstance(space, k))
    return {
        "type": kind.__name__,
        "shape": [int(size) for size in space.shape],
        "dtype": space.dtype.name,
        "low": _compact(low),
        "high": _compact(high),
    }


def from_json(spec: dict[str, Any]) -> Space:
    """The inverse of `to_json`. It refuses a leaf so large that the file must be damaged."""
    if spec["type"] == "Dict":
        return Dict([(key, from_json(child)) for key, child in spec["spaces"]])
    if spec["type"] == "Tuple":
        return Tuple([from_json(child) for child in spec["spaces"]])
    shape, dtype = tuple(spec["shape"]), np.dtype(spec["dtype"]).type
    if np.prod(shape, dtype=float) > _LARGEST_LEAF:
        raise ValueError(f"a space has the absurd shape {shape}")
    low, high = (np.full(shape, spec[end], dtype) for end in ("low", "high"))
    if spec["type"] == "Discrete":
        return Discrete(int(high - low + 1), start=int(low), dtype=dtype)
    if spec["type"] == "MultiDiscrete":
        return MultiDiscrete(high - low + 1, dtype, start=low)
    if spec["type"] == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    return Box(low, high, shape, dtype)


def _compact(bound: np.ndarray) -> Any:
    uniform = bound.size and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if uniform else bound.tolist()
