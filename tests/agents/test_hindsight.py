"""Hindsight replay takes goals from an episode's own future, and the env's own rewards for them."""

import collections
from functools import partial

import numpy as np
import pytest
import torch
from goals import Bits, Trail
from gymnasium import spaces
from helpers import assert_same, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from small_agents import small

import surefoot as sf
from surefoot.agents.replay.hindsight import GoalRewardCheck


def buffer_for(env, capacity=1000, **options):
    return sf.HindsightBuffer(
        capacity, env.observation_space, env.action_space, gamma=0.5, **options
    )


def trails(slots, limit, first=0, **options):
    kinds = [{}, {"falls_at": 3}, {"nan_at": 4}]
    envs = [partial(Trail, first + slot, **kinds[slot]) for slot in range(slots)]
    return sf.make(envs, max_episode_steps=limit, seed=0, **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The simulation of")
@settings(max_examples=30)
@given(
    st.integers(3, 40),
    st.integers(1, 30),
    st.lists(st.integers(1, 9) | st.sampled_from(["reset", "skip", "resize"]), max_size=8),
)
def test_goals_are_exactly_those_that_the_same_episode_went_on_to(capacity, limit, events):
    env = trails(3, limit)
    buffer, stored, stretch = buffer_for(env, capacity), [], 0
    for count, event in enumerate([2, *events]):
        if event == "reset":
            env.reset(mask=np.arange(env.num_envs) == 0)
        elif event == "skip":
            env.rollout(1)
            stretch += 1
        elif event == "resize":
            env = trails(5 - env.num_envs, limit, 10 * count)
        else:
            buffer.add(rollout := env.rollout(event))
            places = rollout.final_obs["achieved_goal"].flatten(0, 1).tolist()
            for place, bad in zip(places, rollout.info["diverged"].ravel(), strict=True):
                stored.append(None if bad else (stretch, *place))
    kept = list(filter(None, stored[-capacity:]))
    allowed = {(a[1:], b[1:]) for a in kept for b in kept if a[:3] == b[:3] and a[3] <= b[3]}
    torch.manual_seed(0)
    batch = buffer.relabelled(env, 20_000)
    new = batch.valid & (batch.obs["desired_goal"][:, 0] >= 0)
    pairs = torch.cat([batch.next_obs["achieved_goal"], batch.obs["desired_goal"]], 1)[new]
    assert {(tuple(x[:3]), tuple(x[3:])) for x in pairs.unique(dim=0).tolist()} == allowed
    assert_same(batch.obs["desired_goal"], batch.next_obs["desired_goal"])


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["serial", "parallel"])
def test_rewards_and_endings_are_the_envs_and_a_fall_still_ends(engine):
    with trails(2, 4, engine=engine) as env:
        buffer = buffer_for(env, goals=3)
        buffer.add(env.rollout(12))
        torch.manual_seed(0)
        batch = buffer.relabelled(env, 4000)
    (slot, _, step), goal = batch.next_obs["achieved_goal"].T, batch.obs["desired_goal"][:, 2]
    assert (goal < 0).float().mean() == pytest.approx(1 / 4, abs=0.03)
    assert_same(batch.reward, (goal == step).float() - 1)
    ends = ((goal == step) & (step % 2 == 0)) | ((slot == 1) & (step == 3))
    assert_same(batch.discount, 0.5 * ~ends)
    shares = collections.Counter(goal[(slot == 0) & (step == 1) & (goal > 0)].tolist())
    assert sorted(shares) == [1, 2, 3, 4] and min(shares.values()) > 0.6 * max(shares.values())


def test_a_method_that_takes_no_batches_is_asked_row_by_row():
    env = sf.make(Bits, 2, max_episode_steps=5, seed=0)
    buffer = buffer_for(env)
    buffer.add(env.rollout(20))
    batch = buffer.relabelled(env, 200)
    assert_same(batch.discount == 0, batch.reward == 0)
    assert 0.2 < (batch.reward == 0).float().mean() < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("her", [True, False])
