"""Rough ground: its shapes, the look-up of heights, the curriculum, and what collides with it."""

import mujoco
import numpy as np
import pytest
import torch
from helpers import zeros
from legged import PAWS, Dog, quadruped, walker

import surefoot as sf
from surefoot.robots import Reading, patches
from surefoot.runs import build

pytestmark = pytest.mark.checks_mjx
CALM = {"noise": 0, "push": 0, "latency": 0, "encoder_offset": 0}


def by_ray(model, data, points):
    """The ground's height beneath points `[n, 2]`, as MuJoCo finds it."""
    model.geom_group[:] = (model.geom_bodyid > 0) | (model.geom_conaffinity == 0)
    only, down = np.uint8([1, 0, 0, 0, 0, 0]), np.array([0, 0, -1.0])
    starts = np.column_stack([points, np.full(len(points), 9.0)])
    return 9 - np.array([mujoco.mj_ray(model, data, x, down, only, 1, -1, None) for x in starts])


def still(env, steps):
    return env.rollout(steps, lambda obs: zeros(env))


def heights_of(kind, level):
    return patches.Patches((kind,), (level,), 0).planes[..., 0]


@pytest.mark.parametrize("kind", patches.KINDS)
def test_the_hardest_ground_has_steps_of_12_cm_and_slopes_of_20_degrees(kind):
    def rises(level):
        return np.abs(np.diff(heights_of(kind, level)))

    steepest = {"slope": 0.05 * np.tan(np.radians(20)), "stairs": 0.12, "blocks": 0.12}
    highest = steepest.get(kind.split("_")[0], 0.1 / 4)
    assert 0.75 * highest < rises(1).max() < highest + 1e-6
    assert rises(0).max() == 0 and rises(0.5).max() == pytest.approx(rises(1).max() / 2, rel=0.1)
    middle = heights_of(kind, 1)[60]
    if "_" in kind:
        assert (middle[80] > middle[60]) == kind.endswith("up")


@pytest.mark.slow
def test_it_is_seeded_and_scaled_to_the_robot():
    points = np.random.default_rng(0).uniform(-20, 20, (500, 2))

    def heights(size=1, **options):
        return Dog(terrain="rough", **options).ground.height_at(np, size * points)

    assert np.array_equal(heights(), heights())
    assert not np.array_equal(heights(), heights(terrain_seed=1))
    size = (
        Dog(terrain="rough", model=quadruped(size=2)).ground.scale
        / Dog(terrain="rough").ground.scale
    )
    assert size == pytest.approx(2, rel=0.06)
    assert np.allclose(heights(size, model=quadruped(size=2)), size * heights())


@pytest.mark.versions
@pytest.mark.parametrize("physics", ["fast", "full"])
def test_a_foot_meets_an_upright_step_with_the_files_own_contact(physics):
    """The numbers are the same in every version of MuJoCo."""
    task = sf.robots.Go1Rough(terrain="stairs_up", terrain_level=1, physics=physics)
    assert "steps of 12 cm and slopes of 20 degrees" in str(task)
    model, data = task.model, mujoco.MjData(task.model)
    data.qpos = model.key("standing").qpos
    mujoco.mj_kinematics(model, data)
    data.qpos[:3] += [3.75 - 0.02, 3, 0.06] - data.geom("FL").xpos  # the first step is at 3.75
    mujoco.mj_forward(model, data)
    feet = [x for x in data.contact if x.dim == 6]
    assert (len(feet), model.opt.cone, model.opt.impratio) == (2, 1, 100)
    for contact in feet:
        assert np.abs(contact.frame[:3]).tolist() == pytest.approx([1, 0, 0])
        assert contact.dist == pytest.approx(0.02 - 0.023)
        assert contact.friction[0] == pytest.approx(0.8)


