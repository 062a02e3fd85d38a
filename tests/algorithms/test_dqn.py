import pytest
import torch
from doubles import Match
from helpers import assert_same
from small_agents import small

import surefoot as sf
from surefoot.algorithms.dqn import td_target


def test_the_target_by_hand():
    t = torch.tensor
    batch = sf.Transitions(None, None, t([1.0, 2]), None, t([0.5, 0]), None, {})
    target, online = t([[4.0, 8], [9, 9]]), t([[1.0, 0], [0, 1]])
    assert td_target(batch, target, online).tolist() == [3, 2]
    assert td_target(batch, target, target).tolist() == [5, 2]


def test_a_duelling_head_is_a_value_plus_advantages_that_average_to_zero():
    network = small("DQN", sf.make("Acrobot-v1"), net_arch=()).policy.actor
    network.body[0].weight.data.zero_()
    network.body[0].bias.data = torch.tensor([1.0, 2, 6, 10])
    assert network.values(torch.zeros(1, 6)).tolist() == [[8, 9, 13]]


def test_epsilon_falls_and_is_the_share_of_random_actions():
    settings = {"exploration_steps": 64, "exploration_final_eps": 0.3, "learning_starts": 0}
    agent, rows = small("DQN", sf.make("Acrobot-v1", 4, seed=0), **settings), []
    agent.learn(96, rows.append)
    assert [x["epsilon"] for x in rows] == pytest.approx([1, 0.825, 0.65, 0.475, 0.3, 0.3])
    obs = torch.zeros(20_000, 6)
    other = agent.predict(obs, deterministic=False) != agent.predict(obs)
    assert other.float().mean() == pytest.approx(0.3 * 2 / 3, abs=0.015)


def test_the_target_moves_every_so_many_env_steps():
    agent = small("DQN", sf.make("CartPole-v1", 4, seed=0), target_update_interval=48)
    seen = []
    agent.learn(160, lambda _: seen.append(agent.target.body[0].bias.sum().item()))
    assert [i for i in range(1, 10) if seen[i] != seen[i - 1]] == [2, 5, 8]


@pytest.mark.slow
@pytest.mark.parametrize("observations", ["vector", "image"])
def test_it_learns(observations):
    env = sf.make(lambda: Match("discrete", observations), 8, seed=0)
    settings = {"batch_size": 32, "buffer_size": 200, "train_freq": 1, "learning_rate": 3e-3}
    agent = small("DQN", env, **settings, gamma=0.5, exploration_steps=1000)
    before = sf.evaluate(agent, env, 80).mean
    after = sf.evaluate(agent.learn(2400), env, 80).mean
    assert after > 0.95 > 0.7 > before


@pytest.mark.parametrize("source", ["Pendulum-v1", lambda: Match("multidiscrete", "vector")])
def test_other_actions_are_refused(source):
    with pytest.raises(sf.ConfigError, match="one discrete choice"):
        sf.DQN(sf.make(source))


@pytest.mark.parametrize(("repeat", "share"), [(1, 0.1), (2, 1.2 / 10.2)])
def test_random_actions_are_held_for_a_drawn_length(repeat, share):
    """With two lengths their chances are 0.8 and 0.2, and a hold follows nine greedy steps."""
    agent = small("DQN", sf.make("CartPole-v1", 512, seed=0), noise_repeat=repeat, buffer_size=512)
    agent.policy.actor.epsilon.fill_(0.1)
    obs, held = agent.env.reset(), []
    greedy = agent.predict(obs)
    torch.manual_seed(0)
    for _ in range(200):
        goes_on, before = agent.held_for[:, 0] > 1, agent.held[:, 0].clone()
        action = agent._explore(obs).action
        held.append(agent.held_for[:, 0] > 0)
        assert_same(action[goes_on], before[goes_on])
        assert_same(action[~held[-1]], greedy[~held[-1]])
    assert torch.stack(held).float().mean() == pytest.approx(share, abs=0.004)
