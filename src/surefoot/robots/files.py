"""A robot's file, as its maker publishes it, read into an `MjSpec`."""

import os
import re
from pathlib import Path
from typing import NamedTuple, TypeAlias

import mujoco

from surefoot import ConfigError
from surefoot.robots.meshes import Packages
from surefoot.robots.urdf import Urdf

Source: TypeAlias = str | os.PathLike[str] | mujoco.MjSpec


class RobotFile(NamedTuple):
    spec: mujoco.MjSpec
    """A fresh copy that compiles, with a name for every body and joint."""
    repairs: list[str]
    """A phrase for each kind of repair, with the parts that it touched."""
    questions: list[str]
    """What cannot be worked out, with its cure. If there is any, `spec` is only a stand-in."""
    max_speed: dict[str, float]
    """A URDF's limits on its joints' speeds."""


def read(source: Source, packages: Packages | None = None) -> RobotFile:
    """Read an MJCF or a URDF, whatever its suffix. No floor, free joint or armature is added.

    Args:
        source: The file's path, or a spec to copy.
        packages: Folders by ROS package name, for meshes that are not found from the file's place.
    """
    if not isinstance(source, str | os.PathLike | mujoco.MjSpec):
        raise ConfigError(
            "A robot is built from a copy of its model, so give the path of an MJCF or URDF file, "
            f"or an MjSpec, and not {type(source).__name__}."
        )
    is_spec = isinstance(source, mujoco.MjSpec)
    where = "the MjSpec" if is_spec else str(source)[:200]
    try:
        if isinstance(source, mujoco.MjSpec):
            robot = RobotFile(source.copy(), [], [], {})
        else:
            robot = _read_file(Path(os.path.abspath(os.path.expanduser(source))), packages or {})
        robot.spec.compiler.fusestatic = False  # which would merge the feet into the shins
        for kind, parts in (("body", robot.spec.bodies), ("joint", robot.spec.joints)):
            for index, part in enumerate(parts):
                part.name = part.name or f"{kind}_{index}"
        robot.spec.compile()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ConfigError(f"Cannot load {where}: {reason}") from error
    return robot


def _read_file(path: Path, packages: Packages) -> RobotFile:
    whole = path.read_text("utf-8-sig", errors="replace")
    text = re.sub(r"<!--.*?-->|<\?.*?\?>", lambda x: "\n" * x[0].count("\n"), whole, flags=re.S)
    if re.match(r"\s*(<!DOCTYPE[^>]*>\s*)?<robot\b", text):
        urdf = Urdf(text, path.parent, packages)
        return RobotFile(urdf.spec, urdf.repairs, urdf.questions, urdf.max_speed)
    if "<mujoco" not in text:
        raise ValueError(
            "it is neither an MJCF (<mujoco>) nor a URDF (<robot>). Convert it to one."
        )
    # MuJoCo goes by the suffix, so it is given the text under a name that it knows.
    alias = str(path if path.suffix == ".xml" else path.with_name(f"{path.name}.xml"))
    given = {} if alias == str(path) else {"include": {alias: whole.encode()}}
    return RobotFile(mujoco.MjSpec.from_file(alias, **given), [], [], {})
