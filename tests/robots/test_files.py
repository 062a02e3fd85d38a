"""Robots' files are read as their makers mean them."""

import codecs

import legged
import mujoco
import numpy as np
import pytest
import trimesh

import surefoot as sf
from surefoot.robots.files import read

BOX = '<box size="0.15 0.1 0.15"/>'
DOG_MASS = 5 + 4 * (0.4 + 0.6 + 0.3 + 0.05)


def inertial(mass=1, moments=(0.01, 0.01, 0.01)):
    xx, yy, zz = moments
    return f"""<inertial><mass value="{mass}"/>
      <inertia ixx="{xx}" iyy="{yy}" izz="{zz}" ixy="0" ixz="0" iyz="0"/></inertial>"""


def shape(kind, geometry, name=""):
    return f'<{kind} name="{name}"><geometry>{geometry}</geometry></{kind}>'


def mesh(kind, filename, scale="1 1 1"):
    return shape(kind, f'<mesh filename="{filename}" scale="{scale}"/>')


def limb(name, inside, kind="fixed", more="", parent="base"):
    return f"""<link name="{name}">{inside}</link><joint name="{name}_joint" type="{kind}">
      <parent link="{parent}"/><child link="{name}"/>{more}</joint>"""


def dog(folder, *parts, name="dog.urdf"):
    folder.mkdir(parents=True, exist_ok=True)
    path = legged.urdf(folder / name)
    path.write_text(path.read_text().replace("</robot>", "".join(parts) + "</robot>"))
    return path


def cube(path, side=0.1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.creation.box([side] * 3).export(path, **options)
    return path


def extent(model, body):
    """The size of the first mesh on a body, along the body's axes."""
    geom = model.geom(model.body(body).geomadr[0])
    first, count = model.mesh_vertadr[geom.dataid[0]], model.mesh_vertnum[geom.dataid[0]]
    turn = np.zeros(9)
    mujoco.mju_quat2Mat(turn, geom.quat)
    return np.ptp(model.mesh_vert[first : first + count] @ turn.reshape(3, 3).T, axis=0)


def test_a_sound_urdf_gets_motors_and_nothing_else(tmp_path):
    spec, repairs, questions, max_speed = read(dog(tmp_path))
    model = spec.compile()
    joints = [model.joint(index).name for index in range(model.njnt)]
    assert (repairs, questions, max_speed) == ([], [], dict.fromkeys(joints, 20))
    assert sorted(model.actuator(index).name for index in range(model.nu)) == sorted(joints)
    assert (model.nv, model.nlight, model.body_geomnum[0], model.dof_armature.max()) == (
        12,
        0,
        0,
        0,
    )
    assert model.body_mass.sum() == pytest.approx(DOG_MASS)
    assert model.body("FL").mass == pytest.approx(0.05)
    assert model.opt.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    assert model.joint("FL_shin_joint").range.tolist() == [-2.7, -0.6]
    data = mujoco.MjData(model)
    data.ctrl[:2] = 3, -1000
    mujoco.mj_forward(model, data)
    assert data.qfrc_actuator[:3].tolist() == [3, -20, 0]


@pytest.mark.parametrize("name", ["DOG.XML", "dog.URDF", "dog.mjcf", "dog"])
@pytest.mark.parametrize("is_urdf", [False, True])
def test_a_file_is_known_by_its_content(tmp_path, monkeypatch, name, is_urdf):
    cube(tmp_path / "parts/cube.stl")
    (tmp_path / "legs.xml").write_text(legged.quadruped().to_xml())
    text = """<mujoco><include file="legs.xml"/><compiler meshdir="parts"/>
      <asset><mesh file="cube.stl"/></asset></mujoco>"""
    text = dog(tmp_path, name="plain").read_text() if is_urdf else text
    text = f'\n<?xml version="1.0"?>\n<!-- <robot> or <mujoco> -->\n{text}'.replace("\n", "\r\n")
    (tmp_path / name).write_bytes(codecs.BOM_UTF8 + text.encode())
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    model = read(f"~/{name}").spec.compile()
    assert (model.nu, model.nmesh) == (12, 0 if is_urdf else 1)


def test_a_spec_is_copied_and_its_parts_are_named():
    source = legged.biped()
    model = read(source).spec.compile()
    assert all(model.body(index).name for index in range(model.nbody))
    assert all(model.joint(index).name for index in range(model.njnt))
    assert not all(body.name for body in source.bodies)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<robot name="a"><xacro:include filename="leg.xacro"/></robot>', "xacro FILE"),
        ('<robot name="a"><link name="${side}_leg"/></robot>', "xacro FILE"),
        ('<robot name="a">\n<link name="a"></robot>', "XML is broken.*line 2"),
        ('<sdf version="1.6"/>', "neither an MJCF"),
        (f'<robot name="a"><link name="a">{inertial(-1)}</link></robot>', "'a' has a mass of -1"),
        ("<mujoco><worldbody><geom/></worldbody></mujoco>", "size"),
        (None, "No such file"),
    ],
)
def test_what_cannot_load_is_refused(tmp_path, text, words):
    if text:
        (tmp_path / "bad.urdf").write_text(text)
    with pytest.raises(sf.ConfigError, match=f"bad.urdf.*{words}"):
        read(tmp_path / "bad.urdf")


