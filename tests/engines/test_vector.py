"""Other libraries' vector envs, held to a plain loop over the same envs."""

import functools

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch
from doubles import counters
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import assert_same
from small_agents import small
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

import surefoot as sf


def copying(env):
    return gym.wrappers.TransformObservation(env, np.copy, None)


def uneven():
    """Slots that end at different times, by termination and by truncation."""
    *ending, endless = (lambda f=f: copying(f()) for f in counters(2, 3, 5, None))
    return [*ending, lambda: gym.wrappers.TimeLimit(endless(), 4)]


def carts():
    return [functools.partial(gym.make, "CartPole-v1", max_episode_steps=n) for n in (7, 500, 500)]


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


SOURCES = [
    *(
        pytest.param(functools.partial(SyncVectorEnv, autoreset_mode=mode), id=mode.name)
        for mode in AutoresetMode
    ),
    *(
        slow(
            functools.partial(AsyncVectorEnv, autoreset_mode=mode, context="fork"),
            id=f"async {mode.name}",
        )
        for mode in AutoresetMode
    ),
    pytest.param(DummyVecEnv, id="DummyVecEnv"),
    slow(functools.partial(SubprocVecEnv, start_method="fork"), id="SubprocVecEnv"),
]


def played(source, steps=60, **options):
    with sf.make(source, seed=0, **options) as env:
        first = env.rollout(steps)
        masked = env.reset(mask=torch.arange(env.num_envs) == 1)
        return [vars(first), masked, vars(env.rollout(9))]


@pytest.mark.parametrize("build", SOURCES)
def test_transitions_are_those_of_a_plain_loop(build):
    for envs, options in [(uneven, {}), (carts, {}), (uneven, {"max_episode_steps": 3})]:
        assert_same(played(build(envs()), **options), played(envs(), **options))


@pytest.mark.parametrize("build", SOURCES)
def test_it_keeps_the_rules_and_reaches_the_envs(build):
    sf.testing.check_env(build(uneven()), steps=12)
    with sf.make(build(uneven())) as env:
        env.set_attr("pay", 3.0)
        assert env.rollout(1).reward.tolist() == [[3.0] * 4] and env.call("slot") == [0, 1, 2, 3]
        with pytest.raises(sf.ConfigError, match="no attribute 'pya'"):
            env.call("pya")


def test_a_wrapped_vecenv_gives_true_transitions_and_says_what_it_cannot_do():
    with sf.make(VecMonitor(DummyVecEnv(uneven())), seed=0) as env, sf.make(uneven()) as plain:
        ours, theirs = env.rollout(20), plain.rollout(20)
        for name in ("obs", "final_obs", "terminated", "truncated"):
            assert_same(getattr(ours, name), getattr(theirs, name))
        with pytest.raises(sf.ConfigError, match=r"cannot reset some slots.*no VecEnvWrapper"):
            env.reset(mask=[True, False, False, False])
        with pytest.raises(AssertionError, match=r"'Masked resets'.*no VecEnvWrapper"):
            sf.testing.check_env(env, steps=5)


class ForgetfulVecEnv(DummyVecEnv):
    def step_wait(self):
        *results, infos = super().step_wait()
        return *results, [{} for _ in infos]


class ForgetfulVectorEnv(SyncVectorEnv):
    def __init__(self, factories):
        super().__init__(factories, autoreset_mode=AutoresetMode.SAME_STEP)

    def step(self, action):
        return *super().step(action)[:4], {}


@pytest.mark.parametrize("build", [ForgetfulVecEnv, ForgetfulVectorEnv])
def test_a_missing_final_observation_is_refused(build):
    with pytest.raises(sf.SimulatorError, match=r"no final observation.*factories"):
        sf.make(build(uneven())).rollout(2)


def test_a_vector_env_that_does_not_say_when_it_restarts_is_refused():
    source = gym.make_vec("CartPole-v1", 2)
    source.metadata = {}
    with pytest.raises(sf.ConfigError, match="autoreset_mode"):
        sf.make(source)


