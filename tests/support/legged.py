"""Small legged robots, as a user might write them: straight legs, and no keyframe."""

from pathlib import Path

import mujoco
import numpy as np

import surefoot as sf

PAWS = ["FL", "FR", "HL", "HR"]
_HIPS = dict(zip(PAWS, [(1, 1), (1, -1), (-1, 1), (-1, -1)], strict=True))


def quadruped(**options):
    return mujoco.MjSpec.from_string(quadruped_xml(**options))


def quadruped_xml(size=1.0, actuator="motor", root="<freejoint/>", turn=0):
    def leg(name, x, y):
        return f"""<body name="{name}_thigh" pos="{0.18 * size * x} {0.11 * size * y} 0">
          <joint name="{name}_roll" axis="1 0 0" range="-0.8 0.8"/>
          <joint name="{name}_hip" axis="0 1 0" range="-2 2"/>
          <geom type="capsule" size="{0.03 * size}" fromto="0 0 0 0 0 {-0.2 * size}"/>
          <body name="{name}_shin" pos="0 0 {-0.2 * size}">
            <joint name="{name}_knee" axis="0 1 0" range="-2.6 0"/>
            <geom type="capsule" size="{0.012 * size}" fromto="0 0 0 0 0 {-0.17 * size}"/>
            <geom name="{name}" size="{0.02 * size}" pos="0 0 {-0.2 * size}"/>
          </body></body>"""

    torque = 25 * size**4
    drive = {
        "motor": f'<motor joint="{{}}" gear="{torque / 2}" ctrlrange="-2 2"/>',
        "servo": f'<position joint="{{}}" kp="300" forcerange="{-torque} {torque}"/>',
        None: "",
    }[actuator]
    joints = [f"{name}_{joint}" for name in PAWS for joint in ("roll", "hip", "knee")]
    return f"""<mujoco model="dog"><compiler angle="radian"/>
      <default><joint armature="{0.01 * size**5}" damping="{0.1 * size**4.5}"/></default>
      <worldbody><geom name="floor" type="plane" size="0 0 1"/>
        <body name="trunk" pos="0 0 {0.5 * size}" euler="0 0 {turn}">{root}
          <geom type="box" size="{0.2 * size} {0.07 * size} {0.05 * size}" density="600"/>
          {"".join(leg(name, *place) for name, place in _HIPS.items())}
        </body></worldbody>
      <actuator>{"".join(map(drive.format, joints))}</actuator></mujoco>"""


def biped():
    """With flat feet, an arm in a frame, and things that refer to the arm's joints."""

    def leg(name, y):
        return f"""<body name="{name}_thigh" pos="0 {0.1 * y} -0.15">
          <joint name="{name}_yaw" axis="0 0 {y}"/><joint name="{name}_roll" axis="1 0 0"/>
          <joint name="{name}_hip"/><geom type="capsule" size="0.05" fromto="0 0 0 0 0 -0.3"/>
          <body pos="0 0 -0.3"><joint name="{name}_knee"/>
            <geom type="capsule" size="0.035" fromto="0 0 0 0 0 -0.25"/>
            <body name="{name}" pos="0 0 -0.3"><joint name="{name}_ankle"/>
              <geom type="box" size="0.1 0.04 0.02" pos="0.02 0 -0.02"/>
        </body></body></body>"""

    joints = [
        f"{x}_{y}" for x in ("left", "right") for y in ("yaw", "roll", "hip", "knee", "ankle")
    ]
    motors = [
        f'<motor name="{x}" joint="{x}" ctrlrange="-80 80"/>' for x in [*joints, "arm", "hand"]
    ]
    return mujoco.MjSpec.from_string(f"""<mujoco model="walker">
      <default><joint axis="0 1 0" armature="0.02"/></default>
      <worldbody><body name="ball" pos="1 1 0.1"><freejoint/><geom size="0.1"/></body>
        <body name="trunk" pos="0 0 1"><freejoint/><geom type="box" size="0.08 0.15 0.1"/>
          <frame pos="0 0 0.2" euler="0 20 0"><body name="arm" euler="0 10 0"><joint name="arm"/>
            <geom size="0.04" pos="0 0 0.1"/>
            <body name="hand" pos="0 0 0.2"><joint name="hand"/><geom size="0.03"/></body>
          </body></frame>{leg("left", 1)}{leg("right", -1)}
        </body></worldbody>
      <tendon><fixed name="cord"><joint joint="hand" coef="1"/></fixed></tendon>
      <equality><joint joint1="hand" joint2="arm" active="false"/></equality>
      <actuator>{"".join(motors)}</actuator>
      <sensor><jointpos joint="arm"/><actuatorfrc actuator="arm"/><tendonpos tendon="cord"/>
        <actuatorfrc name="knee_torque" actuator="left_knee"/></sensor></mujoco>""")


def urdf(path):
    """A quadruped with no free joint, no motors and no floor, whose feet are fixed links."""

    def link(name, mass, shape, z):
        inertia = " ".join(
            f'i{a}{b}="{mass * 0.004 * (a == b)}"' for a, b in ("xx", "yy", "zz", "xy", "xz", "yz")
        )
        return f"""<link name="{name}">
          <inertial><origin xyz="0 0 {z}"/><mass value="{mass}"/><inertia {inertia}/></inertial>
          <collision><origin xyz="0 0 {z}"/><geometry>{shape}</geometry></collision></link>"""

    def joint(parent, child, place, axis=None, low=-2, high=2):
        limits = (
            f'<axis xyz="{axis}"/><limit lower="{low}" upper="{high}" effort="20" velocity="20"/>'
        )
        return f"""<joint name="{child}_joint" type="{"revolute" if axis else "fixed"}">
          <parent link="{parent}"/><child link="{child}"/><origin xyz="{place}"/>
          {limits if axis else ""}</joint>"""

    parts = [link("base", 5, '<box size="0.4 0.12 0.08"/>', 0)]
    rod, ball = '<cylinder radius="0.01" length="0.15"/>', '<sphere radius="0.02"/>'
    for name, (x, y) in _HIPS.items():
        hip, thigh, shin = (f"{name}_{part}" for part in ("hip", "thigh", "shin"))
        parts += [link(hip, 0.4, ball, 0), joint("base", hip, f"{0.18 * x} {0.11 * y} 0", "1 0 0")]
        parts += [link(thigh, 0.6, rod, -0.1), joint(hip, thigh, "0 0 0", "0 1 0")]
        parts += [link(shin, 0.3, rod, -0.1), joint(thigh, shin, "0 0 -0.2", "0 1 0", -2.7, -0.6)]
        parts += [link(name, 0.05, ball, 0), joint(shin, name, "0 0 -0.2")]
    Path(path).write_text(f'<robot name="pup">{"".join(parts)}</robot>')
    return path


class Dog(sf.robots.Joystick):
    def __init__(self, **options):
        super().__init__(options.pop("model", None) or quadruped(), PAWS, **options)


def walker(**options):
    return sf.robots.Joystick(biped(), ["left", "right"], **options)


def rocking():
    """Two seconds of the quadruped's `qpos` at 30 frames a second: it bobs, and turns a little."""
    wave, qpos = np.sin(np.linspace(0, 4 * np.pi, 61))[:, None], np.zeros((61, 19))
    turn = 0.3 + 0.05 * wave[:, 0]
    qpos[:, 2], qpos[:, 3], qpos[:, 6] = 0.32, np.cos(turn), np.sin(turn)
    qpos[:, 7:] = np.tile([0, 0.7, -1.4], 4) * (1 + 0.25 * wave)
    return qpos
