"""An env is known by what it holds and does: every change to it shows, and nothing else does."""

import dataclasses
import os
import random
import shutil
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from jax_doubles import Pendulum
from legged import Dog, quadruped
from scripts import CART, CART_TASK, WALK, run_script

import surefoot as sf
from surefoot.envs import description, world


def described(env):
    with env:
        return description.describe(env, env.device)


def differences(one, other):
    return description.differences(described(one), described(other))


def walk(*edit, num_envs=1, **options):
    return sf.make(run_script(WALK, *edit).Walk, num_envs, **options)


@pytest.fixture(autouse=True)
def _files():
    np.save("late.npy", np.arange(3.0))
    Path("cart.xml").write_text(CART)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("PAY = 1.0", "PAY = -100.0", "its behaviour in a short trial"),
        ("BONUS = 5.0", "BONUS = 6.0", "the value of BONUS"),
        ("self.goal = 900", "self.goal = 901", "the value of Walk.goal"),
        ("self.t > 500", "self.t >= 500", "the code of Walk.step"),
        ("return 2 * x", "return 3 * x", "the code of late_cost"),
        ("scale=0.5", "scale=0.25", "the value of late_cost's defaults"),
        ("[3, 4]", "[3, 5]", "the value of Walk.coins"),
        ("LIMIT = 2000", "LIMIT = 3000", "the value of Walk.LIMIT"),
        ("[0.0] * 999 + [1.0]", "[0.0] * 998 + [1.0, 0.0]", "the value of Walk.table"),
        ('"wind": 0.1', '"wind": 0.2', "the value of SETTINGS.wind"),
        ("tip: float = 0.5", "tip: float = 1.5", "the value of Walk.options.tip"),
        ("fee=3", "fee=4", "the value of ARGS.fee"),
        ("charging(7)", "charging(8)", "the value of toll's variables"),
    ],
)
def test_an_edit_to_an_envs_script_shows_however_late_it_acts(old, new, named):
    assert named in differences(walk(), walk(old, new))


@pytest.mark.parametrize(
    "edit",
    [
        ("def step(self, action):", 'def step(self, action):\n        """Walks."""\n        # On.'),
        ("paid", "earned"),
        ("late_cost(self.x)", "late_cost(\n\n            self.x,\n        )"),
        ('return "a picture"', 'return "another picture"'),
        ("STEPS = 100", "STEPS = 200\n\ndef unused():\n    return 1"),
        ('"steps": 100', '"steps": 200'),
        ("out='a'", "out='b'"),
        ("total: int = 100", "total: int = 200"),
    ],
)
def test_an_edit_that_no_episode_can_feel_does_not(edit):
    assert differences(walk(), walk(*edit)) == []


def test_an_array_file_that_only_a_late_episode_reads_shows():
    before = described(walk())
    np.save("late.npy", np.ones(3))
    assert description.differences(before, described(walk())) == ["the file late.npy"]


def test_a_moved_project_is_the_same_world(tmp_path, monkeypatch):
    absolute = ('"late.npy"', 'str(Path(__file__).parent / "late.npy")')
    before = described(walk(*absolute))
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-moved")))
    after = described(walk(*absolute))
    assert "the file late.npy" in after["world"] and description.differences(before, after) == []


@pytest.mark.slow
def test_the_engine_and_the_size_do_not_count_and_workers_take_the_same_record():
    one, other = described(walk()), described(walk(num_envs=3, workers=1))
    assert other["engine"] == "parallel" and one["world"] == other["world"]


@pytest.mark.parametrize(
    "drawn",
    [
        "np.random.rand()",
        "random.random()",
        "np.random.default_rng().random()",
        "float(np.random.default_rng().integers(2))",
        "time.time()",
        "float(os.getpid())",
    ],
)
def test_what_an_env_draws_by_chance_does_not_count_but_its_code_does(drawn):
    edit = (
        "self.x = 0.0",
        f"self.x = {drawn}",
        "self.goal = 900",
        "self.goal = 900 + self.drawn()",
    )
    edit += (
        "def render(",
        f"def drawn(self):\n        return np.random.rand() + {drawn}\n    def render(",
    )
    first = described(walk(*edit))
    for _ in range(4):
        assert description.differences(first, described(walk(*edit))) == []
    changed = described(walk(*edit, "PAY = 1.0", "PAY = 2.0"))
    assert "the value of PAY" in description.differences(first, changed)


