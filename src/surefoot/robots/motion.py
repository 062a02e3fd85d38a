"""Reads a motion as people have it: a CSV file, an `.npz` as mjlab writes it, or an array."""

import csv
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from surefoot import ConfigError, TooLargeError, read_setting

Motion: TypeAlias = str | os.PathLike[str] | np.ndarray | Sequence[Sequence[float]]

LONGEST = 240.0
"""In seconds."""
_MOST_BYTES = 200_000_000
_COUNTERS = ("", "frame", "index", "step", "t", "time", "timestamp")
_TO_WXYZ = [0, 1, 2, 6, 3, 4, 5]


class Frames(NamedTuple):
    rows: np.ndarray
    """The trunk's position, its quaternion as wxyz, and the joints in the model's order."""
    fps: float
    order: str
    """That in which its source was taken to have the quaternion."""


def read_motion(motion: Motion | None, fps: float | None, joints: Sequence[str]) -> Frames:
    fps = read_setting("fps", fps, float | None, above=0)
    if motion is None:
        raise ConfigError("Give a clip to copy, as in: --env-kwargs motion=kick.csv fps=30")
    name, order = "the array", "wxyz"
    try:
        if isinstance(motion, str | os.PathLike):
            name = (path := Path(motion).expanduser()).name
            if zipfile.is_zipfile(_within_size(path)):
                rows, fps = _read_npz(path, fps)
            else:
                rows, order = _read_csv(path, joints), "xyzw"
        else:
            rows = np.array(motion, float)
        _require_shape(rows, joints)
    except (OSError, ValueError, TypeError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the motion in {name}: {reason}") from error
    if fps is None:
        raise ConfigError(f"Pass fps, the frames a second of {name}. It is usually 30 or 60.")
    if (seconds := (len(rows) - 1) / fps) > LONGEST:
        raise TooLargeError(
            f"{name} lasts {seconds:.0f} s at {fps:g} fps, and the longest clip is "
            f"{LONGEST:.0f} s. Check fps, or give a part of it."
        )
    return Frames(rows, fps, order)


def _within_size(path: Path) -> Path:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > _MOST_BYTES:
        raise TooLargeError(
            f"{path.name} has {size / 1e6:,.0f} MB, and the longest clip is {LONGEST:.0f} s. "
            "Give a part of it."
        )
    return path


def _require_shape(rows: np.ndarray, joints: Sequence[str]) -> None:
    if rows.ndim != 2 or len(rows) < 2:
        raise ValueError(f"it needs a row for each of several frames, not the shape {rows.shape}.")
    if rows.shape[1] != 7 + len(joints):
        raise ValueError(
            f"it has {rows.shape[1] - 7} joints after the 7 numbers of the trunk's position and "
            f"quaternion, and the robot has {len(joints)}. Give a clip for this robot."
        )
    if (bad := ~np.isfinite(rows).all(1)).any():
        raise ValueError(f"frame {bad.argmax() + 1} has a value that is not finite.")
    if (bad := np.abs(np.linalg.norm(rows[:, 3:7], axis=1) - 1) > 0.05).any():
        raise ValueError(
            f"columns 4 to 7 of frame {bad.argmax() + 1} are no quaternion of length 1. A row is "
            "the trunk's position, its quaternion, and then the joints."
        )


def _read_npz(path: Path, fps: float | None) -> tuple[np.ndarray, float | None]:
    with np.load(path, allow_pickle=False) as file:
        if lacking := {"body_pos_w", "body_quat_w", "joint_pos"} - set(file):
            raise ValueError(f"it lacks {', '.join(sorted(lacking))}, which mjlab's files have.")
        trunk = [
            file[name][:, :1].reshape(len(file[name]), -1) for name in ("body_pos_w", "body_quat_w")
        ]
        own = read_setting("its fps", file["fps"].item(), float, above=0) if "fps" in file else fps
        if fps and not np.isclose(fps, own):  # type: ignore[arg-type]
            raise ValueError(f"it has {own:g} frames a second, not {fps:g}. Leave fps out.")
        return np.hstack([*trunk, file["joint_pos"]], dtype=float), own


def _read_csv(path: Path, joints: Sequence[str]) -> np.ndarray:
    lines = [x for x in path.read_text("utf-8-sig").splitlines() if x.strip(" \t,;")]
    separator = next((x for x in ";\t," if x in "".join(lines[-1:])), " ")
    stripped = [line.lstrip("# ").rstrip(f" {separator}") for line in lines]
    table = list(csv.reader(stripped, delimiter=separator, skipinitialspace=True))
    width = len(table[-1]) if table else 0
    table = [x for x, line in zip(table, lines, strict=True) if line[0] != "#" or len(x) == width]
    header = table.pop(0) if table and _is_header(table[0]) else None
    rows = np.zeros((len(table), width))
    for index, cells in enumerate(table):
        try:
            rows[index] = np.reshape([float(x.replace(",", ".")) for x in cells], width)
        except ValueError as error:
            raise ValueError(
                f"frame {index + 1} is not {width} numbers, as the last is."
            ) from error
    if header and len(header) != width:
        raise ValueError(f"its header has {len(header)} columns, and its last row has {width}.")
    rows = rows[:, _columns(header, joints)] if header else rows
    return np.hstack([rows[:, _TO_WXYZ], rows[:, 7:]]) if rows.shape[1] > 7 else rows


def _is_header(cells: list[str]) -> bool:
    """Names, or the numbers 0, 1, 2 and so on that pandas writes for them."""
    is_named = not any(re.fullmatch(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", x, re.I) for x in cells)
    return is_named or [x for x in cells if x][:7] == list("0123456")


def _columns(header: list[str], joints: Sequence[str]) -> list[int]:
    """Those of a plain file. The trunk's, and the joints', go by name if any has one."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]|joint|dof|\(.*\)", "", name.lower())

    names = {index: plain(x) for index, x in enumerate(header) if plain(x) not in _COUNTERS}
    wanted, places = list(map(plain, joints)), {name: index for index, name in names.items()}
    named = [places[name] for name in wanted if name in places]
    if 0 < len(named) < len(joints) and not all(map(str.isdigit, wanted)):
        lacking = [x for x, name in zip(joints, wanted, strict=True) if name not in places]
        raise ValueError(f"it names some of the robot's joints, but not {', '.join(lacking)}.")
    named = named if len(named) == len(joints) else list(names)[7:]
    rest = [index for index in names if index not in named]
    found = {"q" * bool(re.search("q|rot|ori", names[x])) + names[x][-1]: x for x in rest}
    trunk = [found[x] for x in ("x", "y", "z", "qx", "qy", "qz", "qw") if x in found]
    if len(trunk) != 7 and len(rest) != 7:
        others = ", ".join(header[index] for index in rest)
        raise ValueError(f"besides its joints it needs x, y, z, qx, qy, qz and qw, not {others}.")
    return (trunk if len(trunk) == 7 else rest) + named