@pytest.mark.parametrize("build", [DummyVecEnv, SOURCES[1].values[0]])
def test_a_final_observation_that_the_envs_reset_overwrote_is_refused(build):
    with pytest.raises(sf.SimulatorError, match="reuse one array"):
        sf.make(build(counters(2, 3))).rollout(60)


def cart_pole(obs, action):
    env = gym.make("CartPole-v1").unwrapped
    env.reset()
    env.state = obs.double().numpy()
    return env.step(int(action))[:3]


def assert_real(rollout):
    """Every transition obeys the physics, so none is a dummy, and no final observation a start."""
    rows = [x.flatten(0, 1) for x in (rollout.obs, rollout.action, rollout.final_obs)]
    after, reward, fell = zip(*map(cart_pole, *rows[:2]), strict=True)
    np.testing.assert_allclose(rows[2], after, atol=1e-5)
    assert rollout.reward.flatten().tolist() == list(reward)
    assert rollout.terminated.flatten().tolist() == list(fell) and sum(fell) > 5
    assert rollout.obs[1:][rollout.done[:-1]].abs().max() <= 0.05


def test_gymnasiums_own_batch_that_ignores_masks_never_steps_a_dummy():
    source = gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    with sf.make(source, seed=0) as env:
        rollout = env.rollout(100)
    assert_real(rollout)
    assert not rollout.truncated.any()


def test_a_batch_that_cannot_restart_one_slot_is_refused():
    source = gym.vector.VectorWrapper(gym.make_vec("CartPole-v1", 3))
    with pytest.raises(sf.ConfigError, match=r"cannot reset some slots.*Pass the id"):
        sf.make(source, seed=0).rollout(100)


@pytest.mark.slow
def test_envpool_keeps_a_games_other_lives():
    pool = envpool.make_gymnasium("Breakout-v5", num_envs=2, episodic_life=True)
    with sf.make(pool, seed=0) as env:
        rollout = env.rollout(500)
    for lives, done in zip(rollout.info["lives"].T, rollout.done.T, strict=True):
        assert lives[done][:6].tolist() == [4, 3, 2, 1, 0, 4]


def test_envpool_never_steps_a_dummy_and_truncates_at_its_limit():
    def pool():
        return envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=0, max_episode_steps=25)

    with sf.make(pool(), seed=0) as env:
        rollout = env.rollout(120)
        small("PPO", env, stagger_steps=5).learn(64)
    assert_real(rollout)
    assert rollout.truncated.any()
    assert (rollout.info["step_count"][rollout.truncated] == 25).all()
    sf.testing.check_env(pool(), steps=30)
    with sf.make(pool(), action_repeat=3, seed=0) as env:
        rollout = env.rollout(40)
    assert rollout.reward[~rollout.done].eq(3).all() and rollout.reward.min() >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_envs": 7}, "has 4 slots, not 7"),
        ({"action_repeat": 2}, "cannot hold back a slot"),
        ({"max_episode_steps": -1}, "keeps its own limit"),
        ({"randomize": True}, "randomize needs"),
    ],
)
def test_what_it_cannot_do_is_refused_and_leaves_it_free(options, message):
    source = SyncVectorEnv(uneven())
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(source, **options)
    with sf.make(source), pytest.raises(sf.ConfigError, match="already belongs"):
        sf.make(source)


def test_an_envpool_resumes_from_new_episodes_and_says_so(capsys):
    def pool():
        return sf.make(envpool.make_gymnasium("CartPole-v1", num_envs=3))

    small("PPO", pool()).learn(24).save("agent")
    assert sf.load("agent", pool()).learn(24).steps == 48
    assert "3 of the 3 episodes" in capsys.readouterr().err


def test_a_reward_of_the_wrong_shape_is_refused():
    source = gym.wrappers.vector.TransformReward(SyncVectorEnv(carts()), lambda r: r[:, None])
    with pytest.raises(sf.SimulatorError, match=r"shape \(3, 1\) as reward"):
        sf.make(source).rollout(1)
