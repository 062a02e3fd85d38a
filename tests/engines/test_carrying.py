"""An env that carries something between episodes goes on exactly, or its resume is refused."""

import itertools

import carriers
import gymnasium as gym
import numpy as np
import pytest
import torch
from carriers import WAYS, Curriculum
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import assert_same, weights
from simulators import Walk
from small_agents import small
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import surefoot as sf
from surefoot.checkpoints import file


def through_a_file(state):
    file.write("state", state)
    return file.read("state")


def assert_goes_on_exactly(build, steps=20):
    """In a new env and in the same one, and again from a state that a loaded env has saved."""
    carriers.forget()
    with build() as env:
        env.rollout(steps)
        state = through_a_file(env.state_dict())
        expected = [env.rollout(7), env.rollout(7)]
        env.load_state_dict(state)
        assert_same(env.rollout(7), expected[0])
    for rollout in expected:
        carriers.forget()
        with build() as env:
            env.load_state_dict(state)
            assert_same(env.rollout(7), rollout)
            state = through_a_file(env.state_dict())
    return expected[0]


@pytest.mark.parametrize("way", WAYS)
def test_a_curriculum_goes_on_at_its_level_wherever_it_keeps_it(way):
    rollout = assert_goes_on_exactly(lambda: sf.make(WAYS[way], 2, seed=0))
    assert rollout.obs[0, :, 0].min() >= 7


@pytest.mark.slow
def test_a_curriculum_goes_on_in_workers_and_between_engines():
    factories = [WAYS[way] for way in ("attribute", "wrapper", "nested", "deque", "generator")]
    env = sf.make(factories, seed=0)
    env.rollout(20)
    with sf.make(factories, workers=2) as other:
        other.load_state_dict(env.state_dict())
        assert_same(other.rollout(7), env.rollout(7))
        back = sf.make(factories)
        back.load_state_dict(other.state_dict())
    assert_same(back.rollout(7), env.rollout(7))


@pytest.mark.parametrize("way", ["attribute", "class"])
def test_an_agent_on_a_curriculum_ends_with_the_weights_of_an_unbroken_run(way):
    carriers.forget()
    agent = small("PPO", sf.make(WAYS[way], 2, seed=0)).learn(64)
    agent.save("agent")
    levels = agent.env.call("level")
    agent.learn(64)
    carriers.forget()
    resumed = sf.load("agent", sf.make(WAYS[way], 2))
    assert resumed.env.call("level") == levels == ([11, 11] if way == "attribute" else [21, 22])
    assert_same(weights(resumed.learn(64)), weights(agent))


def test_a_normalizing_wrapper_keeps_its_statistics():
    def factory():
        return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))

    assert_goes_on_exactly(lambda: sf.make(factory, 2, seed=0), 60)


@pytest.mark.parametrize("batch", [SyncVectorEnv, DummyVecEnv])
def test_a_curriculum_in_a_vector_env_goes_on_with_its_next_episode(batch):
    env, other = (sf.make(batch([WAYS["attribute"], WAYS["nested"]]), seed=0) for _ in range(2))
    assert env.rollout(20).obs[-1, :, 0].tolist() == [7, 7]
    other.load_state_dict(through_a_file(env.state_dict()))
    assert other.observe()[:, 0].tolist() == [8, 8]


def test_vecnormalize_keeps_its_statistics():
    source, other = (VecNormalize(DummyVecEnv([WAYS["attribute"]])) for _ in range(2))
    env = sf.make(source, seed=0)
    env.rollout(20)
    sf.make(other).load_state_dict(env.state_dict())
    assert other.ret_rms.var == source.ret_rms.var != 1


def test_a_simulator_with_no_state_dict_keeps_its_attributes():
    class Counting(Walk):
        steps = 0

        def step(self, action, mask):
            self.steps += 1
            return super().step(action, mask)

    env, other = (sf.make(Counting, 3, seed=0) for _ in range(2))
    env.rollout(20)
    other.load_state_dict(through_a_file(env.state_dict()))
    assert other.call("steps") == [20] * 3


