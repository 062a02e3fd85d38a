"""A URDF as the robot that it describes. MuJoCo parses it, and this mends what that gets wrong."""

import collections
import copy
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, TreeBuilder, tostring
from xml.parsers import expat

import mujoco
import numpy as np

from surefoot.robots import meshes

_COMPILER = {"discardvisual": "false", "inertiafromgeom": "false", "fusestatic": "false"}
_MOVING = ("revolute", "continuous", "prismatic")
_MOMENTS = [f"i{min(a, b)}{max(a, b)}" for a in "xyz" for b in "xyz"]
_LEAST_MASS, _LEAST_RADIUS = 1e-3, 3e-3
_LIMITS = ("lower", "upper", "effort", "velocity")
_STIFF = [0.005, 1], [0.999, 0.9999]
_STAND_IN = Element("sphere", radius="0.01")
_HIDDEN = 3
"""A group of geoms that is not drawn."""


class Urdf:
    """Reads a URDF's text. Its public attributes are those of a `RobotFile`."""

    def __init__(self, text: str, folder: Path, packages: meshes.Packages) -> None:
        robot, self._folder, self._packages = _parse(text), folder, packages
        self.questions: list[str] = []
        self.max_speed: dict[str, float] = {}
        self._repaired = collections.defaultdict[str, list[str]](list)
        self._pieces: dict[str, meshes.Piece] = {}
        self._lost: dict[str, str] = {}
        self._unseen: set[str] = set()

        self._meshdir = _replace_compiler(robot)
        _tidy_shapes(robot)
        for link in robot.findall("link"):
            self._mend_inertia(link)
            for shape in link.findall("visual") + link.findall("collision"):
                self._load_mesh(link, shape)
        joints = [copy.deepcopy(x) for x in robot.findall("joint") if x.get("type") in _MOVING]
        _strip_joints(robot)

        self.spec = mujoco.MjSpec.from_string(tostring(robot, "unicode"))
        self.spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        for joint in joints:
            self._limit(joint)
            self._drive(joint)
        self._weigh_moving_links()
        self._fill_meshes()
        if robot.find("link/inertial") is None:
            self.questions.append("No link has a mass. Give each link an <inertial>.")
        self.questions += [f"The collision mesh {x} {cure}." for cure, x in self._lost.items()]
        self.repairs = [_phrase(*repair) for repair in self._repaired.items()]

    def _mend_inertia(self, link: Element) -> None:
        name, inertial = link.get("name", ""), link.find("inertial")
        if (mass := _number(link.find("inertial/mass"), "value")) < 0:
            raise ValueError(f"the link {name!r} has a mass of {mass}. Give it its true mass.")
        if inertial is None or not mass:
            link[:] = [child for child in link if child.tag != "inertial"]
            if link.find("collision") is not None and name != "world":
                self._repaired["gave no mass to {} without an inertial|link"].append(name)
            return
        entry = _child(inertial, "inertia")
        moments, axes = np.linalg.eigh(np.reshape([_number(entry, x) for x in _MOMENTS], (3, 3)))
        spread = moments.sum() / 2 - moments  # the mass's second moment along each axis
        if spread.min() <= 1e-9 * moments.max() or moments.min() < 1e-13:
            spread = np.maximum(spread, max(mass * _LEAST_RADIUS**2, 1e-12))
            mended = axes * (spread.sum() - spread) @ axes.T
            entry.attrib = dict(zip(_MOMENTS, map(str, mended.ravel()), strict=True))
            self._repaired["mended the impossible inertia of {}|link"].append(name)

    def _load_mesh(self, link: Element, shape: Element) -> None:
        """Put in its place a shape for each piece, whose file's name is its key in `_pieces`."""
        if (mesh := shape.find("geometry/mesh")) is None:
            return
        name, collides = mesh.get("filename", ""), shape.tag == "collision"
        link.remove(shape)
        try:
            if not (path := meshes.find(name, self._folder, self._meshdir, self._packages)):
                raise FileNotFoundError(name)
            pieces = meshes.load(path, collides)
        except (OSError, ValueError) as error:
            if collides:
                self._lost.setdefault(_cure(name, isinstance(error, ValueError)), repr(name))
                SubElement(SubElement(link, "collision"), "geometry").append(_STAND_IN)
            else:
                self._unseen.add(link.get("name", ""))
                self._repaired["left out {} that cannot be read|visual"].append(Path(name).name)
            return
        for piece in pieces:
            known = (key for key, other in self._pieces.items() if other is piece)
            key = next(known, f"mesh_{len(self._pieces)}_.stl")
            self._pieces[key] = piece
            mesh.set("filename", key)
            link.append(own := copy.deepcopy(shape))
            if piece.rgba:
                _child(own, "material").attrib = {"name": key}
                _child(_child(own, "material"), "color").set("rgba", " ".join(map(str, piece.rgba)))

    def _limit(self, element: Element) -> None:
        joint, limit = self.spec.joint(element.get("name")), element.find("limit")
        low, high, effort, speed = (_number(limit, key) for key in _LIMITS)
        if element.get("type") != "continuous" and low < high:
            joint.limited, joint.range = True, [low, high]
        elif element.get("type") != "continuous":
            self._repaired["took an empty range for none at {}|joint"].append(joint.name)
        if 0 < effort < np.inf:
            joint.actfrclimited, joint.actfrcrange = True, [-effort, effort]
        if 0 < speed < np.inf:
            self.max_speed[joint.name] = speed

    def _drive(self, element: Element) -> None:
        """Give a joint a motor, or tie it to the joint that it mimics."""
        name, mimic = element.get("name"), element.find("mimic")
        if mimic is None:
            self.spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        elif self.spec.joint(leader := mimic.get("joint", "")) is None:
            self.questions.append(
                f"{name!r} mimics {leader!r}. Name a moving joint in its <mimic>."
            )
        else:
            tie = self.spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=name, name2=leader)
            tie.data[:5] = _number(mimic, "offset"), _number(mimic, "multiplier", 1), 0, 0, 0
            tie.objtype, tie.solref, tie.solimp[:2] = mujoco.mjtObj.mjOBJ_JOINT, *_STIFF

    def _weigh_moving_links(self) -> None:
        def has_mass(body: mujoco.MjsBody) -> bool:
            return body.mass > 0 or any(has_mass(x) for x in body.bodies if not x.joints)

        for body in self.spec.bodies:
            if body.joints and not has_mass(body):
                body.mass, body.inertia = _LEAST_MASS, [_LEAST_MASS * _LEAST_RADIUS**2] * 3
                body.ipos, body.explicitinertial = [0, 0, 0], True
                self._repaired["gave a gram to {} with no mass|moving link"].append(body.name)

    def _fill_meshes(self) -> None:
        """The spec holds the triangles, and no paths. Visuals take the place of what collides."""
        for mesh in self.spec.meshes:
            vertices, faces, _ = self._pieces[mesh.file]
            mesh.file, mesh.inertia = "", mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
            mesh.uservert, mesh.userface = vertices.ravel().tolist(), faces.ravel().tolist()
        if not all(geom.contype for geom in self.spec.geoms):
            for geom in self.spec.geoms:
                if geom.contype and geom.parent.name not in {"world", *self._unseen}:
                    geom.group = _HIDDEN


