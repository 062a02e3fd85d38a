"""`simd` gives what `native` gives but for rounding, keeps the env rules, and proves itself."""

import dataclasses
import gc
import threading
import weakref

import helpers
import mujoco
import numpy as np
import pytest
import torch
from helpers import assert_same, zeros
from rail import held, rail

import surefoot as sf
from surefoot.bridge import jax_setup
from surefoot.dynamics import forward
from surefoot.engines.simd.random import HashRandom
from surefoot.lanes.ufuncs import UFUNCS
from surefoot.runs.scoring import scoring_env
from surefoot.tasks.gymnasium_v5 import TASKS
from surefoot.tasks.randomization import FIELDS, PAIR_FRICTION

pytestmark = pytest.mark.takes_simd

SCENE = """
<mujoco>
  <option timestep="0.005" integrator="implicitfast"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" friction="0.1"/>
    <geom type="cylinder" size="1 0.1" zaxis="1 0 0" pos="{wall} 0 0"/>
    <body name="ball" pos="0 0 0.1">
      <freejoint name="free"/><geom size="0.1" mass="1"/><site name="imu"/>
      <body pos="0 0 0.1">
        <joint name="arm" axis="0 1 0" damping="0.05" stiffness="0.5"
          frictionloss="0.02" armature="0.01"/>
        <geom name="hand" size="0.04" pos="0.1 0 -0.17" mass="0.3"/>
      </body>
    </body>
  </worldbody>
  <contact><pair geom1="floor" geom2="hand"/></contact>
  <actuator>
    <position joint="arm" kp="2" kv="0.05" ctrlrange="-1 1" forcerange="-0.5 0.5"/>
    <motor joint="free" gear="10 0 0 0 0 0" ctrlrange="-1 1"/>
  </actuator>
  <sensor><accelerometer site="imu"/></sensor>
</mujoco>
"""


class Roller(sf.Task):
    """A ball with an arm. Only C MuJoCo can find its contacts with the wall."""

    substeps, max_episode_steps, gain, noise = 4, 30, 1.0, 0.0
    randomization = {"body_mass": sf.Scale(0.5, 2)}

    def __init__(self, wall=50):
        self.model = mujoco.MjSpec.from_string(SCENE.format(wall=wall))
        self.weights = {"speed": 1.0}

    def reset(self, sim):
        memory = {"count": sim.xp.zeros(sim.size, int), "goal": self.gain * sim.random.uniform()}
        return sf.Start(sim.qpos, sim.random.uniform(-0.5, 0.5, (7,)), memory)

    def reward(self, sim, memory, action):
        reward = self.gain * self.weights["speed"] * sim.qvel[:, 0]
        info = {"count": memory["count"], "time": sim.time, "is_fast": sim.qvel[:, 0] > 0.5}
        return sf.Outcome(
            reward, sim.qvel[:, 0] < -0.4, info, memory | {"count": info["count"] + 1}
        )

    def observe(self, sim, memory):
        mass = sim.parameter("body_subtreemass")[:, :1]
        state = sim.xp.concatenate([sim.qpos, sim.qvel, mass, memory["goal"][:, None]], 1)
        if self.noise:
            state = state + self.noise * sim.random.normal((17,))
        return {"state": state, "place": sim.xpos[:, 1]}

    def double(self):
        self.gain *= 2


class Unsorted(Roller):
    def reward(self, sim, memory, action):
        outcome = super().reward(sim, memory, action)
        return dataclasses.replace(outcome, reward=np.sort(outcome.reward[:, None])[:, 0])


class Geared(Roller):
    def substep_control(self, sim, memory, ctrl):
        return ctrl - 0.5 * sim.qvel[:, [6, 0]]


def is_compiled(env):
    return env._runner.slots._compiled is not None


def both(task, size=5, **options):
    return [sf.make(task, size, engine=x, seed=1, **options) for x in ("simd", "native")]


def assert_close(ours, theirs, tolerance=2e-3):
    ours, theirs = sf.tree.paths(ours), sf.tree.paths(theirs)
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def test_auto_takes_simd_for_a_task_and_only_fastest_does_for_gymnasiums():
    assert sf.make(rail()).engine == "simd"
    assert sf.make("InvertedPendulum-v5").engine == "native"
    assert sf.make("InvertedPendulum-v5", engine="fastest").engine == "simd"
    assert sf.make("CartPole-v1", engine="fastest").engine == "serial"