def test_a_table_that_the_user_shares_with_the_env_stays_shared():
    env = sf.make(lambda: Curriculum(lambda env: env.table["level"], table={"level": 0}), seed=0)
    env.call("table")[0]["level"] = 5
    env.reset()
    table = {"level": 0}
    other = sf.make(lambda: Curriculum(lambda env: env.table["level"], table=table))
    other.load_state_dict(env.state_dict())
    assert table == {"level": 5} and other.call("table")[0] is table


def test_an_env_that_draws_from_numpys_global_generator_goes_on():
    env, other = (sf.make(lambda: Curriculum(lambda env: np.random.rand())) for _ in range(2))
    env.rollout(4)
    other.load_state_dict(env.state_dict())
    assert_same(other.rollout(1).final_obs, env.rollout(1).final_obs)


def test_an_episode_whose_simulator_is_out_of_reach_starts_again_at_the_right_level(capsys):
    env, other = (sf.make(carriers.Remote, seed=0) for _ in range(2))
    env.rollout(20)
    other.load_state_dict(env.state_dict())
    assert "1 of the 1 episodes" in capsys.readouterr().err
    rollout = other.rollout(1)
    assert rollout.obs[0, 0, 0] == 8 and rollout.info["step_count"].item() == 1


@pytest.mark.parametrize("rise", [lambda env: next(env.levels), carriers.in_module])
def test_a_level_that_cannot_be_saved_refuses_the_resume_and_the_policy_is_kept(rise):
    def factory():
        return Curriculum(rise, levels=itertools.count())

    agent = small("PPO", sf.make(factory, seed=0)).learn(32)
    agent.save("agent")
    carriers.forget()
    with pytest.raises(sf.CheckpointError, match=r"an iterator or a closure.*--init"):
        sf.make(factory).load_state_dict(agent.env.state_dict())
    assert_same(weights(sf.load("agent")), weights(agent))


def test_a_function_that_a_call_gave_must_be_given_again():
    env, other = (sf.make(WAYS["attribute"], seed=0) for _ in range(2))
    env.call("rise_by", 10)
    env.rollout(4)
    with pytest.raises(sf.CheckpointError, match=r"call set rise.*Make that call again"):
        other.load_state_dict(env.state_dict())
    other.call("rise_by", 10)
    other.load_state_dict(env.state_dict())
    assert_same(other.rollout(7), env.rollout(7))


@pytest.mark.slow
def test_a_vector_env_in_other_processes_resumes_only_if_its_envs_are_a_librarys():
    with sf.make(AsyncVectorEnv([WAYS["attribute"]], context="fork")) as env:
        env.reset()
        with pytest.raises(sf.CheckpointError, match=r"other processes.*factories and workers"):
            env.load_state_dict(env.state_dict())
    with sf.make(AsyncVectorEnv([lambda: gym.make("CartPole-v1")], context="fork")) as env:
        env.rollout(3)
        env.load_state_dict(env.state_dict())
        rollout = env.rollout(3)
        assert rollout.info["step_count"].ravel().tolist() == [1, 2, 3]
        assert len(rollout.obs.unique(dim=0)) == 3


def test_an_env_that_has_been_drawn_still_resumes():
    env, other = (sf.make("CartPole-v1", seed=0) for _ in range(2))
    env.rollout(30)
    env.render()
    other.load_state_dict(env.state_dict())
    assert_same(other.rollout(30), env.rollout(30))


def test_a_data_set_is_not_saved_and_a_change_to_one_entry_is():
    def factory():
        return Curriculum(lambda env: env.prices[12345], prices=np.arange(2.0**17))

    env, other = sf.make(factory, seed=0), sf.make(factory)
    env.rollout(5)
    assert sum(x.nbytes for x in sf.tree.leaves(env.state_dict()) if torch.is_tensor(x)) < 4000
    env.call("__dict__")[0]["prices"][12345] = -1
    other.load_state_dict(env.state_dict())
    assert other.reset()[0, 0] == -1
