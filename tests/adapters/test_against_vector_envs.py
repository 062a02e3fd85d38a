"""Each adapter, method by method, beside its library's own vector env of the same envs."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from any_space import AnySpaces
from doubles import Counter
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sled import Sled
from small_agents import small
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from talkative import Arcade, Awkward, talkative
from torchrl.envs import GymWrapper, SerialEnv, check_env_specs, default_info_dict_reader

import surefoot as sf
from surefoot.transforms import FrameStack, MapObservation

LENGTHS = (2, 3, 9)
ACTIONS = np.random.default_rng(0).integers(3, size=(12, 3))
OURS = ("step_count", "episode_return", "diverged")


@pytest.fixture(params=["serial", pytest.param("parallel", marks=pytest.mark.slow)])
def env(request):
    workers = {"workers": 2} if request.param == "parallel" else {}
    with sf.make(talkative(*LENGTHS), **workers) as made:
        yield made


@pytest.fixture(params=[AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP], ids=lambda x: x.name)
def mode(request):
    return request.param


def assert_alike(found, expected, where=""):
    """Ours may also have Surefoot's own entries, and nested ones under flat names."""
    if isinstance(expected, dict):
        extra = [key for key in found if key.lstrip("_") in OURS or "/" in key]
        assert found.keys() - extra == expected.keys(), where
        for key in expected.keys() - {"t"}:  # a Monitor's clock
            assert_alike(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, (tuple, list)) or (
        np.asarray(expected).dtype == object and np.ndim(expected)
    ):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_alike(*pair, f"{where}/{index}")
    elif expected is None or isinstance(expected, str):
        assert found == expected, where
    else:
        assert np.shape(found) == np.shape(expected), where
        assert np.asarray(found).dtype.kind == np.asarray(expected).dtype.kind, where
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=where)


def beside(ours, theirs):
    """Returns a function that calls a method of both, and compares."""

    def both(method, *args, **kwargs):
        found = getattr(ours, method)(*args, **sf.tree.map(lambda x: x, kwargs))
        assert_alike(found, getattr(theirs, method)(*args, **kwargs), method)
        return found

    return both


# Gymnasium.


def gymnasium_pair(env, mode, factories=None):
    theirs = SyncVectorEnv(factories or talkative(*LENGTHS), autoreset_mode=mode)
    return sf.adapters.to_gymnasium(env, autoreset_mode=mode), theirs


def test_gymnasium_steps_and_resets_alike(env, mode):
    both = beside(*gymnasium_pair(env, mode))
    both("reset")
    for step, action in enumerate(ACTIONS):
        both("step", action)
        if step in (1, 2, 8):  # while slot 0 or 1 awaits a restart, and while none does
            both("reset", options={"reset_mask": np.array([False, True, step == 8])})
    both("get_attr", "steps_ever")
    both("reset")
    both("reset", options={"total": 7})
    for action in ACTIONS[:3]:  # the options are not for restarts
        both("step", action)


def test_gymnasium_attributes_are_alike(env):
    ours, theirs = gymnasium_pair(env, AutoresetMode.SAME_STEP)
    both = beside(ours, theirs)
    for name in ("metadata", "num_envs", "render_mode", "autoreset_mode", "spec"):
        assert getattr(ours, name) == getattr(theirs, name)
    for name in ("observation_space", "action_space"):
        assert getattr(ours, name) == getattr(theirs, name)
        assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")
    both("reset", seed=[5, 6, 2**40])
    both("reset", seed=[None, 7, None])
    assert ours.np_random_seed == theirs.np_random_seed == (5, 7, 2**40)
    assert ours.np_random[1].random() == theirs.np_random[1].random()
    both("set_attr", "pay", [1.0, 2.0, 3.0])
    both("call", "raise_pay", by=0.5)
    both("step", ACTIONS[0])
    both("set_attr", "pay", 4.0)
    both("get_attr", "pay")
    both("render")
    for vector in (ours, theirs):
        with pytest.raises(AttributeError):
            vector.get_attr("absent")
        with pytest.raises(ValueError, match="2"):
            vector.set_attr("pay", [1, 2])
        with pytest.raises(ValueError, match="2"):
            vector.reset(seed=[1, 2])
    both("close")
    assert ours.closed


