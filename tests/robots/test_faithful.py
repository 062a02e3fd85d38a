"""The robot that is simulated is the one that its file describes."""

import legged
import mujoco
import numpy as np
import pytest
import torch
from legged import PAWS, Dog, quadruped

import surefoot as sf
from surefoot.robots import Joystick, physics

KNEES = [f"{paw}_knee" for paw in PAWS]
BENT = {f"{x}_{y}": z for x in PAWS for y, z in (("hip", 0.7), ("knee", -1.4))}
STILL = {"command": (0, 0, 0), "noise": 0}
GHOST = 'contype="0" conaffinity="0"'
in_both_physics = pytest.mark.parametrize("kind", ["fast", "full"])


def dog(*changes, **options):
    """The dog's file, with each `(old, new)` replaced in its text."""
    text = legged.quadruped_xml(**options)
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return mujoco.MjSpec.from_string(text)


def with_knee_motors(*motors, more=""):
    """`{}` in a motor stands for the leg's name."""
    old = '<motor joint="{}_knee" gear="12.5" ctrlrange="-2 2"/>'
    changes = [(old.format(x), "".join(y.replace("{}", x) for y in motors)) for x in PAWS]
    return [*changes, ("<actuator>", more + "<actuator>")]


def pup(*changes):
    path = legged.urdf("pup.urdf")
    with open(path, "r+") as file:
        text = file.read()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        file.seek(0), file.truncate(), file.write(text)
    return path


def after(task, steps=50, action=0.0):
    """MuJoCo's data once the robot has held an action, with no fall."""
    with sf.make(task, seed=0, engine="native") as env:
        actions = torch.zeros(1, *env.action_space.shape) + torch.tensor(action)
        assert not env.rollout(steps, lambda obs: actions).done.any()
        return env.mujoco()[1]


def torques(task, joint):
    """What MuJoCo gives a joint whose target is far away, on either side."""
    found = []
    for far in (-100, 100):
        data = mujoco.MjData(task.model)
        data.qpos, data.ctrl = task.model.key_qpos[0], far
        mujoco.mj_forward(task.model, data)
        found.append(data.joint(joint).qfrc_actuator[0])
    return found


@in_both_physics
def test_a_urdf_needs_nothing_but_itself(kind):
    task = Joystick(pup(), physics=kind, **STILL)
    assert (task.feet, task.trunk.name) == (tuple(PAWS), "base")
    assert (task.servos.max_torque == 20).all() and (task.servos.max_speed == 20).all()
    assert all(x in str(task) for x in ("a free joint", "laid a floor", "rotors' armature"))
    assert isinstance(task.mirror, sf.Mirror)
    assert np.abs(after(task, 100).qvel).max() < 0.1


def test_all_that_cannot_be_worked_out_is_asked_at_once():
    lost = '<collision><geometry><mesh filename="package://lost/a.stl"/></geometry></collision>'
    path = pup(
        ('effort="20"', 'effort="1000"'), ('<link name="base">', f'<link name="base">{lost}')
    )
    with pytest.raises(sf.ConfigError, match=r"(?s)packages.*limit of 1000 N m.*max_torque"):
        Joystick(path)


@pytest.mark.parametrize("effort", ["-1", "1000"])
def test_a_placeholder_for_a_limit_gives_way_to_the_users(effort):
    task = Joystick(pup(('effort="20"', f'effort="{effort}"')), max_torque=25)
    assert torques(task, "FL_shin_joint") == [-25, 25]


