"""A draw that has no effect on the physics is refused."""

import mujoco
import numpy as np
import pytest
from rail import held, rail

import surefoot as sf

CART = """
<mujoco>
  <option>{flags}</option>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" friction="1" {floor}/>
    <body name="trunk" pos="0 0 0.3"> <freejoint/> <geom name="trunk" size="0.1" friction="0.1"/>
      <body pos="0.2 0 -0.24"> <joint name="a"/> <geom name="front" size="0.05" {feet}/> </body>
      <body pos="-0.2 0 -0.24"> <joint name="b"/> <geom name="hind" size="0.05" {feet}/> </body>
    </body>
  </worldbody>
  <actuator> <motor joint="a"/> </actuator>
  {more}
</mujoco>
"""
FEET = ["front", "hind"]
PAIRS = '<contact><pair geom1="floor" geom2="front"/><pair geom1="floor" geom2="hind"/></contact>'
EXCLUDED = '<contact><exclude body1="world" body2="trunk"/></contact>'


def cart(floor="", feet="", flags="", more=""):
    """It stands on two feet, which could rub on each other, and its trunk could hit the floor."""
    task = rail(reset=lambda self, sim: sf.Start(sim.qpos))
    task.model = mujoco.MjSpec.from_string(CART.format(**locals()))
    return task


def friction(names, low=0.1, high=0.9):
    return {"geom_friction": sf.Uniform(low, high, names=names, column=0)}


@pytest.mark.parametrize(
    ("options", "randomize", "message"),
    [
        ({}, friction(FEET), "where geoms 'floor' and '(front|hind)' touch"),
        ({}, friction(FEET, 0.5, 2), "over part of its range"),
        ({"feet": 'friction="2"'}, friction(FEET), "'floor' and '(front|hind)'"),
        ({"feet": 'priority="1"'}, friction(["floor"]), "for 'floor'.*'floor' and 'front'"),
        ({"more": PAIRS}, friction(None), "'floor' and 'front'"),
        ({"flags": '<flag override="enable"/>'}, friction(None), "'floor' and 'front'"),
        ({"flags": '<flag contact="disable"/>'}, friction(None), "never collides"),
        ({"feet": 'priority="1" condim="1"'}, friction(FEET), "'floor' and '(front|hind)'"),
        (
            {},
            {"geom_friction": [sf.Uniform(1, 2, names=["floor"]), sf.Uniform(0, 1, names=FEET)]},
            "for '(front|hind)'.*'floor' and",
        ),
        ({"more": EXCLUDED}, friction(["trunk"], 2, 3), "for 'trunk'.*never collides"),
    ],
)
def test_friction_that_no_contact_takes(options, randomize, message):
    with pytest.raises(sf.ConfigError, match=f"geom_friction.*{message}"):
        sf.make(cart(**options), randomize=randomize)


@pytest.mark.parametrize(
    ("options", "randomize"),
    [
        ({}, friction(None)),
        ({}, friction(["floor", *FEET])),
        ({}, friction(FEET, 1, 2)),
        ({}, {"geom_friction": [sf.Uniform(0, 2, names=x, column=0) for x in (["floor"], FEET)]}),
        ({}, friction(["trunk"], 2, 3)),
        ({"feet": 'priority="1"'}, friction(FEET)),
        ({"feet": 'priority="1"'}, friction(["floor", *FEET])),
        (
            {},
            {"geom_friction": [sf.Uniform(2, 2, names=FEET), sf.Uniform(2, 3, names=["trunk"])]},
        ),
        ({"feet": 'friction="0.01"'}, friction(["floor"], 0.5, 0.5)),
    ],
)
def test_friction_that_is_felt_is_accepted(options, randomize):
    task = cart(**options)
    drawn = sf.make(task, randomize=randomize, seed=0).drawn()["geom_friction"]
    assert not np.allclose(drawn[0], task.model.compile().geom_friction)


@pytest.mark.parametrize("high", [0.5, 3.0])
def test_hoppers_floor_alone_does_not_decide_its_friction(high):
    with pytest.raises(sf.ConfigError, match="'floor' and 'foot_geom'"):
        sf.make("Hopper-v5", randomize=friction(["floor"], 0.1, high))


