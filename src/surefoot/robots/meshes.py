"""A URDF's meshes: where they lie, and their triangles in any format that trimesh reads."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Packages: TypeAlias = Mapping[str, str | os.PathLike[str]]
IN_A_PACKAGE = re.compile(r"(?:package://|model://|(?:file://)?\$\(find )([^/)]+)\)?/(.+)")

_DETAIL = 80
"""A visual keeps one vertex in each cell of a grid with this many cells along its diagonal. A
maker's own meshes can have a million faces, which would add seconds to every compile."""


class Piece(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    rgba: tuple[float, ...] | None


def find(name: str, folder: Path, meshdir: str, packages: Packages) -> Path | None:
    """The file that a URDF in `folder` means by `name`."""
    name = name.replace("\\", "/")
    if not (match := IN_A_PACKAGE.fullmatch(name)):
        name = name.removeprefix("file://")
        beside = folder / meshdir
        places = [beside / name, folder / name, folder.parent / name, beside / Path(name).name]
    elif match[1] in packages:
        places = [Path(packages[match[1]]).expanduser() / match[2]]
    else:
        parts = [match[1], *Path(match[2]).parts]
        above = [x for start in (folder, folder.resolve()) for x in (start, *start.parents)]
        places = [x.joinpath(*parts) for x in above]
        # The robot's folder may have been copied out of its package, or the package renamed.
        places += [x.joinpath(*parts[parts.index(x.name) + 1 :]) for x in above if x.name in parts]
        places += [x / match[2] for x in above[:3] if _may_be(x, match[1])]
    return next(filter(os.path.isfile, places), None)


def _may_be(folder: Path, package: str) -> bool:
    manifest = folder / "package.xml"
    return not manifest.is_file() or f"<name>{package}<" in manifest.read_text(errors="replace")


def load(path: Path, collides: bool) -> list[Piece]:
    """The convex hull, which is what MuJoCo collides, or else a coarse piece for each colour."""
    return _load(path, path.stat().st_mtime_ns, collides)


@functools.lru_cache(256)
def _load(path: Path, modified: int, collides: bool) -> list[Piece]:
    import trimesh  # which is slow to import, and of no use to an MJCF

    try:
        scene = trimesh.load_scene(path, process=False)
        parts: list[Any] = [x for x in scene.dump() if isinstance(x, trimesh.Trimesh)]
        metres = trimesh.units.unit_conversion(scene.units or "meters", "meters")
        if collides:
            hull = trimesh.convex.convex_hull(np.concatenate([x.vertices for x in parts]) * metres)
            return [Piece(hull.vertices, hull.faces, None)]
        colours, pieces = [_colour(x.visual) for x in parts], []
        for rgba in dict.fromkeys(colours):
            corners = [x.triangles for x, own in zip(parts, colours, strict=True) if own == rgba]
            pieces += _coarse(np.concatenate(corners) * metres, scene.scale * metres, rgba)
        return [pieces[0], *pieces[1:]]
    except Exception as error:  # each format's reader has errors of its own
        raise ValueError(f"{path} holds no mesh that can be read") from error


def _colour(visual: Any) -> tuple[float, ...] | None:
    material: Any = getattr(visual, "material", None)
    return tuple(material.main_color / 255) if getattr(material, "name", None) else None


def _coarse(triangles: np.ndarray, size: float, rgba: tuple[float, ...] | None) -> list[Piece]:
    points = triangles.reshape(-1, 3)
    cells = ((points - points.min(0)) / size * _DETAIL).astype(int) @ (2 * _DETAIL) ** np.arange(3)
    _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
    vertices = np.transpose([np.bincount(cell, axis) / counts for axis in points.T])
    faces = cell.reshape(-1, 3)
    faces = np.unique(faces[(faces != np.roll(faces, 1, 1)).all(1)], axis=0)
    return [Piece(vertices, faces, rgba)] if len(faces) and len(vertices) > 3 else []