def test_taxis_action_mask_belongs_to_the_observation(mode):
    factories = [lambda: gym.make("Taxi-v4", max_episode_steps=2)] * 4
    both = beside(*gymnasium_pair(sf.make("Taxi-v4", 4, max_episode_steps=2), mode, factories))
    assert "action_mask" in both("reset", seed=[0, 1, 2, 3])[1]
    for step in range(7):
        both("step", np.full(4, step % 6))


def test_native_hoppers_move_as_gymnasiums(mode):
    env = MapObservation(sf.make("Hopper-v5", 2, engine="native"), lambda obs: obs)
    ours, theirs = gymnasium_pair(env, mode, [lambda: gym.make("Hopper-v5")] * 2)
    assert_alike(ours.reset(seed=[3, 4])[0], theirs.reset(seed=[3, 4])[0])
    ends = 0
    for action in np.random.default_rng(0).uniform(-1, 0, (60, 2, 3)).astype(np.float32):
        expected = theirs.step(action)
        assert_alike(ours.step(action)[:4], expected[:4])
        ends += expected[2].sum()
    assert ends > 2


def test_a_slot_waits_through_a_whole_action_repeat():
    ours = sf.adapters.to_gymnasium(
        sf.make(talkative(1, 9), action_repeat=2), autoreset_mode="next_step"
    )
    ours.reset()
    rewards = [ours.step([0, 0])[1].tolist() for _ in range(4)]
    assert rewards == [[1, 3], [0, 7], [1, 0], [0, 3]] and ours.get_attr("steps_ever") == (2, 6)


def test_slots_that_cannot_wait_still_restart_late():
    env = FrameStack(sf.make(talkative(*LENGTHS)), 2)
    ours, theirs = gymnasium_pair(env, AutoresetMode.NEXT_STEP)
    ours.reset(), theirs.reset()
    for action in ACTIONS:
        (obs, *outcome, _), (expected, *expected_outcome, _) = (
            ours.step(action),
            theirs.step(action),
        )
        assert_alike((obs[:, -1, 2:], outcome), (expected[:, 2:], expected_outcome))


def test_a_task_says_what_needs_separate_envs():
    ours = sf.adapters.to_gymnasium(sf.make("Hopper-v5", 2, engine="native"))
    ours.set_attr("_healthy_reward", [2.0, 2.0])
    assert ours.get_attr("_healthy_reward") == (2, 2)
    with pytest.raises(sf.ConfigError, match="engine='serial'"):
        ours.set_attr("_healthy_reward", [1.0, 2.0])
    with pytest.raises(sf.ConfigError, match="engine='serial'"):
        ours.reset(options={"x": 1})


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=pytest.mark.slow)])
def test_infos_that_fit_no_array_or_pipe_end_nothing(workers):
    with sf.make([lambda f=f: Awkward(f()) for f in talkative(3, 3)], workers=workers) as env:
        ours = sf.adapters.to_gymnasium(env)
        ours.reset()
        info = ours.step([0, 0])[-1]
    assert info["_ragged"].tolist() == [True, False] and ("stream" in info) == (workers is None)


# Stable-Baselines3.


def sb3_pair(env):
    theirs = DummyVecEnv([lambda f=f: Monitor(f()) for f in talkative(*LENGTHS)])
    return sf.adapters.to_sb3(env), theirs


def test_sb3_steps_and_resets_alike(env):
    ours, theirs = sb3_pair(env)
    both = beside(ours, theirs)
    both("set_options", [{"total": 1}, {}, {"total": 3}])
    for _ in range(2):  # options last for one reset
        both("reset")
        assert_alike(ours.reset_infos, theirs.reset_infos)
        for action in ACTIONS:
            both("step", action)
            assert_alike(ours.reset_infos, theirs.reset_infos)