def test_what_other_programs_allow_is_read(tmp_path):
    gazebo = "<gazebo><sensor:camera name='${x}'/></gazebo>"
    shapes = shape("visual", '<sphere radius="0"/>') + 2 * shape("collision", BOX, "pad")
    axes = '<axis xyz="0 1 0"/><axis xyz="1 0 0"/>'
    model = read(dog(tmp_path, gazebo, limb("a", inertial() + shapes, "continuous", axes))).spec
    model = model.compile()
    assert model.body("a").geomnum == 2 and model.geom("pad").bodyid == model.body("a").id
    assert model.joint("a_joint").axis.tolist() == [0, 1, 0]


@pytest.mark.parametrize("own", ["", 'inertiafromgeom="true" fusestatic="true" boundmass="1"'])
def test_a_link_with_no_inertial_has_no_mass(tmp_path, own):
    bags = [limb(f"bag{x}", shape("collision", BOX) + shape("visual", BOX)) for x in range(5)]
    robot = read(dog(tmp_path, *bags, f'<mujoco><compiler discardvisual="true" {own}/></mujoco>'))
    model = robot.spec.compile()
    assert model.body_mass.sum() == pytest.approx(DOG_MASS) and model.body("bag0").geomnum == 2
    assert robot.repairs == [
        "gave no mass to 5 links without an inertial: bag0, bag1, bag2, bag3, ..."
    ]


def test_a_moving_link_gets_a_mass_only_if_it_carries_none(tmp_path):
    parts = [limb(name, "", "continuous") for name in ("bare", "laden")]
    robot = read(dog(tmp_path, *parts, limb("load", inertial(), parent="laden")))
    assert robot.spec.compile().body_mass.sum() == pytest.approx(DOG_MASS + 1.001)
    assert robot.repairs == ["gave a gram to 1 moving link with no mass: bare"]


def test_a_robot_with_no_masses_is_asked_for_them(tmp_path):
    (tmp_path / "a.urdf").write_text(f'<robot name="a"><link name="base"/>{limb("b", "")}</robot>')
    assert read(tmp_path / "a.urdf").questions == [
        "No link has a mass. Give each link an <inertial>."
    ]


@pytest.mark.parametrize(
    ("given", "mended"),
    [((1, 2, 3.2), (1.1, 2.1, 3.2)), ((0, 0, 0), (0, 0, 0)), ((-0.2, 1, 1), (0, 1.1, 1.1))],
)
def test_an_impossible_inertia_is_mended(tmp_path, given, mended):
    robot = read(dog(tmp_path, limb("tail", inertial(1, given), "continuous")))
    moments = np.sort(robot.spec.compile().body("tail").inertia)
    assert moments == pytest.approx(mended, abs=1e-4) and moments.min() > 0
    assert robot.repairs == ["mended the impossible inertia of 1 link: tail"]


@pytest.mark.parametrize("limit", ['effort="-1" velocity="-1"', 'effort="0" velocity="0"', ""])
def test_a_limit_that_is_not_positive_is_none(tmp_path, limit):
    more = f'<limit lower="-1" upper="1" {limit}/><dynamics damping="0.3" friction="0.2"/>'
    robot = read(dog(tmp_path, limb("tail", inertial(), "continuous", more)))
    model = robot.spec.compile()
    tail = model.joint("tail_joint")
    assert not (model.jnt_actfrclimited[tail.id] or tail.limited or tail.name in robot.max_speed)
    assert (tail.damping, tail.frictionloss, model.nu) == (0.3, 0.2, 13)


def test_a_mimic_follows_with_no_motor(tmp_path):
    mimic = '<axis xyz="0 1 0"/><mimic joint="FL_shin_joint" multiplier="-0.5" offset="0.1"/>'
    ankle = limb("ankle", inertial(0.1, [1e-4] * 3), "continuous", mimic, "FL_shin")
    model = read(dog(tmp_path, ankle)).spec.compile()
    data = mujoco.MjData(model)
    data.joint("ankle_joint").qfrc_applied = 0.5
    mujoco.mj_step(model, data, 300)
    assert (model.nu, model.neq) == (12, 1)
    knee = data.joint("FL_shin_joint").qpos
    assert knee < -0.5 and data.joint("ankle_joint").qpos == pytest.approx(0.1 - knee / 2, abs=2e-3)
    (question,) = read(dog(tmp_path, ankle.replace("FL_shin_joint", "knee"))).questions
    assert "'ankle_joint' mimics 'knee'" in question