def test_the_look_up_on_boxes_agrees_with_mujocos_rays():
    task = Dog(terrain="rough")
    ground, world = task.ground, sf.make(task).mujoco()
    points = np.random.default_rng(0).uniform(-1.1, 1.1, (2000, 2)) * ground.half
    cell = patches.CELL * ground.scale
    middles = (np.floor(points / cell) + 0.5) * cell
    expected = by_ray(*world, middles)
    assert expected.min() == pytest.approx(0) and expected.max() > 0.6
    np.testing.assert_allclose(ground.height_at(np, middles), expected, atol=1e-5)
    # Elsewhere it is off only in a cell that two slopes share.
    misses = np.abs(ground.height_at(np, points) - by_ray(*world, points))
    assert np.quantile(misses, 0.97) < 1e-5 and misses.max() < 0.02


def test_the_look_up_on_a_users_heights_agrees_with_mujocos_rays():
    task = Dog(terrain=np.random.default_rng(0).uniform(0, 0.3, (40, 70)))
    points = np.random.default_rng(0).uniform(-1.1, 1.1, (100, 2)) * task.ground.half
    expected = by_ray(*sf.make(task).mujoco(), points)
    assert expected.min() < 0 and expected.max() > 0.2  # beyond the field too
    np.testing.assert_allclose(task.ground.height_at(np, points), expected, atol=1e-5)


def test_the_scan_is_what_rays_find_about_the_trunk_and_the_feet():
    task = Dog(terrain="blocks", terrain_level=1, command=(0.5, 0, 0), **CALM)
    env = sf.make(task, seed=0)
    model, data = env.mujoco()
    (x, y, z), facing = data.qpos[:3], data.body("trunk").xmat[[0, 3]]
    turn = np.array([facing, [-facing[1], facing[0]]]) * task.ground.scale
    grid = np.mgrid[-0.4:0.6:6j, -0.4:0.4:5j].reshape(2, -1).T
    ring = np.exp(1j * np.pi / 4 * np.arange(8))
    rings = np.concatenate([[0], 0.08 * ring, 0.18 * ring]).view(float).reshape(-1, 2)
    expected = [by_ray(model, data, [x, y] + grid @ turn) - (z - task.height)]
    for foot in map(data.geom, task.feet):
        expected += [by_ray(model, data, foot.xpos[:2] + rings @ turn) - foot.xpos[2] + 0.02]
    assert np.ptp(np.concatenate(expected)) > 0.05
    np.testing.assert_allclose(env.observe()["heights"][0], np.concatenate(expected), atol=1e-3)


def test_the_scans_mirror_is_the_scan_of_the_mirrored_ground():
    heights = np.random.default_rng(0).uniform(0, 0.3, (60, 60))
    task, image = Dog(terrain=heights), Dog(terrain=heights[::-1])
    random, flip = np.random.default_rng(1), np.array([1, -1, 1])
    trunk, soles = random.uniform(-0.3, 0.3, (5, 3)), random.uniform(-0.3, 0.3, (5, 4, 3))
    axes = np.linalg.qr(random.normal(size=(5, 3, 3)))[0]
    # Its diagonals run the other way in the mirror, so compare ground that has no twist.
    for field in (task.ground, image.ground):
        field.heights = field.heights[:, :1] + heights[:1]
    scan = task.ground.scan(np, trunk, axes, soles)
    seen = image.ground.scan(
        np, trunk * flip, axes * np.outer(flip, flip), soles[:, [1, 0, 3, 2]] * flip
    )
    np.testing.assert_allclose(task.mirror.observation["heights"](scan), seen, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["fast", "full"])