def test_without_llvmlite_all_runs_on_native(monkeypatch, capsys):
    monkeypatch.setattr(jax_setup, "installed", lambda package: package != "llvmlite")
    assert sf.make(rail()).engine == sf.make("Hopper-v5", engine="fastest").engine == "native"
    assert not capsys.readouterr().err
    with pytest.raises(sf.DependencyError, match="llvmlite"):
        sf.make(rail(), engine="simd")


def test_scores_come_from_c_mujoco_unless_told_otherwise():
    env = sf.make(rail())
    assert [scoring_env(env, 1, **x).engine for x in ({}, {"engine": "simd"})] == ["native", "simd"]


@pytest.mark.slow
@pytest.mark.parametrize("task", [f"{cls.__name__}-v5" for cls in TASKS.values()])
def test_the_v5_tasks_are_compiled_whole_and_follow_native(task):
    simd, native = both(task, 3, max_episode_steps=3)
    assert is_compiled(simd)
    assert_close(simd.rollout(7), native.rollout(7), 0.05 if "Humanoid" in task else 5e-3)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("name", ["Go1", "G1", "Go1Rough", "BarkourVB"])
def test_our_robots_are_compiled_whole(name):
    with sf.make(f"surefoot/{name}", 3, randomize=True, max_episode_steps=5) as env:
        assert env.engine == "simd" and is_compiled(env)
        sf.testing.check_env(env, 12)


@pytest.mark.slow
@pytest.mark.parametrize("task", [Roller, Unsorted, Geared])
@pytest.mark.parametrize("wall", [50, 0.3])
def test_compiled_or_in_numpy_and_in_lanes_or_in_c_it_follows_native(task, wall):
    simd, native = both(task(wall), 19, randomize=True, action_repeat=2)
    assert is_compiled(simd) == (task is not Unsorted)
    ours, theirs = simd.rollout(40), native.rollout(40)
    assert theirs.done.any()
    assert (theirs.obs["place"][..., 0].max() < 0.13) == (wall < 1)
    assert_close(ours, theirs, 0.02)
    assert_same(simd.drawn(), native.drawn())


@pytest.mark.slow
@pytest.mark.parametrize("task", [Roller, Unsorted])
@pytest.mark.parametrize("size", [1, 17])
def test_the_env_rules(task, size):
    env = sf.make(task(0.3), size, randomize=True, engine="simd")
    env.set_attr("noise", 0.1)
    sf.testing.check_env(env, 70)


@pytest.mark.slow
def test_a_slot_depends_neither_on_the_others_nor_on_the_threads():
    def first_three(size, workers):
        env = sf.make(Roller(0.3), size, engine="simd", seed=0, randomize=True, workers=workers)
        env.set_attr("noise", 0.1)
        rollout = env.rollout(80, lambda obs: obs["state"][:, 8:10].clamp(-1, 1))
        return sf.tree.map(lambda x: x[:, :3], rollout)

    assert_same(first_three(3, 1), first_three(50, 3))


@pytest.mark.slow
def test_every_field_that_can_be_drawn_is_each_slots_own():
    draws = {name: sf.Scale(0.5, 1.5) for name in (*FIELDS, PAIR_FRICTION)}
    draws["body_ipos"] = sf.Scale(0.5, 1.5)
    simd, native = both(Roller(), 8, randomize=draws)
    assert_close(simd.rollout(35), native.rollout(35), 0.01)
    assert_close(*[torch.tensor(env.mujoco(3)[0].dof_invweight0) for env in (simd, native)], 1e-9)


def test_changes_to_a_task_take_effect_at_once_and_are_not_compiled_again():
    simd, native = both(task := Roller())
    codes = set()
    for change in (
        lambda env: env.set_attr("gain", 3.0),
        lambda env: env.call("double"),
        lambda env: task.weights.update(speed=5.0),
        lambda env: env.set_attr("gain", 0.25),
    ):
        change(simd), change(native)
        assert_close(simd.rollout(60), native.rollout(60), 0.05)
        codes.add(tuple(x.code.digest for x in simd._runner.slots._compiled.kernels))
    assert len(codes) == 1


