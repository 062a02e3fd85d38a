"""The checkpoint file: one safetensors file with a JSON tree that refers to its tensors.

The format is described in docs/checkpoints.md. Reading one runs and imports nothing that it names.
"""

import contextlib
import functools
import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from surefoot import __version__
from surefoot.checkpoints.migrations import FORMAT_VERSION, migrate
from surefoot.core import tree
from surefoot.core.errors import CheckpointError, brief
from surefoot.core.files import HeldOpenError, PathLike, as_path, replacing, rescue_path
from surefoot.core.tree import Tree
from surefoot.envs.description import Description

LATEST = "checkpoint.safetensors"
"""The name of a run folder's latest checkpoint."""

_REPLAY = "_extra_state/columns/"
"""In the names of a replay buffer's tensors, which it only ever copies into its own."""
_PIECE = 2**21
"""The bytes of a `StoredTensor` that are read at a time."""
_OTHER_FORMATS = {
    b"PK\3\4": "a zip archive, such as torch.save writes",
    b"\x80": "a pickle",
    b"\x08": "an ONNX model",
}
_TYPES = {
    **{f"F{kind.itemsize * 8}": kind for kind in (torch.float16, torch.float32, torch.float64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
}

Owner = Literal["surefoot", "user"]


class RankState(TypedDict):
    """What one process needs, beside the policy, to train on."""

    attributes: dict[str, Tree]
    env: dict[str, Tree] | None
    random: dict[str, Tensor]
    compiler: dict[str, Tree]
    statistics: dict[str, Tree]
    settings_read: list[str]


class Best(TypedDict):
    score: float
    by: str
    """What was scored, and where. Scores compare only if this is the same."""


class Checkpoint(TypedDict):
    agent: str
    owner: Owner
    module: str | None
    """Where the class was defined. It tells a user's classes apart, and is never imported."""
    config: dict[str, Tree]
    config_class: NotRequired[str]
    observation_space: dict[str, Tree]
    action_space: dict[str, Tree]
    env: Description
    networks: list[str]
    seed: int
    steps: int
    compiled: bool
    versions: dict[str, str]
    policy: dict[str, Tensor]
    training: list[RankState] | None
    run: str | None
    """The `config.toml` of the run that the agent last trained in."""
    best: NotRequired[Best]
    """Only in a run's best policy."""


class _OpenFile(io.FileIO):
    """A file that stays open for as long as a `StoredTensor` needs it."""

    def __del__(self) -> None:
        self.close()


class StoredTensor:
    """Stands for a tensor in `target.copy_(stored)`. Any other use reads all of it.

    The copy goes a piece at a time. safetensors itself reads only whole tensors, or maps the file,
    and either way holds as much memory again as the tensor takes.
    """

    def __init__(self, file: _OpenFile, start: int, shape: list[int], dtype: torch.dtype) -> None:
        self._file, self._start = file, start
        self.shape, self.dtype = torch.Size(shape), dtype

    def __len__(self) -> int:
        return self.shape[0]

    def pieces(self) -> Iterator[Tensor]:
        """Its rows in order, some at a time. Each piece overwrites the one before."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        rows = max(1, _PIECE // row_bytes)
        space, file = torch.empty(rows * row_bytes, dtype=torch.uint8), self._file
        for first in range(0, len(self), rows):
            piece = space[: (len(self) - first) * row_bytes]
            file.seek(self._start + first * row_bytes)
            if file.readinto(piece.numpy().data) != len(piece):
                raise ValueError("the file was cut short while it was being read")
            yield piece.view(self.dtype).view(-1, *self.shape[1:])

    def read(self) -> Tensor:
        return self._fill(torch.empty(self.shape, dtype=self.dtype))

    def _fill(self, target: Tensor) -> Tensor:
        first = 0
        for piece in self.pieces():
            target[first : first + len(piece)] = piece
            first += len(piece)
        return target

    def __reduce__(self) -> tuple[Callable[[Tensor], Tensor], tuple[Tensor]]:
        return Tensor.detach, (self.read(),)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Tree],
        types: object,
        args: tuple[Tree, ...] = (),
        kwargs: Mapping[str, Tree] | None = None,
    ) -> Tree:
        if function is Tensor.copy_ and args[0].shape == args[1].shape:
            return args[1]._fill(args[0])
        whole = tree.map(lambda x: x.read() if isinstance(x, cls) else x, (args, kwargs or {}))
        return function(*whole[0], **whole[1])


@functools.cache
def package_versions() -> dict[str, str]:
    """An exact resume holds only on these."""
    packages = ("torch", "numpy", "gymnasium", "mujoco")
    return {"surefoot": __version__} | {name: version(name) for name in packages}


def locate(path: PathLike) -> PathLike:
    """A run folder stands for its latest checkpoint."""
    return as_path(path) / LATEST if as_path(path).is_dir() else path


def write(path: PathLike, content: Checkpoint) -> None:
    """Write a tree of tensors, arrays and JSON values. On any failure the old file stays whole."""
    if as_path(path).is_dir():
        raise CheckpointError(f"{path} is a folder. Name a file, such as agent.safetensors.")
    tensors: dict[str, Tensor] = {}
    text = json.dumps(_encode(content, "", tensors, {}))
    _unshare(tensors)
    metadata = {
        "format": "surefoot",
        "version": str(FORMAT_VERSION),
        "content": text,
        "crc32": _checksum(text, tensors),
    }
    try:
        with replacing(as_path(path), rescue=True) as temporary:
            save_file(tensors, temporary, metadata)
    except HeldOpenError as error:
        raise CheckpointError(
            f"{path} cannot be replaced ({error.strerror}), so the new checkpoint is "
            f"{rescue_path(as_path(path))}. Close what has the old one open, and rename the new."
        ) from error
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{path} could not be written ({brief(error)}). Any earlier file there is intact. "
            "Free some disk space, or choose another path."
        ) from error


def read(path: PathLike) -> Checkpoint:
    """What `write` stored, in the current format, with its tensors on the CPU.

    A large replay buffer comes as `StoredTensor`s, so that it is never in memory twice.
    """
    if not as_path(path).is_file():
        raise CheckpointError(f"There is no checkpoint file at {path}. Check the path.")
    try:
        metadata, tensors = _open(as_path(path))
        if metadata["crc32"] != _checksum(metadata["content"], tensors):
            raise ValueError("its checksum does not match")
        content = _decode(json.loads(metadata["content"]), tensors)
        migrate(content, int(metadata["version"]))
        return content
    except CheckpointError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise _of_another_library(as_path(path)) or damaged(path, error) from error


def peek(path: Path) -> tuple[Tree, int] | None:
    """A file's content as it is stored, without tensors, and its version. None if it has none."""
    with (
        contextlib.suppress(SafetensorError, OSError, ValueError, KeyError, TypeError),
        safe_open(path, "pt", backend="pread") as file,
    ):
        return json.loads(file.metadata()["content"]), int(file.metadata()["version"])
    return None


def read_env(path: Path) -> Description | None:
    """The description of a checkpoint's env, less its attributes, if it records a world."""
    found = peek(path)
    stored = found[0].get("env", {}) if found else {}
    if "world" not in stored:
        return None
    return _decode(stored | {"attributes": {}, "unsaved": []}, {})


def damaged(path: PathLike, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged, cut short, or not a Surefoot checkpoint ({brief(error)}). Copy it "
        "again from its source, or use an earlier checkpoint."
    )


def _of_another_library(path: Path) -> CheckpointError | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(9)
        kind = next((x for first, x in _OTHER_FORMATS.items() if start.startswith(first)), None)
        if zipfile.is_zipfile(file) and "policy.pth" in zipfile.ZipFile(file).namelist():
            kind = "a Stable-Baselines3 model"
        if kind and not start.endswith(b"\0\0\0\0{"):  # as a safetensors file's first bytes do
            cure = "Give a run folder, or a file that agent.save() wrote."
            return CheckpointError(f"{path} is {kind}, not a Surefoot checkpoint. {cure}")
    return None


def _open(path: Path) -> tuple[dict[str, str], dict[str, Tensor | StoredTensor]]:
    while True:
        source = _OpenFile(path)
        with safe_open(path, "pt", backend="pread") as file:
            if not os.path.samestat(os.fstat(source.fileno()), path.stat()):
                continue  # a run saved in between, and these are two files
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            large = _large_tensors(source)
            others = {name: file.get_tensor(name) for name in set(file.keys()) - set(large)}
            return metadata, {**others, **large}


def _large_tensors(file: _OpenFile) -> dict[str, StoredTensor]:
    """Those of replay buffers. The library must have checked the header."""
    size = int.from_bytes(file.read(8), "little")
    found = {}
    for name, entry in json.loads(file.read(size)).items():
        if _REPLAY in name and entry["dtype"] in _TYPES:
            start, end = (8 + size + offset for offset in entry["data_offsets"])
            if end - start > _PIECE and entry["shape"]:
                found[name] = StoredTensor(file, start, entry["shape"], _TYPES[entry["dtype"]])
    return found


def _check_format(path: PathLike, metadata: dict[str, str]) -> None:
    if metadata.get("format") != "surefoot":
        raise CheckpointError(
            f"{path} is a safetensors file, but not a Surefoot checkpoint. Give a file written by "
            "agent.save() or by a run."
        )
    if int(metadata["version"]) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {metadata['version']}, which is newer than this "
            f"Surefoot's {FORMAT_VERSION}. Upgrade Surefoot."
        )


def _checksum(text: str, tensors: Mapping[str, Tensor | StoredTensor]) -> str:
    crc = zlib.crc32(text.encode())
    for _, tensor in sorted(tensors.items()):
        for piece in tensor.pieces() if isinstance(tensor, StoredTensor) else [tensor]:
            if piece.numel():
                flat = piece.as_strided([piece.numel()], [1])
                crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _unshare(tensors: dict[str, Tensor]) -> None:
    """safetensors refuses tensors that share memory. Of those, all but the largest are copied."""
    storages = set()
    for name in sorted(tensors, key=lambda name: -tensors[name].nbytes):
        storage = tensors[name].untyped_storage().data_ptr()
        if storage in storages:
            tensors[name] = tensors[name].clone()
        storages.add(storage)


def _encode(value: Tree, path: str, tensors: dict[str, Tensor], seen: dict[object, str]) -> Tree:
    def child(key: object, item: Tree) -> Tree:
        return _encode(item, f"{path}/{key}" if path else str(key), tensors, seen)

    if isinstance(value, StoredTensor):
        value = value.read()
    if isinstance(value, Tensor):
        # A module that is reachable by two names is stored once.
        identity = value.device, value.data_ptr() or path, value.shape, value.stride(), value.dtype
        if identity not in seen:
            seen[identity] = path if path not in tensors else f"{path}#{len(tensors)}"
            tensors[seen[identity]] = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return {"$tensor": seen[identity]}
    if isinstance(value, np.ndarray):
        shareable = value.flags.writeable and min(value.strides, default=0) >= 0
        tensor = torch.from_numpy(value if shareable and value.flags.c_contiguous else value.copy())
        return {"$array": _encode(tensor, path, tensors, {})}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: child(key, item) for key, item in value.items()}
        return {"$items": [[child("key", key), child(key, item)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        items = [child(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise CheckpointError(f"{path} cannot be saved: a {type(value).__name__} is not plain data.")


def _decode(value: Tree, tensors: Mapping[str, Tensor | StoredTensor]) -> Tree:
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": tensor}:
            return _decode(tensor, tensors).numpy()
        case {"$tuple": items}:
            return tuple(_decode(items, tensors))
        case {"$items": pairs}:
            return dict(_decode(pairs, tensors))
        case dict():
            return {key: _decode(item, tensors) for key, item in value.items()}
        case list():
            return [_decode(item, tensors) for item in value]
    return value