def test_rewards_falls_and_starts_are_the_same_on_a_plateau(physics):
    plateau = np.pad(np.full((10, 10), 2.0), 1)
    options = {"physics": physics, "command": (0, 0, 0), **CALM}
    options["pose"] = {f"{paw}_{x}": y for paw in PAWS for x, y in (("hip", 0.7), ("knee", -1.4))}
    options |= {"stride": 0.32, "step_height": 0.08}  # which would otherwise suit the ground
    high, low = (
        still(sf.make(Dog(**options, **more), 4, seed=0), 40)
        for more in ({"terrain": plateau, "terrain_cell": 1}, {})
    )
    assert not high.done.any()
    # Of about 12. A height field's contacts are not quite a plane's.
    torch.testing.assert_close(high.reward[[0, -1]], low.reward[[0, -1]], atol=0.05, rtol=0)
    env = sf.make(Dog(terrain=plateau, terrain_cell=1, **options), seed=0)
    env.set_attr("height", 0.7)  # of which it has less than half
    assert still(env, 1).terminated.all()


def test_a_quadruped_is_asked_to_pitch_with_a_slope_but_not_to_roll():
    ramp = np.tile(0.2 * np.arange(9.0), (9, 1))
    normal = {
        "up": lambda robot: robot.ground_normal[:, 2],
        "down": lambda robot: -robot.down[:, 2],
    }
    normal["pitch"] = lambda robot: robot.ground_normal[:, 0]
    task = Dog(terrain=ramp, terrain_cell=1, command=(0, 0, 0), rewards=normal, **CALM)
    info = still(sf.make(task, 4, seed=0), 1).info
    pitch = info["reward/pitch"][0]
    assert info["reward/down"][0].tolist() == pytest.approx([1] * 4, abs=1e-3)
    assert info["reward/up"][0].tolist() == pytest.approx([1.04**-0.5] * 4, abs=2e-3)
    assert info["reward/tilt"][0].tolist() == pytest.approx((-10 * pitch**2).tolist(), abs=0.03)
    assert pitch.abs().max() > 0.1 > pitch.abs().min()


@pytest.mark.slow
@pytest.mark.parametrize("make", [Dog, walker])
def test_robots_start_just_above_every_kind_of_ground(make):
    task = make(terrain="rough", terrain_level=1)
    env = sf.make(task, 64, seed=0)
    clearance = env.observe()["privileged"][:, -5 - len(task.feet) : -5]
    assert clearance.min() > -0.025 and clearance.max() < 0.25
    assert np.ptp([env.mujoco(slot)[1].body("trunk").xpos[2] for slot in range(12)]) > 0.7


@pytest.mark.parametrize("make", [Dog, walker])
def test_fast_physics_lets_no_part_of_a_leg_through_a_step(make):
    """A thin wall meets the middle of a shin, or of a flat sole, and none of the balls."""
    task = make(terrain=np.zeros((801, 801)), terrain_cell=0.005)
    model, data = task.model, mujoco.MjData(task.model)
    data.qpos = model.key("standing").qpos
    data.joint(model.body("trunk").jntadr[0]).qpos[2] += 0.003
    mujoco.mj_forward(model, data)
    assert data.ncon == 0
    sole = data.site(f"sole of {task.feet[0]}").xpos
    where, top = sole[0], 0.03
    if make is Dog:
        where, _, top = (sole + data.joint("FL_knee").xanchor) / 2
    heights = np.zeros((801, 801))
    heights[:, round(where / 0.005) + 400] = top
    model = make(terrain=heights, terrain_cell=0.005).model
    walled = mujoco.MjData(model)
    walled.qpos = data.qpos
    mujoco.mj_forward(model, walled)
    assert set(model.geom_type[walled.contact.geom2]) == {mujoco.mjtGeom.mjGEOM_CAPSULE.value}


PLATEAU = {"terrain": np.pad(np.ones((10, 10)), 1), "terrain_cell": 1}


@pytest.mark.parametrize("ground", [PLATEAU, {"terrain": "stairs_down", "terrain_level": 1}])
def test_full_physics_keeps_the_files_contact_pairs(ground):
    spec = quadruped()
    for geom in spec.geoms:
        geom.contype = geom.conaffinity = 0
    for paw in ("FL", "FR", "HL", "HR"):
        spec.add_pair(geomname1="floor", geomname2=paw, condim=4, friction=[0.7, 0.7, 0.1, 1, 1])
    env = sf.make(Dog(model=spec, physics="full", command=(0, 0, 0), **ground), seed=0)
    assert not still(env, 30).done.any()
    model, data = env.mujoco()
    mujoco.mj_forward(model, data)
    assert data.qpos[2] > 1
    assert {(x.dim, *x.friction[:3]) for x in data.contact} == {(4, 0.7, 0.7, 0.1)}


