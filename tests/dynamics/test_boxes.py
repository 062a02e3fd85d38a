"""Balls and capsules touch boxes where C MuJoCo has them touch, however many the boxes are."""

import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box
from mechanisms import side_by_side, situations

import surefoot as sf
from surefoot.dynamics import scenery
from surefoot.engines.simd.physics import CompiledPhysics

pytestmark = [pytest.mark.slow, pytest.mark.versions]

BALL, CAPSULE = '<geom size="0.06"/>', '<geom type="capsule" size="0.04 0.15"/>'
BOX = '<geom type="box" size="0.2 0.12 0.07" euler="20 30 40"/>'


def free(geom):
    return f"<body><freejoint/>{geom}</body>"


def world(*parts):
    options = '<option cone="elliptic"/>'
    return mujoco.MjModel.from_xml_string(
        f"<mujoco>{options}<worldbody>{''.join(parts)}</worldbody></mujoco>"
    )


def rubble(count, spread, more=""):
    random = np.random.default_rng(0)

    def some(low, high):
        return " ".join(map(str, random.uniform(low, high, 3)))

    return "".join(
        f'<geom type="box" size="{some(0.03, 0.25)}" pos="{some(-spread, spread)}" {more}'
        f' euler="{some(-180, 180) if index % 2 else "0 0 0"}"/>'
        for index in range(count)
    )


def scattered(model, count, spread):
    """The last free body anywhere, and turned any way."""
    random, states = np.random.default_rng(1), situations(model, 1)
    states = {name: np.repeat(0 * x, count, 0) for name, x in states.items()}
    quats = random.normal(size=(count, 4))
    states["qpos"][:] = model.qpos0
    states["qpos"][:, -7:-4] = random.uniform(-spread, spread, (count, 3))
    states["qpos"][:, -4:] = quats / np.linalg.norm(quats, axis=1, keepdims=True)
    states["qvel"] = random.normal(0, 0.3, states["qvel"].shape)
    return {name: np.float32(x).astype(float) for name, x in states.items()}


def assert_same_contacts(model, states, most_left=0.005):
    result = side_by_side(model, states, ["qacc"])
    assert len(result.gave_up) <= most_left * len(result.contacts)
    assert np.mean(np.delete(result.contacts, result.gave_up) > 0) > 0.15
    errors = result.errors("qacc")
    assert np.quantile(errors, 0.99) < 1e-3 and errors.max() < 0.02
    return result


@pytest.mark.parametrize("shape", [BALL, CAPSULE], ids=["ball", "capsule"])
@pytest.mark.parametrize("moving", ["shape", "box", "both"])
def test_faces_edges_corners_and_the_inside(shape, moving):
    parts = {"shape": [BOX, free(shape)], "box": [shape, free(BOX)]}
    model = world(*parts.get(moving, [free(BOX), free(shape)]))
    result = assert_same_contacts(model, scattered(model, 4000, 0.24))
    assert result.contacts.max() == 1 + (shape == CAPSULE)


@pytest.mark.parametrize("along", [0, 0.15, 0.3])
def test_a_capsule_that_lies_level_on_a_box_or_over_its_edge(along):
    log = f'<body pos="{along} 0 0.139" euler="0 90 0"><freejoint/>{CAPSULE}</body>'
    model = world('<geom type="box" size="0.2 0.2 0.1"/>', log)
    states = situations(model, 16, every=1, intensity=0)
    result = side_by_side(model, states, ["qacc"])
    assert result.errors("qacc").max(initial=0) < 5e-3
    assert along or not len(result.gave_up)


@pytest.mark.parametrize("shape", [BALL, CAPSULE], ids=["ball", "capsule"])
def test_thousands_of_boxes_of_two_kinds(shape):
    soft = rubble(40, 2.0, 'solref="0.05 1" margin="0.02" friction="2"')
    model = world(
        rubble(2000, 2.5), f'<body pos="0.1 0 0" euler="0 0 9">{soft}</body>', free(shape)
    )
    assert assert_same_contacts(model, scattered(model, 2000, 2.9)).contacts.max() >= 4


def test_the_code_does_not_grow_with_the_boxes():
    few, many = (CompiledPhysics(world(rubble(x, 5), free(CAPSULE)), (), ()) for x in (5, 3000))
    assert many.kernel.scratch_rows == few.kernel.scratch_rows


def test_a_geom_at_too_many_boxes_is_left_to_mujoco():
    model = world(rubble(3 * scenery.MOST_AT_ONCE, 0.1), free(BALL))
    result = assert_same_contacts(model, scattered(model, 500, 0.35), most_left=0.5)
    crowded = np.flatnonzero(result.contacts > scenery.MOST_AT_ONCE)
    assert len(crowded) and set(crowded) <= set(result.gave_up)


def test_another_shape_at_a_box_is_left_to_mujoco():
    model = world(rubble(100, 1.5), free('<geom type="cylinder" size="0.05 0.1"/>'))
    result = side_by_side(model, scattered(model, 500, 1.5), ["qacc"])
    assert set(np.flatnonzero(result.contacts)) <= set(result.gave_up)
    assert 25 < len(result.gave_up) < 250


class Sliding(sf.Task):
    """A ball that skids on the last of three boxes."""

    model = world(
        *[f'<geom type="box" size="1 1 0.1" pos="{x} 0 -0.1"/>' for x in (-4, -2, 0)],
        '<body pos="0 0 0.059"><joint type="slide" axis="1 0 0" name="x"/><joint type="slide"/>',
        '<geom size="0.06" friction="0.01"/></body>',
    )
    action_space = Box(-1, 1, (1,))

    def reset(self, sim):
        return sf.Start(sim.xp.zeros((sim.size, 2)), sim.xp.ones((sim.size, 2)) * [2, 0])

    def control(self, sim, memory, action):
        return sf.Control(action[:, :0])

    def observe(self, sim, memory):
        return sim.qvel

    def reward(self, sim, memory, action):
        return sf.Outcome(sim.qvel[:, 0])

    def randomization(self, sim):
        return {"geom_friction": sim.model.geom_friction * sim.random.uniform(0.1, 1, (4, 1))}


def test_each_box_keeps_the_friction_that_was_drawn_for_it():
    speeds = []
    for engine in ("native", "simd"):
        with sf.make(Sliding(), 8, engine=engine, randomize=True, seed=0) as env:
            env.rollout(50, lambda obs: np.zeros((8, 1)))
            speeds.append([env.mujoco(slot)[1].qvel[0] for slot in range(8)])
    assert np.ptp(speeds[0]) > 0.2
    assert speeds[1] == pytest.approx(speeds[0], abs=0.02)