def test_a_sparse_goal_is_learnt_only_in_hindsight(her):
    env = sf.make(partial(Bits, 8), 16, max_episode_steps=8, seed=0)
    config = sf.DQNConfig(
        her=her,
        gamma=0.8,
        net_arch=(128,),
        learning_rate=5e-3,
        train_freq=1,
        batch_size=128,
        target_update_interval=200,
        exploration_steps=1500,
        learning_starts=300,
        compile=False,
    )
    success = sf.evaluate(sf.DQN(env, config, seed=0).learn(6000), env, 160).success_rate
    assert success > 0.8 if her else success < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SAC", "Sunrise", "XQC", "DQN"])
def test_it_resumes_exactly_on_a_device(name):
    def make():
        source = Bits if name == "DQN" else "PointMaze_UMaze-v3"
        return sf.make(source, 2, max_episode_steps=7, seed=0)

    device = sf.testing.simulated_accelerator()
    agent = small(name, make(), her=True, n_steps=1, buffer_size=20, device=device).learn(24)
    agent.save("agent")
    assert_same(weights(sf.load("agent", make(), device=device).learn(8)), weights(agent.learn(8)))


def test_what_it_cannot_relabel_is_refused():
    class Endless(Trail):
        compute_terminated = None

    for make, settings_, message in [
        (lambda: sf.make("Hopper-v5"), {}, "'achieved_goal', .*'desired_goal', .*compute_reward"),
        (lambda: sf.make(Endless), {}, "lacks the method compute_terminated"),
        (lambda: sf.make(Trail), {"n_steps": 3}, "needs n_steps=1"),
        (lambda: sf.make(Trail, action_repeat=2), {}, "paid -2 for a step.*gives -1"),
    ]:
        with pytest.raises(sf.ConfigError, match=message):
            small("SAC", make(), **{"her": True, "n_steps": 1} | settings_).learn(64)


def bits(**methods):
    """Three bits, so that chance meets some goals."""
    return sf.make(partial(type("Odd", (Bits,), methods), 3), 4, max_episode_steps=5, seed=0)


def learn(env, steps=640):
    return small("DQN", env, her=True, n_steps=1, batch_size=64, buffer_size=1000).learn(steps)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bits(compute_terminated=lambda _, a, b, info: info["fell"]), "empty info.*fell"),
        (lambda: bits(compute_terminated=lambda *_: None), "compute_terminated gave no single"),
        (lambda: sf.transforms.FrameStack(bits(), 3), r"shape \(3, 3\).*stack"),
    ],
)
def test_methods_that_cannot_answer_are_refused_by_name(make, message):
    with pytest.raises(sf.ConfigError, match=message):
        learn(make())


def test_goals_that_cannot_stand_for_each_other_are_refused():
    box, nested = spaces.Box(0, 1, (2,)), spaces.Dict(x=spaces.Box(0, 1))
    for achieved, desired in [(box, spaces.Box(0, 1, (3,))), (nested, nested)]:
        with pytest.raises(sf.ConfigError, match="one array, of the same shape"):
            sf.HindsightBuffer(9, spaces.Dict(achieved_goal=achieved, desired_goal=desired), box)


def test_one_rare_reward_of_another_size_is_enough():
    computed = torch.tensor([0.0] * 99 + [1.0])
    every, never = torch.ones(100, dtype=torch.bool), torch.zeros(100, dtype=torch.bool)
    rounded_across = computed.index_fill(0, torch.tensor(0), 1)
    GoalRewardCheck().compare("It", every, computed, never, rounded_across, never)
    with pytest.raises(sf.ConfigError, match=r"paid 100 .* gives 1,"):
        GoalRewardCheck().compare("It", every, computed, never, 100 * computed, never)


def test_endings_that_the_steps_do_not_bear_out_are_refused():
    def endless(self, action):
        obs, reward, *_ = Bits.step(self, action)
        return obs, reward, False, False, {}

    learn(bits())
    for env in (bits(compute_terminated=lambda *_: False), bits(step=endless)):
        with pytest.raises(sf.ConfigError, match="disagree on whether the episode ends"):
            learn(env)