@pytest.mark.parametrize(
    ("root", "kind", "dofs"),
    [("world", "floating", 18), ("world", "fixed", 12), ("odom", "floating", 12)],
)
def test_a_root_that_stands_for_the_world(tmp_path, root, kind, dofs):
    joint = f'<joint name="j" type="{kind}"><parent link="{root}"/><child link="base"/></joint>'
    robot = read(dog(tmp_path, f'<link name="{root}"/>', joint))
    model = robot.spec.compile()
    assert (model.nv, model.nu, robot.repairs) == (dofs, 12, [])
    assert model.body_subtreemass[1] == pytest.approx(DOG_MASS)


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("pup/urdf", "package://pup/meshes/a.stl"),
        ("pup/urdf", "package://parts/meshes/a.stl"),
        ("pup/urdf", "package://all/robots/pup/meshes/a.stl"),
        ("other/deep/urdf", "package://pup/meshes/a.stl"),
        ("other", "$(find pup)/meshes/a.stl"),
        ("other", "file://{}/pup/meshes/a.stl"),
        ("pup/urdf", "../meshes/a.stl"),
        ("pup/urdf", "meshes\\a.stl"),
    ],
)
def test_a_mesh_is_found_from_the_files_place(tmp_path, folder, name):
    cube(tmp_path / "pup/meshes/a.stl")
    robot = read(dog(tmp_path / folder, limb("a", mesh("collision", name.format(tmp_path)))))
    assert extent(robot.spec.compile(), "a") == pytest.approx([0.1] * 3)
    assert not robot.questions and tmp_path.name not in robot.spec.to_xml()


def test_a_package_elsewhere_is_asked_for_once(tmp_path):
    cube(tmp_path / "far/away/a.stl")
    cube(tmp_path / "pup/a.stl", side=5)  # of the same name, but in another package
    (tmp_path / "pup/package.xml").write_text("<package><name>pup</name></package>")
    parts = [limb(name, mesh("collision", "package://kit/a.stl")) for name in "ab"]
    path = dog(tmp_path / "pup", *parts)
    (question,) = read(path).questions
    assert "packages={'kit': FOLDER}" in question
    robot = read(path, {"kit": tmp_path / "far/away"})
    assert not robot.questions and extent(robot.spec.compile(), "b") == pytest.approx([0.1] * 3)


@pytest.mark.parametrize("kind", ["visual", "collision"])
def test_meshes_keep_their_size_in_any_format(tmp_path, kind):
    cube(tmp_path / "one/part.stl", 0.1)
    cube(tmp_path / "two/part.stl", 0.2, file_type="stl_ascii")
    cube(tmp_path / "part.OBJ", 300)
    collada = cube(tmp_path / "part.dae", 40)
    unit = '<unit name="centimeter" meter="0.01"/></asset>'
    collada.write_text(collada.read_text().replace("</asset>", unit, 1))
    files = ["one/part.stl", "two/part.stl", "part.OBJ", "part.dae", "one/part.stl"]
    scales = ["1 1 1", "1 1 1", "0.001 0.001 0.001", "1 1 1", "5 -5 5"]
    parts = [limb(x, mesh(kind, *y)) for x, *y in zip("abcde", files, scales, strict=True)]
    model = read(dog(tmp_path, *parts)).spec.compile()
    sizes = [extent(model, name).mean() for name in "abcde"]
    assert sizes == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5], rel=1e-4)


@pytest.mark.slow
def test_a_mesh_with_too_many_faces_for_mujoco_is_made_coarse(tmp_path):
    trimesh.creation.icosphere(7, 0.1).export(tmp_path / "ball.stl")
    model = read(dog(tmp_path, limb("ball", mesh("visual", "ball.stl")))).spec.compile()
    assert extent(model, "ball") == pytest.approx([0.2] * 3, rel=0.01) and model.nmeshface < 50_000


def test_a_visual_keeps_its_own_colour(tmp_path):
    box = trimesh.creation.box()
    box.visual = trimesh.visual.TextureVisuals(
        material=trimesh.visual.material.PBRMaterial("red", baseColorFactor=[255, 0, 0, 255])
    )
    box.export(tmp_path / "red.glb")
    model = read(dog(tmp_path, limb("a", mesh("visual", "red.glb")))).spec.compile()
    assert model.geom_rgba[model.body("a").geomadr[0]].tolist() == [1, 0, 0, 1]


def test_what_collides_is_drawn_only_for_want_of_visuals(tmp_path):
    def drawn(robot):
        model = robot.spec.compile()
        shown = np.flatnonzero(mujoco.MjvOption().geomgroup[model.geom_group])
        return [(model.body(model.geom_bodyid[x]).name, model.geom_contype[x]) for x in shown]

    assert len(drawn(read(dog(tmp_path)))) == 17
    (tmp_path / "torn.stl").write_text("not a mesh")
    solid = inertial() + shape("collision", BOX)
    visuals = {"a": shape("visual", BOX), "b": mesh("visual", "gone.dae")}
    visuals["c"] = mesh("visual", "torn.stl")
    robot = read(dog(tmp_path, *(limb(name, solid + x) for name, x in visuals.items())))
    assert drawn(robot) == [("a", 0), ("b", 1), ("c", 1)] and not robot.questions
    assert robot.repairs == ["left out 2 visuals that cannot be read: gone.dae, torn.stl"]
    (question,) = read(dog(tmp_path, limb("a", mesh("collision", "torn.stl")))).questions
    assert "'torn.stl' cannot be read" in question