def test_taking_the_record_disturbs_no_generator_no_global_and_not_the_env():
    counting = "Walk.resets += 1; SEEN.append(RNG.random() + np.random.rand() + random.random())"
    script = run_script(WALK, "self.x = 0.0", f"self.x = 0.0; {counting}")
    env = sf.make(script.Walk, 2, seed=0)

    def states():
        numpy = np.random.get_state()[1].tolist(), script.RNG.bit_generator.state
        return numpy, random.getstate(), torch.get_rng_state().tolist(), env.call("t")

    before = states()
    assert "the value of Walk.goal" in description.as_built(env)
    assert (states(), script.Walk.resets, script.SEEN) == (before, 0, [])


@pytest.mark.parametrize(
    "outside", ["self.port = socket.socket()", "open('log', 'a').write('made')", "time.sleep(0)"]
)
def test_an_env_that_reaches_outside_is_not_made_again_and_is_known_by_content(outside):
    edit = ("self.title = 'Walk'", f"{outside}; os.environ['WALKS'] += '|'")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WALKS", "")
        assert differences(walk(*edit), walk(*edit)) == []
        assert differences(walk(*edit), walk(*edit, "= 900", "= 800")) == [
            "the code of Walk.__init__"
        ]
        assert os.environ["WALKS"] == "||||"


def test_a_factory_that_hands_out_one_object_is_never_stepped():
    only = run_script(WALK).Walk()
    assert "the code of Walk.step" in " ".join(described(sf.make(lambda: only))["world"])
    assert only.t == -1


def pendulum(g=10.0, limit=200):
    return lambda: gym.make("Pendulum-v1", g=g, max_episode_steps=limit)


class Drift(sf.Simulator):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, gain=1.0):
        self.num_envs, self.gain, self.x = num_envs, gain, np.zeros((num_envs, 1))

    def reset(self, mask, seeds):
        self.x[mask] = 0
        return self.x

    def step(self, action, mask):
        return self.x + self.gain * action, self.x[:, 0], None, None, {}


def scaled(by):
    return sf.transforms.MapReward(sf.make("Pendulum-v1"), lambda reward: reward * by)


def rewarded(by):
    return sf.make(lambda: gym.wrappers.TransformReward(pendulum()(), lambda x: x + by * (x > 9)))


def with_attribute(env, name, value):
    env.set_attr(name, value)
    return env


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda x: sf.make(pendulum(g=x)), "its behaviour in a short trial"),
        (lambda x: sf.make(pendulum(limit=200 * x)), "the value of TimeLimit._max_episode_steps"),
        (lambda x: sf.make(gym.vector.SyncVectorEnv([pendulum(x)])), "the value of PendulumEnv.g"),
        (lambda x: sf.make(Drift(4, x)), "the value of Drift.gain"),
        (rewarded, "the value of TransformReward.func's variables"),
        (scaled, "the value of MapReward._fn's variables"),
        (lambda x: with_attribute(sf.make("Pendulum-v1"), "g", x), "what set_attr changed"),
    ],
)
def test_each_kind_of_env_is_told_from_its_like(make, named):
    assert differences(make(1), make(1)) == []
    assert named in differences(make(1), make(2))


def test_a_simulators_size_does_not_count():
    assert differences(sf.make(Drift, 4), sf.make(Drift, 7)) == []


@pytest.mark.slow
def test_a_jax_env_is_known_by_its_content():
    class Heavy(Pendulum):
        def __init__(self, pay):
            super().__init__()
            self.extra = pay

        def step(self, state, action):
            state = super().step(state, action)
            return dataclasses.replace(state, reward=state.reward + self.extra)

    assert differences(sf.make(Heavy(1.0), 2), sf.make(Heavy(1.0), 3)) == []
    assert differences(sf.make(Heavy(1.0)), sf.make(Heavy(2.0))) == ["the value of Heavy.extra"]