class Settings:
    level = 1.0


LEVELS = {"now": 1.0}


def test_a_change_to_anything_that_the_methods_read_counts_from_the_next_step(monkeypatch):
    enclosed, table = [1.0], np.ones(3)

    def reward(self, sim, memory, action):
        level = Settings.level * LEVELS["now"] * enclosed[0] * table[1] * helpers.level
        return sf.Outcome(0 * sim.qpos[:, 0] + level)

    monkeypatch.setattr(helpers, "level", 1.0, raising=False)
    env = sf.make(rail(reward=reward))
    for count, change in enumerate(
        [
            lambda: monkeypatch.setattr(Settings, "level", 2.0),
            lambda: monkeypatch.setitem(LEVELS, "now", 2.0),
            lambda: monkeypatch.setattr(helpers, "level", 2.0),
            lambda: enclosed.__setitem__(0, 2.0),
            lambda: table.fill(2),
        ],
        1,
    ):
        assert is_compiled(env)
        change()
        assert env.rollout(60).reward.unique().tolist() == [2**count]


def test_what_control_writes_to_its_arguments_is_kept():
    def control(self, sim, memory, action):
        memory["energy"] -= 0.001 * action[:, 0]
        action[:] = np.clip(action, -1, 1)
        return sf.Control(action)

    env = sf.make(
        rail(
            reset=lambda self, sim: sf.Start(sim.qpos, memory={"energy": np.ones(sim.size)}),
            reward=lambda self, sim, memory, action: sf.Outcome(memory["energy"] + action[:, 0]),
            control=control,
        )
    )
    assert is_compiled(env)
    assert env.rollout(50, lambda obs: [[4.0]]).reward[-1].item() == pytest.approx(1.8, rel=1e-5)


@pytest.mark.parametrize(
    "reward",
    [
        lambda count: np.log(np.exp(-4.0 * count)),  # which underflows in float32
        lambda count: (count * 50_000_000) % 7,  # which overflows in int32
        lambda count: count.astype(np.uint8) * np.uint8(9),
    ],
)
def test_what_32_bits_get_wrong_is_left_to_numpy(reward):
    task = rail(
        reset=lambda self, sim: sf.Start(sim.qpos, memory={"count": np.zeros(sim.size, int)}),
        reward=lambda self, sim, memory, action: sf.Outcome(
            reward(memory["count"]), memory={"count": memory["count"] + 1}
        ),
    )
    assert_close(*[env.rollout(60).reward for env in both(task, 2)], 1e-5)


def test_slow_motion_far_from_the_origin_is_not_lost():
    env = sf.make(rail(reset=lambda self, sim: sf.Start(sim.qpos + 1000, sim.qvel + 1e-3)))
    held(env, 0.0, 100)
    assert env.mujoco()[1].qpos[0] - 1000 == pytest.approx(1e-3, rel=1e-3)


def test_a_task_too_large_to_compile_soon_runs_in_numpy(capsys):
    weights = np.random.default_rng(0).normal(size=(2, 200, 200))
    task = rail(observe=lambda self, sim, memory: np.tanh(sim.qpos * weights[0, 0]) @ weights[1])
    assert not is_compiled(sf.make(task)) and "operations" in capsys.readouterr().err


def test_a_state_saved_on_either_engine_goes_on_on_the_other():
    simd, native = both(Roller(), randomize=True)
    for saver, loader in ((simd, native), (native, simd)):
        saver.rollout(20)
        loader.load_state_dict(saver.state_dict())
        assert_close(loader.rollout(20), saver.rollout(20), 0.01)


@pytest.mark.parametrize("steps", [10, 70])
def test_saving_changes_nothing_and_a_new_env_resumes_exactly(steps):
    plain, saved, resumed = (sf.make(Roller(), 9, seed=0, randomize=True) for _ in range(3))
    for env in (plain, saved):
        env.reset()
        env.set_attr("noise", 0.1)
        env.rollout(steps)
    resumed.load_state_dict(saved.state_dict())
    expected = plain.rollout(70)
    assert_same(saved.rollout(70), expected)
    assert_same(resumed.rollout(70), expected)


