"""Every stage's fields equal C MuJoCo's, from states that runs under random controls come to."""

from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from mechanisms import in_lanes, mechanism, side_by_side, situations

import surefoot as sf
from surefoot.dynamics import support
from surefoot.dynamics.fields import FIELDS
from surefoot.dynamics.height_field import MERGES_TOUCHES
from surefoot.engines.simd.physics import CompiledPhysics

pytestmark = [pytest.mark.slow, pytest.mark.versions]

V5 = ("ant", "half_cheetah", "hopper", "humanoid", "humanoidstandup", "inverted_double_pendulum")
V5 += ("inverted_pendulum", "pusher_v5", "reacher", "swimmer", "walker2d_v5")
SOLVED = ("qacc", "qacc_warmstart", "qvel", "qfrc_constraint", "cfrc_ext", "sensordata")
"""These depend on how far a solver goes. The rest differ by rounding alone."""


def v5(name):
    path = Path(gymnasium.__file__).parent / f"envs/mujoco/assets/{name}.xml"
    return mujoco.MjModel.from_xml_path(str(path))


def assert_as_mujoco(model, states, fields=FIELDS, most_left=0.0):
    assert support.missing(model, fields) is None
    result = side_by_side(model, states, fields)
    assert len(result.gave_up) <= most_left * len(result.contacts)
    is_rk4 = model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4  # its fields follow a solve
    for name in result.ours:
        errors = result.errors(name)
        assert np.median(errors) < 2e-5, name
        assert errors.max() < (2e-3 if name in SOLVED or is_rk4 else 1e-4), name
    return result


@pytest.mark.parametrize("name", V5)
def test_gymnasiums_models(name):
    assert_as_mujoco(
        model := v5(name), situations(model, 96), most_left=0.2 * (name == "pusher_v5")
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_mechanisms(seed):
    model = mechanism(seed)
    assert assert_as_mujoco(model, situations(model, 160)).contacts.max() >= 4


@pytest.mark.parametrize("name", ["Go1", "G1", "BarkourVB"])
def test_our_robots(name):
    model = getattr(sf.robots, name)().model
    fields = [*FIELDS] if name == "Go1" else ["qacc", "site_xpos", "actuator_force"]
    assert assert_as_mujoco(model, situations(model, 96), fields).contacts.max() >= 4


def test_a_robot_in_full_physics_is_stepped_rightly_or_left_to_mujoco():
    model = sf.robots.Go1(physics="full").model
    result = assert_as_mujoco(model, situations(model, 128, every=30), ["qacc"], most_left=0.9)
    assert len(result.gave_up)


@pytest.mark.versions
@pytest.mark.parametrize("on_boxes", [True, False])
def test_rough_ground(on_boxes):
    ramp = 0.01 * np.arange(99) * np.ones((99, 1))
    ground = {"terrain_level": 1} if on_boxes else {"terrain": ramp}
    with sf.make("surefoot/Go1Rough", 48, engine="native", seed=0, env_kwargs=ground) as env:
        env.rollout(12, lambda obs: np.zeros((48, 12)))
        model, states = env.mujoco()[0], [env.mujoco(slot)[1] for slot in range(48)]
    if not on_boxes:
        # A foot that has sunk between two cells' walls has no one point of contact with either.
        states = [x for x in states if not (abs(x.contact.frame[:, 2]) < 1e-3).any()]
    fields = situations(model, 1)
    states = {x: np.float32([getattr(data, x) for data in states]).astype(float) for x in fields}
    result = side_by_side(model, states, ["qacc"])
    assert not len(result.gave_up) and result.contacts.mean() > 2 and len(result.contacts) >= 24
    # Where MuJoCo merges the contacts, our rule for that is another, which shows on curved ground.
    share = 0.4 if MERGES_TOUCHES and not on_boxes else 0.95
    assert np.quantile(result.errors("qacc"), share) < 5e-3


@pytest.mark.parametrize("mesh", ["prism", "gem"])
def test_a_mesh_rests_on_a_face_of_many_corners(mesh):
    angles = np.arange(9) * 2 * np.pi / 9 + np.random.default_rng(0).uniform(0, 0.3, 9)
    prism = [(0.1 * np.cos(x), 0.07 * np.sin(x), z) for x in angles for z in (-0.02, 0.02)]
    points = prism if mesh == "prism" else np.random.default_rng(0).normal(0, 0.02, (200, 3))
    model = mujoco.MjModel.from_xml_string(f"""<mujoco>
      <asset><mesh name="m" vertex="{" ".join(map(str, np.ravel(points)))}"/></asset>
      <worldbody><geom type="plane" size="0 0 1" solref="0.08 1"/>
        <body pos="0 0 0.04"><freejoint/><geom type="mesh" mesh="m"/></body>
      </worldbody></mujoco>""")
    assert assert_as_mujoco(model, situations(model, 160, every=12), ["qacc"]).contacts.max() >= 3


@pytest.mark.parametrize(
    "flag", ["constraint", "limit", "contact", "gravity", "clampctrl", "refsafe"]
)
def test_disabled_stages(flag):
    model = v5("half_cheetah")
    states = situations(model, 32)
    states["ctrl"] *= 3
    model.opt.disableflags |= getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}").value
    assert_as_mujoco(model, states, ["qacc"])


def test_far_from_the_origin_nothing_is_lost_but_the_last_digits_of_the_place():
    model = v5("ant")
    states = situations(model, 48)
    states["qpos"][:, :2] += 4096
    states["qpos"] = np.float32(states["qpos"]).astype(float)
    assert side_by_side(model, states, ["qacc"]).errors("qacc").max() < 1e-3


def test_a_light_body_beside_a_heavy_one():
    ball = '<body pos="{0} 0 {1}"><freejoint/><geom size="{1}" mass="{2}"/></body>'
    floor, balls = (
        '<geom type="plane" size="0 0 1"/>',
        ball.format(0, 1, 1000) + ball.format(3, 0.01, 1e-4),
    )
    model = mujoco.MjModel.from_xml_string(
        f"<mujoco><worldbody>{floor}{balls}</worldbody></mujoco>"
    )
    assert_as_mujoco(model, situations(model, 96), ["qacc"])


def test_stiff_elliptic_contacts_are_solved_from_any_first_guess():
    """Some take dozens of iterations, and are far off until the last few."""
    model = sf.robots.Go1().model
    states = situations(model, 1024, every=3, intensity=0.3)
    states["qacc_warmstart"] = np.random.default_rng(0).normal(0, 1000, states["qvel"].shape)
    result = side_by_side(model, states, ["qacc"])
    assert len(result.gave_up) <= 1 and result.errors("qacc").max() < 5e-3


def test_a_slot_depends_neither_on_its_neighbours_nor_on_the_threads():
    model = mechanism(1)
    physics, states = CompiledPhysics(model, FIELDS, ()), situations(model, 70)
    together, _ = in_lanes(physics, states, steps=5)
    order = np.random.default_rng(0).permutation(70)[:45]
    others = {name: x[order] for name, x in states.items()}
    others["qvel"][0] = np.nan
    apart, gave_up = in_lanes(physics, others, steps=5, threads=3)
    assert gave_up.tolist() == [0]
    for name, rows in together.items():
        assert (rows[order][1:] == apart[name][1:]).all(), name