def cart(old="", new=""):
    assert old in CART
    Path("cart.xml").write_text(CART.replace(old, new))
    return sf.make(run_script(CART_TASK).task)


MOTORS = '<motor joint="x"/><motor joint="y"/>'


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (MOTORS, '<motor joint="y"/><motor joint="x"/>', "the order of the actuators"),
        ('mass="1"', 'mass="1.001"', "the bodies"),
        ('pos="50 0 0"', 'pos="40 0 0"', "the colliding shapes"),
        ('range="-99 99"', 'range="-98 99"', "the joints"),
        ("<worldbody>", '<option gravity="0 0 -1"/><worldbody>', "the physics options"),
    ],
)
def test_an_edit_to_a_model_is_named(old, new, named):
    assert named in differences(cart(), cart(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<worldbody>", "<!-- a note -->\n<worldbody><light/>"),
        ('mass="1"', 'mass="1.0000000001" rgba="1 0 0 1"'),
        ("<worldbody>", '<worldbody><geom size="1" contype="0" conaffinity="0"/>'),
    ],
)
def test_a_models_looks_and_rounding_errors_do_not_count(old, new):
    assert differences(cart(), cart(old, new)) == []


def test_a_comment_in_a_model_within_the_script_does_not_count():
    def inline(xml):
        built = f"def __init__(self): self.model = mujoco.MjSpec.from_string({xml!r})"
        return sf.make(run_script(CART_TASK, 'model = "cart.xml"', built).task)

    assert differences(inline(CART), inline(CART.replace("<body>", "<!-- a note --><body>"))) == []
    assert "the bodies" in differences(inline(CART), inline(CART.replace('s="1"', 's="2"')))


def test_a_new_simulator_is_said_and_refused_only_if_it_behaves_otherwise(monkeypatch, capsys):
    saved = described(cart())
    version = f"mujoco {mujoco.__version__}, and this is 9.9"
    monkeypatch.setattr(mujoco, "__version__", "9.9")
    description.enter(cart(), saved, "")
    assert version in capsys.readouterr().err
    saved["world"]["its behaviour in a short trial"][2][0] += 1
    with pytest.raises(sf.CheckpointError, match="its behaviour"):
        description.enter(cart(), saved, "")


@pytest.mark.slow
def test_the_trial_of_a_robot_meets_its_ground():
    np.save("ground.npy", heights := np.random.default_rng(0).uniform(0, 0.02, (40, 40)))
    before = described(sf.make(Dog(terrain="ground.npy")))
    np.save("ground.npy", heights.T)
    found = description.differences(before, described(sf.make(Dog(terrain="ground.npy"))))
    assert {"the height field", "its behaviour in a short trial"} <= set(found)


@pytest.mark.slow
def test_a_robots_paint_does_not_count():
    painted = quadruped()
    for geom in painted.geoms:
        geom.rgba = [1, 0, 0, 1]
    assert differences(sf.make(Dog()), sf.make(Dog(model=painted))) == []


@pytest.mark.slow
def test_a_robots_own_reward_term_counts_though_no_trial_earns_it():
    def dog(pay):
        return sf.make(Dog(rewards={"leap": lambda robot: pay * (robot.height > 5)}))

    assert "leap" in " ".join(differences(dog(1.0), dog(2.0)))


def test_one_height_in_a_large_field_shows_and_rounding_does_not():
    heights = np.random.default_rng(0).uniform(size=(256, 256))
    bumped = heights.copy()
    bumped[200, 3] += 0.02
    summary = world.summarize([heights])
    assert world.same(summary, world.summarize([heights.astype(np.float32)]))
    assert not world.same(summary, world.summarize([bumped]))
    assert not world.same(summary, world.summarize([heights[::-1]]))
