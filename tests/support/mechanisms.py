"""Seeded random models with all that `simd` covers, and its step beside C MuJoCo's."""

import copy
from typing import NamedTuple

import mujoco
import numpy as np

from surefoot.checks.situations import Trial, mujoco_warnings_off
from surefoot.dynamics import sensor
from surefoot.dynamics.fields import FIELDS
from surefoot.engines.simd.physics import STATE, CompiledPhysics
from surefoot.lanes.kernel import Blocks, Plan

INTEGRATORS, CONES = ("Euler", "implicitfast", "RK4"), ("pyramidal", "elliptic")
SHAPES = ("sphere", "capsule", "box", "cylinder", "ellipsoid", "mesh")


def mechanism(seed):
    """Two trees, a lone free body and a mocap body, over a floor that may be tilted."""
    random = np.random.default_rng(seed)

    def some(low, high, size=1):
        return " ".join(f"{x:.4g}" for x in random.uniform(low, high, size))

    def maybe(text):
        return text * (random.random() < 0.6)

    def softness(suffix=""):
        solref = random.choice([f"{some(0.01, 0.05)} {some(0.7, 1.2)}", "-2000 -60"], p=[0.8, 0.2])
        shape = f"{some(0.005, 0.03)} {some(0.3, 0.7)} {random.choice([1, 2, 2, 3])}"
        return maybe(f'solref{suffix}="{solref}" solimp{suffix}="{some(0, 0.9)} 0.95 {shape}"')

    def geom(name, shape):
        size = 'mesh="gem"' if shape == "mesh" else f'size="{some(0.05, 0.11, 3)}"'
        is_round = shape in SHAPES[:2]
        return f"""<geom name="{name}" type="{shape}" {size} pos="{some(-0.03, 0.03, 3)}"
            quat="{some(-1, 1, 4)}" condim="{random.choice([1, 3, 4, 6])}" {softness()}
            friction="{some(0.3, 1.2)} {some(0.002, 0.02, 2)}" priority="{random.integers(2)}"
            contype="{3 if is_round else 1}" conaffinity="{2 * is_round}"
            {maybe('margin="0.004"')}/>"""

    def joint(name, kind):
        ends = "0 0.6" if kind == "ball" else f"{some(-0.3, -0.05)} {some(0.05, 0.3)}"
        limit = maybe(f'range="{ends}" margin="{some(0, 0.02)}" {softness("limit")}')
        return f"""<joint name="{name}" type="{kind}" axis="{some(-1, 1, 3)}" {limit}
            pos="{some(-0.05, 0.05, 3)}" armature="{some(0.005, 0.03)}"
            {maybe('damping="0.3"')} {maybe('stiffness="4"')} {maybe('frictionloss="0.1"')}/>"""

    def body(name, joints, shape, inside="", pos=None):
        return f"""<body name="{name}" pos="{pos or some(-0.16, 0.16, 3)}" quat="{some(-1, 1, 4)}"
            {maybe('gravcomp="0.3"')}>{joints}{geom(name, shape)}
            <site name="{name}" type="{random.choice(["sphere", "box"])}" size="0.08 0.1 0.07"
              pos="{some(-0.05, 0.05, 3)}" quat="{some(-1, 1, 4)}"/>{inside}</body>"""

    shapes = np.roll(SHAPES, seed)
    hand = body("hand", joint("wrist", "ball"), "capsule")
    arm = body("arm", joint("a", "hinge") + joint("b", "hinge"), shapes[0], hand)
    leg = body("leg", joint("c", "slide"), "capsule", body("foot", "", shapes[1]))
    tip = body("tip", joint("f", "hinge"), "sphere")
    cart = body("cart", joint("d", "slide") + joint("e", "hinge"), "capsule", tip, "0.15 0 0.15")
    integrator = INTEGRATORS[seed % 3]
    fluid = maybe('density="30" viscosity="0.2" wind="1 0 0"') * (integrator != "implicitfast")
    on_site = ["accelerometer", "velocimeter", "gyro", "magnetometer", "force", "torque", "touch"]
    sensors = [f'<{x} site="{at}"/>' for x in on_site for at in ("hand", "ball")]
    for kind in sensor.OF_FRAMES.keys() - on_site:
        base = 'reftype="geom" refname="tip"' * (not kind.endswith("acc"))
        sensors += [f'<{kind} objtype="site" objname="foot" {base}/>']
        sensors += [f'<{kind} objtype="{random.choice(["body", "xbody"])}" objname="arm"/>']
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <compiler angle="radian"/>
      <option timestep="0.004" integrator="{integrator}" cone="{CONES[seed % 2]}" {fluid}
        impratio="{random.choice([1, 10])}" tolerance="1e-12"/>
      <asset><mesh name="gem" vertex="{some(-0.1, 0.1, 60)}"/></asset>
      <worldbody>
        <geom name="floor" type="plane" size="0 0 1" {maybe('euler="0.1 -0.2 0"')}/>
        <geom type="capsule" size="0.05 0.3" pos="0 0.1 0.02" euler="0.3 1.4 0" conaffinity="2"
          contype="0"/>
        <body mocap="true" pos="-0.1 -0.1 0.1">{geom("paddle", "sphere")}</body>
        {body("trunk", "<freejoint/>", "sphere", arm + leg, "0 0 0.3")}
        <body pos="0 0.05 0">{cart}</body>
        {body("ball", joint("loose", "free").split("axis")[0] + "/>", shapes[2], pos="-0.1 0 0.12")}
      </worldbody>
      <contact>
        <pair geom1="floor" geom2="tip" condim="6" friction="0.9 0.4 0.01 0.02 0.005"/>
        <exclude body1="hand" body2="cart"/>
      </contact>
      <tendon>
        <fixed name="t" range="-0.2 0.2" stiffness="3" springlength="-0.05 0.05" damping="0.2"
          frictionloss="0.05"><joint joint="a" coef="0.7"/><joint joint="b" coef="-1.2"/></fixed>
        <fixed name="u" damping="0.1"><joint joint="a" coef="1"/><joint joint="c" coef="2"/></fixed>
      </tendon>
      <equality>
        <joint joint1="f" joint2="e" polycoef="0.05 0.8 0.3 0.1 0.1" {softness()}/>
        {maybe('<tendon tendon1="u"/>')}<joint joint1="b" active="false"/>
      </equality>
      <actuator>
        <position name="servo" joint="a" kp="8" kv="0.5" ctrlrange="-1 1" forcerange="-3 3"/>
        <position joint="e" kp="5" kv="0.2" timeconst="0.02"/>
        <intvelocity joint="d" kp="40" actrange="-0.01 0.01"/>
        <general tendon="t" dyntype="filter" dynprm="0.03" gaintype="affine" gainprm="2 0.5 -0.2"
          biastype="affine" biasprm="0.1 -1 -0.1" gear="1.5" {maybe('actearly="true"')}/>
        <motor joint="wrist" gear="{some(-1, 1, 3)}"/>
        <motor site="foot" gear="{some(-1, 1, 6)}"/>
      </actuator>
      <sensor>
        {"".join(sorted(sensors))}
        <jointpos joint="a" cutoff="0.1"/><jointvel joint="c"/><jointactuatorfrc joint="a"/>
        <ballquat joint="wrist"/><ballangvel joint="wrist"/><tendonpos tendon="t"/>
        <tendonvel tendon="t"/><actuatorpos actuator="servo"/><actuatorvel actuator="servo"/>
        <actuatorfrc actuator="servo"/><subtreecom body="arm"/><subtreelinvel body="trunk"/><clock/>
      </sensor>
    </mujoco>""")


def situations(model, count, pose=None, every=8, intensity=0.5):
    """States from seeded runs in C MuJoCo under random controls and pushes, as `[count, ...]`."""
    pose = pose or ({"qpos": model.key_qpos[0], "ctrl": model.key_ctrl[0]} if model.nkey else {})
    states, seed = [], 0
    with mujoco_warnings_off():
        while len(states) < count:
            trial, seed = Trial(model, pose, intensity, seed), seed + 1
            trial.kick()
            for _ in range(16):
                trial.draw_inputs()
                mujoco.mj_step(model, trial.data, every)
                if not trial.stable():
                    break
                states.append({name: np.float32(getattr(trial.data, name)) for name in STATE})
    return {name: np.array([x[name] for x in states[:count]], float) for name in STATE}


class Stepped(NamedTuple):
    ours: dict
    theirs: dict
    gave_up: np.ndarray
    contacts: np.ndarray

    def errors(self, name):
        """For each state that `simd` stepped, the largest error as a share of the largest value."""
        ours, theirs = (x[name].reshape(len(x[name]), -1) for x in self[:2])
        size = np.abs(theirs).max(1, initial=0)
        errors = np.abs(ours - theirs).max(1, initial=0) / (size + 0.1 * size.mean() + 1e-6)
        return np.delete(errors, self.gave_up)


def in_lanes(physics, states, steps=1, threads=1):
    size, names = len(states["qpos"]), [*STATE[1:], *physics.derived]
    state = Blocks(physics.state, size)
    state.write(physics.for_lanes(states) | {"substeps": np.full(size, steps)})
    plan = Plan([physics.kernel], state, Blocks(physics.parameters, size), threads)
    gave_up = plan.run(np.arange(size))
    return state.read(names), gave_up


def side_by_side(model, states, fields=FIELDS, steps=1):
    """From the same states, with C MuJoCo's solver run to the end."""
    ours, gave_up = in_lanes(CompiledPhysics(model, fields, ()), states, steps)
    model, rows = copy.copy(model), []
    model.opt.solver, model.opt.iterations, model.opt.tolerance = 2, 200, 1e-14
    model.opt.ls_iterations = 100
    data = mujoco.MjData(model)
    for index in range(len(states["qpos"])):
        for name, values in states.items():
            setattr(data, name, values[index])
        mujoco.mj_step(model, data, steps)
        mujoco.mj_rnePostConstraint(model, data)
        rows.append({name: np.array(getattr(data, name)) for name in [*ours, "ncon"]})
    theirs = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return Stepped(ours, theirs, gave_up, theirs["ncon"])