class Carried(Dog):
    """Each slot is judged as if it walked at its own share of the command, and fell if told to."""

    def __init__(self):
        super().__init__(terrain="rough", command=(1, 0, 0))
        self.shares, self.away, self.falls = np.zeros((3, 2))

    def reward(self, sim, memory, action):
        outcome, robot = super().reward(sim, memory, action), Reading(self, sim, memory, action)
        shares, away, falls = (np.resize(x, sim.size) for x in (self.shares, self.away, self.falls))
        robot.velocity = robot.command * shares[:, None]
        moved = memory | {"reached": away * self.ground.patch}
        outcome.memory |= self.ground.track_progress(moved, robot, falls > 0)[0]
        outcome.terminated = np.ones(sim.size, bool)
        return outcome


@pytest.mark.slow
def test_each_slots_level_follows_how_it_does_and_survives_a_resume():
    env = sf.make(Carried(), 6, seed=0)

    def levels(env, episodes, **does):
        for name, values in does.items():
            env.set_attr(name, np.array(values, float))
        return (6 * still(env, episodes).info["terrain_level"]).round().int().tolist()

    first, *_, last = levels(env, 7, shares=[0] * 6, away=[0] * 6, falls=[0] * 6)
    assert len(set(first)) > 1 and last == [0] * 6
    climb = levels(env, 4, shares=[1] * 6, away=[0.6] * 6)
    assert climb == [[row] * 6 for row in range(4)]
    shares, away = [0.6, 0.4, 1, 1, 1, 0.4], [0.6, 0.6, 0.4, 0.4, 0.6, 0.4]
    _, moved = levels(env, 2, shares=shares, away=away, falls=[0, 0, 0, 1, 1, 0])
    assert moved == [5, 3, 4, 3, 4, 3]
    other = sf.make(Carried(), 6, seed=1)
    other.load_state_dict(env.state_dict())
    assert levels(other, 5) == levels(env, 5) and levels(env, 1) == [[6, 0, 4, 0, 4, 0]]
    ground = env.call("ground")[0]
    rows = [(env.mujoco(slot)[1].qpos[1] + ground.half[1]) // ground.patch for slot in (0, 1, 2)]
    assert rows == [6, 0, 4]


def test_a_fixed_level_is_a_metric_and_the_same_everywhere():
    task = Dog(terrain="stairs_down", terrain_level=0.5)
    info = still(sf.make(task, 2, max_episode_steps=1), 3).info
    assert (info["terrain_level"] == 0.5).all()
    middles = (np.mgrid[-4:4, -4:4].T + 0.5) * task.ground.patch
    np.testing.assert_allclose(task.ground.height_at(np, middles), 0.48 * task.ground.scale, 1e-6)


@pytest.mark.slow
def test_mjx_refuses_thousands_of_boxes():
    pytest.importorskip("mujoco.mjx")
    with pytest.raises(sf.ConfigError, match="pairs of geoms"):
        sf.make(Dog(terrain="rough"), engine="jax")


@pytest.mark.slow
def test_it_is_the_same_task_on_mjx():
    class Placed(Dog):
        def reset(self, sim):
            start = super().reset(sim)
            start.qpos = sim.xp.tile(sim.model.key("standing").qpos, (sim.size, 1))
            start.qpos += np.eye(19)[:3].T @ [0.13, 0.27, 0.2]
            start.memory["phase"] = 0 * start.memory["phase"]
            return start

    hills = 0.05 * np.sin(np.arange(20) / 2)[:, None] * np.cos(np.arange(20) / 3)
    task = Placed(terrain=hills, terrain_cell=0.4, command=(0.3, 0, 0), **CALM)
    native, mjx = (still(sf.make(task, 2, engine=x, seed=0), 30) for x in ("native", "jax"))
    torch.testing.assert_close(mjx.obs["heights"][:5], native.obs["heights"][:5], atol=1e-3, rtol=0)
    assert not mjx.done.any() and (mjx.reward[-1] - native.reward[-1]).abs().max() < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terrain": "stairs"}, "stairs_up"),
        ({"terrain": "rough", "terrain_level": 2}, "terrain_level"),
        ({"terrain_level": 1}, "terrain_level has no effect on terrain='flat'"),
        ({"terrain": "rough", "terrain_cell": 0.1}, "terrain_cell has no effect"),
        ({"terrain": np.eye(3), "terrain_seed": 1}, "terrain_seed has no effect"),
        ({"terrain": [1, 2, 3]}, r"shape \(3,\)"),
        ({"terrain": np.full((2, 2), np.nan)}, "4 are not finite"),
        ({"terrain": np.float32([[0, 0], [0, -9999]])}, "9999 m between neighbours.*metres"),
        ({"terrain": "missing.npy"}, "cannot be read"),
    ],
)
def test_bad_ground_is_refused(options, message):
    with pytest.raises(sf.ConfigError, match=message):
        Dog(**options)


