import functools

import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4
from own_envs import Relay
from pettingzoo.classic import rps_v2

import surefoot as sf


def right(obs):
    return obs["observation"][:, 0].long()


@pytest.mark.parametrize("engine", ["serial", pytest.param("parallel", marks=pytest.mark.slow)])
def test_agents_leave_one_by_one_and_restart_together(engine):
    with sf.make(Relay, 5, engine=engine, seed=0) as env:
        assert (env.name, env.num_envs, env.group_size) == ("relay", 6, 3)
        steps = env.rollout(12, right)
        assert env.call("pay") == [1] * 6 and env.render(4).shape == (8, 8, 3)
    time, rank = torch.arange(12)[:, None] % 6 + 1, torch.arange(6) % 3 + 1
    assert torch.equal(steps.valid, time <= 2 * rank)
    assert torch.equal(steps.reward, (rank * steps.valid).float())
    assert torch.equal(steps.terminated, (time >= 2 * rank) & (rank != 2))
    assert torch.equal(steps.truncated, (time >= 2 * rank) & (rank == 2))
    assert torch.equal(steps.done, (time == 6).expand(-1, 6))
    assert steps.info["episode_return"][5].tolist() == [2, 8, 18] * 2
    assert steps.obs["privileged"][:6, 0].tolist() == [
        [0, 3],
        [1, 3],
        [2, 2],
        [3, 2],
        [4, 1],
        [5, 1],
    ]
    assert not torch.equal(steps.action[:, :3], steps.action[:, 3:])


def test_a_score_is_each_agents_own_and_a_limit_cuts_the_game_short():
    result = sf.evaluate(right, Relay, 6)
    assert sorted(result.returns) == [2, 2, 8, 8, 18, 18]
    assert result.terminated == pytest.approx(2 / 3) and "agent_idle" not in result.info
    steps = sf.make(Relay, max_episode_steps=3).rollout(3, right)
    assert steps.done[2].all() and steps.truncated[2].tolist() == [False, True, True]


def test_nothing_is_learnt_from_an_agent_that_has_left():
    steps = sf.make(Relay).rollout(6, right)
    ones = torch.ones(6, 3)
    options = {"gamma": 1, "gae_lambda": 1, "valid": steps.valid}
    _, target = sf.gae(steps.reward, ones, ones, steps.terminated, steps.done, **options)
    assert target[0].tolist() == [2, 8 + 1, 18]  # only the truncated one goes on from a value
    env = sf.make(Relay)
    replay = sf.ReplayBuffer(18, env.observation_space, env.action_space, gamma=1, n_steps=9)
    replay.add(steps)
    batch = replay.gather(torch.arange(3))
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([2, 8, 18], [0, 1, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", {}), ("ppo", {"recurrent": "gru"}), ("dqn", {})]
)
def test_one_policy_learns_for_all_and_only_its_critic_sees_the_state(algorithm, settings):
    source = functools.partial(Relay, masked=True)
    agent = sf.build(algorithm, source, seed=0, stagger_steps=6, **settings).learn(8000)
    assert set(agent.config.actor_keys) == {"observation", "action_mask"}
    assert sf.evaluate(agent, source, 30).mean > 0.95 * 28 / 3


@pytest.mark.slow
@pytest.mark.parametrize("source", [Relay, simple_spread_v4.parallel_env])
def test_a_run_is_evaluated_filmed_and_resumed_exactly(source):
    settings = {"num_envs": 6, "n_steps": 16, "seed": 0, "schedule_steps": 384, "eval_every": 96}
    whole, resumed = (sf.build("ppo", source, **settings) for _ in range(2))
    sf.train(whole, 384, "whole")
    sf.train(sf.build("ppo", source, **settings), 192, "run")
    sf.train(resumed, 384, "run")
    assert all(map(torch.equal, resumed.policy.parameters(), whole.policy.parameters()))
    assert sf.record_video(whole, source, "game.gif", max_steps=3).stat().st_size


def test_what_one_policy_cannot_serve_is_refused_with_the_reason():
    with pytest.raises(sf.ConfigError, match=r"c has the action space Discrete\(4\)"):
        sf.make(functools.partial(Relay, odd_one=True))
    with pytest.raises(sf.ConfigError, match="take turns"):
        sf.make(simple_spread_v4.env)
    with pytest.raises(sf.ConfigError, match="restart together"):
        sf.make(Relay).reset(mask=np.array([True, False, False]))
    with pytest.raises(sf.ConfigError, match="action_repeat"):
        sf.make(Relay, action_repeat=2)
    with pytest.raises(sf.ConfigError, match="group"):
        sf.adapters.to_gymnasium(sf.make(Relay))


def test_an_env_with_no_state_gives_its_agents_views_as_they_are():
    env = sf.make(rps_v2.parallel_env)
    assert env.rollout(3).obs.shape == (3, 2) and env.observation_space.n == 4


def test_an_object_and_its_attributes():
    env = sf.make(Relay(), 6)
    env.set_attr("pay", 10)
    assert env.rollout(1, right).reward.tolist() == [[10, 20, 30] * 2]
    sf.testing.check_env(sf.make(simple_spread_v4.parallel_env, 6))