def test_mujoco_shows_a_slot_and_a_kick_reaches_it():
    env = sf.make(rail(), 3)
    held(env, 1.0, 10)
    _, data = env.mujoco(2)
    assert (data.time, data.qvel[0]) == pytest.approx((0.1, 0.1), rel=1e-5)
    env._on_mujoco(2, lambda slot: slot.kick(np.array([5.0])))
    assert env.step(zeros(env)).obs[:, 1].tolist() == pytest.approx([0.1, 0.1, 5.1], rel=1e-5)


def test_a_divergence_ends_one_episode_and_the_next_is_sound():
    env = sf.make(rail(), 3)
    env.reset()
    for _ in range(2):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("surefoot.envs.env.warn", lambda message: None)
            step = env.step(torch.tensor([[1.0], [1e30], [1.0]]))
        assert step.info["diverged"].tolist() == step.truncated.tolist() == [False, True, False]
        assert not env.step(torch.ones(3, 1)).done.any()
    assert env.check()["diverged"] == 2


def test_random_numbers_are_even_and_unrelated():
    keys = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 2), np.int32)
    keys[1] = keys[0, 0], keys[0, 1] + 1
    random = HashRandom(keys)
    uniform, normal = random.uniform(2, 4, (20_000,)), random.normal((20_000,))
    assert uniform.min() >= 2 and uniform.max() < 4
    assert (uniform.mean(), uniform.var()) == pytest.approx((3, 1 / 3), abs=0.01)
    assert (normal.mean(), normal.var(), np.mean(normal**4) / 3) == pytest.approx(
        (0, 1, 1), abs=0.03
    )
    related = np.corrcoef([*uniform, *normal, np.roll(uniform[0], 1)]) - np.eye(9)
    assert np.abs(related).max() < 0.03


def test_physics_that_is_wrong_is_refused_and_auto_takes_native(monkeypatch, capsys):
    def no_springs(m, d):
        d.qfrc_passive = -m.dof_damping * d.qvel

    monkeypatch.setattr(forward, "passive", no_springs)
    with pytest.raises(
        sf.ConfigError, match=r"simd does not simulate Roller as C MuJoCo does: qacc"
    ):
        sf.make(Roller(), engine="simd")
    assert sf.make(Roller()).engine == "native" and "refused it" in capsys.readouterr().err


def test_a_trace_that_is_wrong_gives_way_to_numpy(monkeypatch, capsys):
    monkeypatch.setitem(UFUNCS, "greater", UFUNCS["less"])
    simd, native = both(Roller())
    assert not is_compiled(simd) and "another info/is_fast" in capsys.readouterr().err
    assert_close(simd.rollout(10), native.rollout(10))


def test_auto_takes_native_where_c_mujoco_would_take_most_steps(capsys):
    box = '<geom type="box" size="0.1 0.1 0.1" pos="0 3 {}"/>'
    stack = rail(
        bodies=f"{box.format(0)}<body><freejoint/>{box.format(0.2)}</body>",
        reset=lambda self, sim: sf.Start(sim.qpos),
    )
    assert sf.make(stack).engine == "native" and "most of" in capsys.readouterr().err
    assert sf.make(stack, engine="simd").engine == "simd"


def test_closing_ends_its_threads():
    with sf.make(rail(), 64, workers=3) as env:
        env.rollout(3)
        threads = [x for x in threading.enumerate() if x.name.startswith("surefoot-simd")]
    for thread in threads[-2:]:
        thread.join(10)
    assert len(threads) >= 2 and not any(thread.is_alive() for thread in threads[-2:])


def test_a_dropped_env_is_freed_without_the_garbage_collector():
    env = sf.make(Roller(), 4, randomize=True)
    env.rollout(70)
    slots = env._runner.slots
    parts = [*map(weakref.ref, (slots, slots._ahead, slots._simulations))]
    gc.disable()
    try:
        del env, slots
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


def test_the_output_device_changes_no_trajectory(device):
    here, there = (sf.make(Roller(), 3, seed=0, device=x).rollout(35) for x in ("cpu", device))
    assert there.reward.device.type == device.type
    assert_same(here, sf.tree.map(lambda x: x.cpu(), there))