@in_both_physics
def test_a_motor_does_not_drive_its_joint_far_past_its_top_speed(kind):
    path = pup(('effort="20" velocity="20"', 'effort="15" velocity="4"'))
    fastest = {"fastest": lambda robot: robot.xp.abs(robot.speeds).max(1)}
    env = sf.make(Joystick(path, physics=kind, rewards=fastest, **STILL), seed=0)
    actions = iter(torch.tensor([0, 0, 1.0] * 4) * (-1) ** (x // 5) for x in range(20))
    assert 3 < env.rollout(20, lambda obs: next(actions)[None]).info["reward/fastest"].max() < 8


def test_a_follower_has_no_motor_and_keeps_to_its_coupling():
    ankle = 'type="revolute"><axis xyz="0 1 0"/><limit lower="-2" upper="2" effort="9"/>'
    mimic = '"{0}_joint" {1}<mimic joint="{0}_shin_joint" multiplier="-0.5"/>'
    mimics = [(f'"{x}_joint" type="fixed">', mimic.format(x, ankle)) for x in PAWS]
    task = Joystick(pup(*mimics), **STILL)
    assert task.action_space.shape == (12,) and task.model.nu == 12
    data = after(task)
    assert data.joint("FL_joint").qpos == pytest.approx(-data.joint("FL_shin_joint").qpos / 2, 0.02)


def test_a_root_link_with_no_mass_does_not_take_the_payload():
    root = '<link name="root"/><joint name="fix" type="fixed"><parent link="root"/>'
    task = Joystick(pup(("</robot>", f'{root}<child link="base"/></joint></robot>')))
    drawn = sf.make(task, 200, randomize=True, seed=0).drawn()
    assert drawn["body_mass"].sum(1).mean() == pytest.approx(1.04 * task.mass, rel=0.015)
    assert drawn["body_ipos"][:, task.model.body("base").id].std(0).min() > 0.007


def test_a_position_servos_gains_are_kept_unless_they_are_to_be_estimated():
    servos = with_knee_motors('<position joint="{}_knee" kp="13.37" kv="0.4" forcerange="-8 30"/>')
    task = Dog(model=dog(*servos))
    assert (task.servos.kp[2], task.servos.kd[2]) == (13.37, 0.4)
    assert torques(task, "FL_knee") == [-8, 30]
    assert [task.deployment[x][2] for x in ("min_torque", "max_torque", "kd")] == [-8, 30, 0.5]
    assert Dog(model=dog(*servos), kp="estimate").servos.kp[2] != 13.37


@pytest.mark.parametrize("group", [0, 2])
def test_a_disabled_group_gives_no_torque(group):
    servo = '<position joint="{}_knee" kp="40" forcerange="-20 20" group="1"/>'
    motor = f'<motor joint="{{}}_knee" ctrlrange="-20 20" group="{group}"/>'
    changes = with_knee_motors(servo, motor, more=f'<option actuatorgroupdisable="{group}"/>')
    spec = dog(*changes, ('gear="12.5"', 'gear="12.5" group="3"'))
    assert torques(Dog(model=spec), "FL_knee") == [-20, 20]


@in_both_physics
def test_an_actuators_armature_and_damping_count_once(kind):
    spec = dog(("<default>", '<default><motor armature="0.0002" damping="0.002"/>'))
    found = []
    for model in (Dog(model=spec, physics=kind).model, spec.compile()):
        data, knee = mujoco.MjData(model), model.joint("FL_knee").dofadr[0]
        data.qvel[knee] = 1
        mujoco.mj_forward(model, data)
        mujoco.mj_mulM(model, data, momentum := np.zeros(model.nv), data.qvel)
        found.append([momentum[knee], data.qfrc_passive[knee]])
    np.testing.assert_allclose(*found)
    assert found[0][1] == pytest.approx(-0.1 - 0.002 * 12.5**2)


def test_a_dc_motor_gives_no_more_than_it_stalls_at():
    motor = '<dcmotor joint="{}_knee" motorconst="0.5" resistance="1" ctrlrange="-24 24"/>'
    task = Dog(model=dog(*with_knee_motors(motor)))
    assert torques(task, "FL_knee") == pytest.approx([-12, 12])
    assert task.servos.max_speed[2] == pytest.approx(48)


def belts():
    pulley = """<body><joint name="{}_pulley" axis="0 1 0"/>
      <geom size="0.02" contype="0" conaffinity="0"/></body>"""
    couples = "".join(f'<joint joint1="{x}_knee" joint2="{x}_pulley"/>' for x in PAWS)
    motors = '<motor joint="{}_pulley" ctrlrange="-25 25"/>'
    shins = [(f'<body name="{x}_shin"', f'{pulley.format(x)}<body name="{x}_shin"') for x in PAWS]
    return dog(*shins, *with_knee_motors(motors, more=f"<equality>{couples}</equality>"))


def cords():
    cord = '<fixed name="{0}_cord"><joint joint="{0}_knee" coef="1"/></fixed>'
    tendons = f"<tendon>{''.join(map(cord.format, PAWS))}</tendon>"
    return dog(*with_knee_motors('<motor tendon="{}_cord" ctrlrange="-25 25"/>', more=tendons))


@in_both_physics
@pytest.mark.parametrize("build", [belts, cords])
def test_a_knee_that_is_driven_from_elsewhere_has_its_action(build, kind):
    task = Dog(model=build(), physics=kind, **STILL)
    assert task.action_space.shape == (12,)
    rest, bent = (after(task, 30, [0, 0, x] * 4) for x in (0.0, -0.4))
    assert all(bent.joint(x).qpos < rest.joint(x).qpos - 0.1 for x in KNEES)


def test_an_actuator_that_is_not_learnt_holds_its_pose():
    tail = """<body pos="-0.2 0 0"><joint name="tail" axis="0 1 0" range="-1.2 1.2"/>
      <geom size="0.02" pos="-0.15 0 0" mass="0.2"/></body>"""
    cord = """<tendon><fixed name="cord"><joint joint="tail" coef="1"/></fixed></tendon>
      <actuator><position tendon="cord" kp="20" forcerange="-5 5"/>"""
    spec = dog(("<freejoint/>", f"<freejoint/>{tail}"), ("<actuator>", cord))
    assert abs(after(Dog(model=spec, physics="full", **STILL)).joint("tail").qpos) < 0.15


def test_a_spring_carries_what_a_weak_motor_cannot():
    weak = with_knee_motors('<motor joint="{}_knee" ctrlrange="-2 2"/>')
    with pytest.raises(sf.ConfigError, match="no way to stand"):
        Dog(model=dog(*weak), pose=BENT)
    spec = dog(*weak, ('range="-2.6 0"', 'range="-2.6 0" stiffness="4" springref="-0.9"'))
    data = after(Dog(model=spec, pose=BENT, **STILL), 100)
    assert [data.joint(x).qpos[0] for x in KNEES] == pytest.approx([-1.4] * 4, abs=0.08)


def test_telescopic_legs_stand_as_they_are():
    slides = ('axis="0 1 0" range="-2.6 0"', 'type="slide" axis="0 0 1" range="-0.1 0.1"')
    spec = dog(slides, *with_knee_motors('<motor joint="{}_knee" ctrlrange="-300 300"/>'))
    data = after(Dog(model=spec, **STILL), 100)
    assert max(abs(data.joint(x).qpos[0]) for x in KNEES) < 0.03


def test_wheels_are_not_feet():
    wheel = """<body pos="0 0 -0.2"><joint name="{0}_wheel" axis="0 1 0"/>
      <geom name="{0}" type="cylinder" size="0.05 0.01" zaxis="0 1 0"/></body>"""
    paws = [(f'<geom name="{x}" size="0.02" pos="0 0 -0.2"/>', wheel.format(x)) for x in PAWS]
    with pytest.raises(sf.ConfigError, match="'FL' is a wheel"):
        Dog(model=dog(*paws))


def test_parts_that_overlap_at_rest_do_not_collide():
    spec = dog(('size="0.2 0.07 0.05"', 'size="0.2 0.12 0.2"'))
    task = Dog(model=spec, physics="full", **STILL)
    assert "overlap at rest" in str(task)
    assert (after(task).contact.geom == task.floor).any(1).all()


def test_a_robot_that_cannot_keep_still_is_refused():
    with pytest.raises(sf.ConfigError, match=r"does not keep still.*armature"):
        Joystick(pup(), kp=1e6, kd=0, armature=0)


def test_a_model_that_departs_from_its_file_is_refused(monkeypatch):
    def heavier(anatomy, *servos):
        anatomy.spec.geom("FL").density *= 2
        return install(anatomy, *servos)

    install = physics.install
    monkeypatch.setattr(physics, "install", heavier)
    with pytest.raises(sf.ConfigError, match=r"cannot simulate 'FL_shin'.*its mass"):
        Dog()


FLOOR = '<geom name="floor" type="plane" size="0 0 1"/>'
FIELD = '<asset><hfield name="h" nrow="2" ncol="2" size="3 3 0.04 1" elevation="0 1 0 1"/></asset>'
GROUNDS = {
    "mat": (0.015, FLOOR + '<geom type="box" size="2 2 0.0075" pos="0 0 0.0075"/>'),
    "field": (0.07, '<geom type="hfield" hfield="h" pos="0 0 0.05"/>'),
    "wall": (0, '<geom type="plane" size="0 0 1" pos="30 0 0" zaxis="-1 0 0"/>' + FLOOR),
    "backdrop": (0, f'<geom type="plane" size="0 0 1" pos="0 0 1" {GHOST}/>{FLOOR}'),
    "slope": (0, FLOOR.replace("/>", ' euler="0 0.15 0"/>')),
}


@in_both_physics
@pytest.mark.parametrize("name", GROUNDS)
def test_the_feet_stand_on_the_files_own_ground(name, kind):
    level, ground = GROUNDS[name]
    spec = dog((FLOOR, ground), ("<worldbody>", f"{FIELD}<worldbody>"))
    data = after(Dog(model=spec, physics=kind, **STILL))
    paws = np.array([data.geom(paw).xpos for paw in PAWS])
    surface = level - np.tan(0.15) * paws[:, 0] * (name == "slope")
    np.testing.assert_allclose(paws[:, 2] - 0.02, surface, atol=0.005)


def test_a_keyframes_heading_is_no_part_of_the_robot():
    spec = quadruped()
    half = np.radians(25) / 2
    spec.add_key(
        name="home", qpos=[0, 0, 0.3, np.cos(half), 0, 0, np.sin(half), *[0, 0.7, -1.4] * 4]
    )
    np.testing.assert_allclose(Dog(model=spec).deployment["trunk_frame"], np.eye(3), atol=1e-9)
