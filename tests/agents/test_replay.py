import numpy as np
import pytest
import torch
from doubles import Match, counters, faulty
from helpers import assert_same, zeros
from hypothesis import given
from hypothesis import strategies as st
from small_agents import small

import surefoot as sf


def buffer_for(env, capacity, **options):
    return sf.ReplayBuffer(capacity, env.observation_space, env.action_space, **options)


def everything(buffer):
    return buffer.gather(torch.arange(len(buffer)))


def test_after_wrapping_round_twice_each_next_observation_is_its_own_episodes():
    env = sf.make(counters(3))
    buffer = buffer_for(env, 7)
    for steps in (2, 9, 1, 5):
        buffer.add(env.rollout(steps))
    batch = everything(buffer)
    assert len(buffer) == 7
    assert sorted((3 * batch.obs[:, 1] + batch.obs[:, 2]).tolist()) == list(range(10, 17))
    assert_same(batch.next_obs, batch.obs + torch.tensor([0, 0, 1]))
    assert_same(batch.discount == 0, batch.next_obs[:, 2] == 3)


@pytest.mark.slow
@given(st.integers(3, 40), st.integers(1, 5), st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_n_step_returns_stop_at_episode_ends_and_at_the_newest_row(capacity, n_steps, sizes):
    env = sf.make(counters(2, 4, None, nested=True), max_episode_steps=5)
    buffer = buffer_for(env, capacity, gamma=0.5, n_steps=n_steps)
    for size in sizes:
        buffer.add(env.rollout(size))
    batch, lengths = everything(buffer), torch.tensor([2, 4, 5])
    slot, episode, step = batch.obs["state"].long().T
    taken = torch.minimum(lengths[slot] - step, sum(sizes) - episode * lengths[slot] - step).clamp(
        max=n_steps
    )
    assert_same(batch.next_obs["state"].long(), torch.stack([slot, episode, step + taken], 1))
    assert_same(batch.next_obs["pair"][0], step + taken)
    torch.testing.assert_close(batch.reward, 2 - 2 * 0.5**taken)
    terminal = (step + taken == lengths[slot]) & (slot < 2)
    torch.testing.assert_close(batch.discount, 0.5**taken * ~terminal)


def test_no_return_spans_steps_that_the_buffer_did_not_see():
    env = sf.make(counters(None))
    buffer = buffer_for(env, 10, gamma=1, n_steps=5)
    buffer.add(env.rollout(2))
    env.reset()
    env.step(zeros(env)), env.step(zeros(env))  # the count goes on as if nothing had happened
    buffer.add(env.rollout(2))
    assert everything(buffer).reward.tolist() == [2, 1, 2, 1]


def test_a_diverged_step_is_invalid_and_in_no_return():
    env = sf.make(faulty("nan", slot=0, count=1))
    buffer = buffer_for(env, 10, gamma=1, n_steps=3)
    with pytest.warns(sf.SurefootWarning):
        buffer.add(env.rollout(4))
    batch = everything(buffer)
    assert batch.valid.tolist() == [True, True, False, True]
    assert batch.reward.tolist() == [2, 1, 0, 1] and batch.discount.tolist() == [1, 1, 0, 1]


def test_samples_are_uniform_over_what_is_filled():
    torch.manual_seed(0)
    env = sf.make(counters(None))
    buffer = buffer_for(env, 100)
    with pytest.raises(sf.ConfigError, match="empty"):
        buffer.sample(1)
    buffer.add(env.rollout(5))
    assert (buffer.sample(20_000).obs[:, 2].long().bincount() / 20_000).tolist() == pytest.approx(
        [0.2] * 5, abs=0.01
    )


@pytest.mark.parametrize("task", ["Pendulum-v1", "HalfCheetah-v5", lambda: Match("box", "image")])
@pytest.mark.parametrize("n_steps", [1, 3])
def test_it_takes_little_more_than_the_bytes_of_what_it_stores(task, n_steps):
    env = sf.make(task)
    buffer, rollout = buffer_for(env, 1000, n_steps=n_steps), env.rollout(1)
    buffer.add(rollout)
    stored = sum(
        x.nbytes
        for x in (
            rollout.obs,
            rollout.final_obs,
            rollout.action,
            rollout.reward,
            rollout.terminated,
        )
    )
    assert sum(x.nbytes for x in buffer.buffers()) <= 1.2 * 1000 * stored
    assert_same(buffer.sample(1).obs, rollout.obs[0])  # raw, and uint8 if it was


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    env = sf.make(lambda: Match("box", "image"))
    with pytest.raises(sf.TooLargeError, match=rf"{np.round(878e9 / 2**30, 1)} GiB.*buffer_size"):
        sf.SAC(env, sf.SACConfig(buffer_size=10**9))
    with pytest.raises(sf.TooLargeError, match="buffer_size"):
        buffer_for(env, 10**9)


def test_it_takes_no_memory_until_the_first_add_in_whatever_mode_that_comes():
    env = sf.make(counters(None))
    buffer, rollout = buffer_for(env, 1000), env.rollout(2)
    buffer.load_state_dict(buffer.state_dict())
    assert sum(x.nbytes for x in buffer.buffers()) < 100
    with torch.inference_mode():
        buffer.add(rollout)
    buffer.add(rollout)
    assert len(buffer) == 4 and sum(x.nbytes for x in buffer.buffers()) >= buffer.nbytes


@pytest.mark.parametrize("name", ["SAC", "XQC", "DQN"])
def test_an_envs_own_rollout_is_stored_in_the_agents_scale(name):
    env = sf.make("CartPole-v1" if name == "DQN" else "Pendulum-v1", 2, seed=0)
    agent, rollout = small(name, env), env.rollout(25)
    agent.replay.add(rollout)
    stored = agent.replay.gather(torch.arange(50)).action
    torch.testing.assert_close(agent.policy.to_env(stored), rollout.action.flatten(0, 1))
    assert 0.9 < stored.abs().max() <= 1


def test_a_rollout_that_lacks_the_buffers_extras_is_refused():
    agent = small("Sunrise", sf.make("Pendulum-v1", 2, seed=0))
    with pytest.raises(sf.ConfigError, match="Put it in the rollout's extras"):
        agent.replay.add(agent.env.rollout(2))
    assert not len(agent.replay)