def test_a_users_heights_come_from_a_file_and_are_scaled_by_the_level():
    with open("GROUND.NPY", "wb") as file:
        np.save(file, [[1, 1, 1], [1, 1, 1.4]])
    field = Dog(terrain="GROUND.NPY", terrain_cell=2, terrain_level=0.5).ground
    assert field.height_at(np, np.array([[2.0, 1], [-2, 1], [2, -1]])) == pytest.approx([0.2, 0, 0])


def test_heights_in_centimetres_are_refused_and_walls_are_not():
    waves = 0.05 * np.sin(np.arange(60) / 3) * np.ones((60, 1))
    walled = sf.robots.Joystick(quadruped(), PAWS, terrain=np.pad(waves, 1, constant_values=1.95))
    assert "2 m high" in str(walled)
    stairs = 0.08 * (np.arange(60) // 10) * np.ones((60, 1))
    assert "0.4 m high" in str(Dog(terrain=stairs))
    for heights, span in [(waves, r"9\.98"), (stairs, "40")]:
        with pytest.raises(sf.ConfigError, match=f"span {span} m.*in metres"):
            Dog(terrain=100 * heights)


def test_a_huge_terrain_is_refused_before_it_is_allocated():
    for heights in (np.broadcast_to(0.0, (10**6, 10**6)), [[0] * 10**6] * 10**6):
        with pytest.raises(sf.TooLargeError, match="1,000,000,000,000 heights"):
            Dog(terrain=heights)


@pytest.mark.parametrize("option", [{"stride": 1e9}, {"control_period": 1e-12}])
def test_a_huge_gait_is_refused(option):
    with pytest.raises(sf.ConfigError, match=next(iter(option))):
        Dog(**option)


@pytest.mark.parametrize("algorithm", ["sac", "xqc", "distill"])
@pytest.mark.parametrize("robot", ["Go1", "Go1Rough", "BarkourVB", "G1"])
def test_a_robots_recipe_gives_the_policy_only_what_the_robot_senses(algorithm, robot):
    run = build.resolve({"algorithm": algorithm, "task": f"surefoot/{robot}"})
    assert run["actor_keys"] == ["state"]


def test_any_quadruped_stands_wider_and_steps_higher_on_rough_ground():
    flat, rough = (Dog(model=quadruped(size=1.5), terrain=x) for x in ("flat", "stairs_up"))
    assert rough.step_height == pytest.approx(0.11 * rough.ground.scale)
    assert rough.step_height > 1.5 * flat.step_height
    assert (np.abs(rough.foot_sides) > 1.5 * np.abs(flat.foot_sides)).all()