def test_sb3_attributes_are_alike(env):
    ours, theirs = sb3_pair(env)
    both = beside(ours, theirs)
    for name in ("num_envs", "observation_space", "action_space", "render_mode"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.metadata["render_fps"] == 20 and ours.metadata["author"] == "tests"
    seeds = ours.seed()
    both("reset")
    assert ours.get_attr("np_random_seed") == seeds
    for name in ("raise_pay", "reset", "pay", "absent"):  # none of which is called
        both("has_attr", name)
    both("env_method", "raise_pay", 2, indices=[2, 0])
    both("env_method", "raise_pay", by=1)
    assert ours.get_attr("raise_pay", 1)[0](5) == theirs.get_attr("raise_pay", 1)[0](5)
    both("step", ACTIONS[0])
    both("set_attr", "pay", 9.0, -1)
    both("get_attr", "pay", [2, 1])
    for kind in (Monitor, gym.wrappers.TimeLimit, ClipRewardEnv, gym.Wrapper):
        both("env_is_wrapped", kind, [0, 1])
    both("get_images")
    both("render")
    both("close")


def test_sb3_reads_a_tasks_method_without_calling_it():
    class Counting(Sled):
        calls = 0

        def count(self):
            self.calls += 1

    ours = sf.adapters.to_sb3(sf.make(Counting(), 2, engine="native"))
    assert ours.has_attr("count") and not ours.has_attr("absent")
    ours.get_attr("count")[0]()
    assert ours.get_attr("calls") == [1, 1]
    ours.set_options({"x": 1})
    with pytest.raises(sf.ConfigError, match="takes no reset options"):
        ours.reset()


def test_sb3s_floats_are_rounded_for_a_box_of_integers():
    class Geared(Counter):
        action_space = spaces.Box(0, 3, (2,), np.int32)

    ours = sf.adapters.to_sb3(sf.make(Geared))
    ours.reset()
    assert ours.step(np.array([[0.4, 2.6]]))[-1][0]["action"].tolist() == [0, 3]


def arcade():
    return ClipRewardEnv(EpisodicLifeEnv(Monitor(Arcade())))


def test_a_games_score_is_at_hand_under_wrappers_that_hide_it():
    both = beside(sf.adapters.to_sb3(sf.make(arcade, 2)), DummyVecEnv([arcade] * 2))
    both("reset")
    infos = [both("step", np.zeros(2, int))[-1][0] for _ in range(8)]
    assert [info["episode"]["r"] for info in infos if "episode" in info] == [120, 120]
    info = sf.make(arcade, 2).rollout(8).info
    assert info["episode/r"][info["_episode/r"]].tolist() == [120] * 4
    agent, rows = small("PPO", sf.make(arcade, 2), n_steps=3), []
    agent.learn(12, rows.append)
    assert rows[-1]["episode_return"] < 2 and rows[-1]["monitor_return"] == 120
    agent.save("agent")
    env = sf.make(arcade, 2)
    with warnings.catch_warnings(action="ignore"):  # a life cannot be replayed by itself
        loaded = sf.load("agent", env)
    assert loaded._training_state.statistics.end_iteration(0, {})["monitor_return"] == 120


def test_sb3_gets_an_episode_that_our_limit_hides_from_a_monitor():
    ours = sf.adapters.to_sb3(sf.make(lambda: Monitor(Arcade()), max_episode_steps=1))
    ours.reset()
    assert ours.step(np.zeros(1, int))[-1][0]["episode"]["r"] == 20


# TorchRL.


def torchrl_pair(env):
    def wrapped(factory):
        ready = GymWrapper(factory(), categorical_action_encoding=True)
        ready.unwrapped.resets = 0  # it takes a reset to learn the specs
        return ready

    theirs = SerialEnv(3, [lambda f=f: wrapped(f) for f in talkative(*LENGTHS)])
    return sf.adapters.to_torchrl(env), theirs


def scripted():
    actions = iter(torch.tensor(ACTIONS))
    return lambda tensordict: tensordict.set("action", next(actions))


def assert_same_tensordicts(found, expected):
    torch.testing.assert_close(dict(found.items(True, True)), dict(expected.items(True, True)))


def test_torchrl_rolls_out_alike(env):
    ours, theirs = torchrl_pair(env)
    for options in (
        {"break_when_any_done": True},
        {"break_when_any_done": False},
        {"break_when_any_done": False, "break_when_all_done": True},
        {"break_when_any_done": False},
    ):
        assert_same_tensordicts(*(x.rollout(11, scripted(), **options) for x in (ours, theirs)))


def test_torchrl_steps_and_resets_some_slots_alike(env):
    def run(vector):
        policy, some = scripted(), torch.tensor([False, True, True])
        seen = [vector.reset(options={"total": 5})]
        seen += [vector.step(policy(seen[-1].clone()).set("_step", some))["next"]]
        seen += [vector.reset(seen[-1].exclude("reward").set("_reset", some[:, None].flip(0)))]
        seen += vector.step_and_maybe_reset(policy(seen[-1].clone()))
        return seen

    for pair in zip(*map(run, torchrl_pair(env)), strict=True):
        assert_same_tensordicts(*pair)


def test_torchrl_attributes_are_alike(env):
    ours, theirs = torchrl_pair(env)
    for name in ("batch_size", "action_keys", "done_keys", "reward_keys", "reset_keys"):
        assert getattr(ours, name) == getattr(theirs, name)
    for name in ("observation_spec", "action_spec", "reward_spec", "done_spec"):
        found, expected = (getattr(x, name).zero() for x in (ours, theirs))
        torch.testing.assert_close(found, expected)
    assert ours.set_seed(3) == theirs.set_seed(3)
    assert ours.set_seed(3, static_seed=True) == theirs.set_seed(3, static_seed=True)
    assert ours.length == list(LENGTHS) and ours.raise_pay(2) == [3] * 3
    assert not hasattr(ours, "absent")
    ours.close(), theirs.close()
    assert ours.is_closed and theirs.is_closed


def test_torchrl_reads_infos_as_its_info_reader_does():
    def taxi():
        return gym.make("Taxi-v4", max_episode_steps=2)

    ours = sf.adapters.to_torchrl(sf.make(taxi, 2, seed=0), info_keys=["action_mask"])
    check_env_specs(ours, break_when_any_done="both")
    theirs = GymWrapper(taxi(), categorical_action_encoding=True)
    reader = default_info_dict_reader(["action_mask"], [ours.observation_spec["action_mask"][0]])
    assert theirs.set_info_dict_reader(reader).reset().keys() == ours.reset().keys()
    rollout, rules = ours.rollout(7, break_when_any_done=False), taxi().unwrapped
    for part in (rollout, rollout["next"]):
        expected = [rules.action_mask(state) for state in part["observation"].ravel().tolist()]
        assert_alike(part["action_mask"].flatten(0, 1).numpy(), np.array(expected))
    with pytest.raises(sf.ConfigError, match="Did you mean 'action_mask'"):
        sf.adapters.to_torchrl(sf.make(taxi), info_keys=["actionmask"])


def test_torchrl_reads_an_info_entry_that_comes_late():
    keys = {"is_success": spaces.Box(0, 1, (), bool)}
    ours = sf.adapters.to_torchrl(sf.make(talkative(2, 2)), info_keys=keys)
    assert ours.rollout(2)["next", "is_success"].tolist() == [[False, True], [False, False]]


def test_torchrl_refuses_to_go_on_with_a_slot_that_could_not_wait():
    ours = sf.adapters.to_torchrl(FrameStack(sf.make(talkative(*LENGTHS)), 2))
    for _ in range(2):
        ours.rollout(9, break_when_any_done=False, break_when_all_done=True)
    start = ours.rand_action(ours.reset())
    assert not start["observation"][:, :, 2].any()
    ours.step(start.clone().set("_step", torch.tensor([True, False, True])))
    with pytest.raises(sf.ConfigError, match="Reset it first"):
        ours.step(start)


def test_torchrls_specs_hold_for_narrow_types():
    narrow = spaces.Dict(
        flags=spaces.Box(0, 1, (2,), bool),
        counts=spaces.Box(0, 9, (2,), np.uint16),
        half=spaces.Box(-0.1, 0.3, (), np.float16),
        choice=spaces.Discrete(3, dtype=np.int8),
    )
    check_env_specs(sf.adapters.to_torchrl(sf.make(lambda: AnySpaces(narrow, narrow), 2, seed=0)))