def test_the_friction_of_pairs_is_drawn_as_a_field_of_its_own():
    how = friction(None) | {"pair_friction": sf.Uniform(0.3, 0.3)}
    env = sf.make(cart(more=PAIRS), randomize=how, seed=0)
    held(env, 0.0, 100)
    assert env.mujoco()[1].contact.friction[:, 0].tolist() == [0.3, 0.3]


def test_a_tasks_own_method_is_judged_alike():
    def randomization(self, sim):
        low = sim.random.uniform(0.1, 0.9, (1, 1))
        feet = sim.xp.arange(4)[:, None] >= 2
        return {"geom_friction": sim.xp.where(feet, low, sim.parameter("geom_friction"))}

    task = cart()
    type(task).randomization = randomization
    with pytest.raises(sf.ConfigError, match=r"geom_friction has no effect.*'floor' and 'front'"):
        sf.make(task, randomize=True)
    type(task).randomization = lambda self, sim: {"body_inertia": 2 * sim.parameter("body_inertia")}
    task.model = rail().model
    with pytest.raises(sf.ConfigError, match="body_inertia has no effect"):
        sf.make(task, randomize=True)


ANCHOR = '<body name="anchor"><geom size="0.1" contype="0" conaffinity="0"/></body>'
FLOATING = '<body gravcomp="1"><joint axis="0 1 0"/><geom size="0.1" pos="0.2 0 0"/></body>'
SATURATED = '<motor joint="x" ctrlrange="1 2" forcerange="-0.1 0.1"/>'


@pytest.mark.parametrize(
    ("options", "field", "draw"),
    [
        ({}, "body_inertia", sf.Scale(0.5, 2)),
        ({}, "opt.gravity", sf.Scale(0.5, 2)),
        ({"flags": '<flag gravity="disable"/>'}, "opt.gravity", sf.Offset(-1, 1)),
        ({"flags": '<flag damper="disable"/>'}, "dof_damping", sf.Uniform(1, 2)),
        ({"more": '<option actuatorgroupdisable="0"/>'}, "actuator_gear", sf.Scale(0.5, 2)),
        ({"actuators": '<pid joint="x" kp="1"/>'}, "actuator_gainprm", sf.Offset(1, 2, column=7)),
        ({"bodies": ANCHOR}, "body_mass", sf.Scale(0.5, 2, names=["cart", "anchor"])),
        ({}, "body_mass", [sf.Scale(0.5, 2), sf.Uniform(1, 2)]),
        ({}, "dof_damping", sf.Uniform(0, 0)),
        ({"bodies": FLOATING}, "opt.gravity", sf.Scale(0.5, 2)),
        ({"bodies": FLOATING}, "body_inertia", sf.Scale(0.5, 2, column=0)),
        ({"actuators": SATURATED}, "actuator_gainprm", sf.Scale(0.5, 2)),
    ],
)
def test_any_other_draw_that_changes_no_motion(options, field, draw):
    with pytest.raises(sf.ConfigError, match=f"{field}.*no effect") as caught:
        sf.make(rail(**options), randomize={field: draw})
    assert "'cart'" not in str(caught.value)


def test_a_draw_that_only_a_sensor_or_a_delayed_motor_feels_is_felt():
    task = rail(
        '<motor joint="x" delay="0.05" nsample="6"/>',
        '<accelerometer site="imu"/>',
        observe=lambda self, sim, memory: sim.sensordata,
    )
    how = {"opt.gravity": sf.Scale(2, 2), "actuator_gainprm": sf.Scale(3, 3)}
    assert held(sf.make(task, randomize=how), 1, 8)[-1, 0].tolist() == pytest.approx([3, 0, 19.62])


@pytest.mark.parametrize("field", ["actuator_gear", "actuator_gainprm"])
def test_actuators_are_found_by_name_beside_one_with_several_controls(field):
    task = rail('<pid joint="x" kp="1" input="pos vel"/> <motor name="m" joint="x"/>')
    env = sf.make(task, randomize={field: sf.Scale(2, 2, names=["m"])})
    nominal = getattr(task.model.compile(), field)
    assert env.drawn()[field][0, :, 0].tolist() == [nominal[0, 0], 2]