def _parse(text: str) -> Element:
    """Without namespaces, since Gazebo's tags use prefixes that many files never declare."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    try:
        parser.Parse(text.rstrip("\0"), True)
    except expat.ExpatError as error:
        raise ValueError(f"its XML is broken: {error}") from error
    robot = builder.close()
    robot[:] = [x for x in robot if x.tag not in ("gazebo", "transmission", "ros2_control")]
    if any(x.tag.startswith("xacro:") or "${" in str(x.attrib) for x in robot.iter()):
        raise ValueError(
            "it is a xacro template. Run `xacro FILE > robot.urdf`, and give that file."
        )
    return robot


def _tidy_shapes(robot: Element) -> None:
    """MuJoCo refuses a shape of no size, and warns of a name that comes twice."""
    names: set[str] = set()
    for link in robot.findall("link"):
        for shape in link.findall("collision") + link.findall("visual"):
            name = shape.get("name", "")
            shape.set("name", "" if name in names or shape.tag == "visual" else name)
            names.add(shape.attrib["name"])
            form = shape.find("geometry/*")
            sizes = [] if form is None else [form.get(x, "1") for x in ("size", "radius", "length")]
            if not min(map(float, " ".join(sizes).split()), default=0):
                link.remove(shape)


def _replace_compiler(robot: Element) -> str:
    """Of the file's own settings for MuJoCo's compiler, only its folder of meshes counts."""
    compiler = _child(_child(robot, "mujoco"), "compiler")
    meshdir, compiler.attrib = compiler.get("meshdir", ""), dict(_COMPILER)
    return meshdir


def _strip_joints(robot: Element) -> None:
    """Limits and mimics are added later. MuJoCo floats a link only from `world`, so any other root
    becomes a frame on the robot."""
    floatable = {"world", *(child.get("link") for child in robot.findall("joint/child"))}
    for joint in robot.findall("joint"):
        joint[:] = [x for x in joint if x.tag not in ("limit", "mimic") and x is joint.find(x.tag)]
        if joint.get("type") == "floating" and _child(joint, "parent").get("link") not in floatable:
            joint.set("type", "fixed")


def _child(parent: Element, tag: str) -> Element:
    """The first child with this tag, which is added if there is none."""
    return SubElement(parent, tag) if (found := parent.find(tag)) is None else found


def _number(element: Element | None, key: str, default: float = 0.0) -> float:
    return default if element is None else float(element.get(key, default))


def _cure(name: str, was_found: bool) -> str:
    if was_found:
        return "cannot be read. Save it as an STL or an OBJ file"
    if match := meshes.IN_A_PACKAGE.fullmatch(name):
        return f"was not found. Pass packages={{{match[1]!r}: FOLDER}} with that package's folder"
    return "was not found. Put it there, starting from the URDF's own folder"


def _phrase(repair: str, parts: list[str]) -> str:
    (what, noun), names = repair.split("|"), list(dict.fromkeys(parts))
    count = f"{len(names)} {noun}{'s' * (len(names) > 1)}"
    return f"{what.format(count)}: {', '.join(names[:4])}{', ...' * (len(names) > 4)}"
