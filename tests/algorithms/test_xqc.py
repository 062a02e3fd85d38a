import copy

import numpy as np
import pytest
import torch
from helpers import assert_same, weights
from legged import Dog
from small_agents import small

import surefoot as sf
from surefoot.algorithms.xqc import BatchNorm, project

ATOMS = torch.linspace(-2, 2, 5)


def pendulums(slots=4):
    return sf.make("Pendulum-v1", slots, seed=0)


def test_the_projection_by_hand():
    chances = torch.tensor([[0.1, 0.2, 0.3, 0.4, 0]] * 2)
    returns = torch.tensor([[-7, -0.75, 1, 2, 0], [0.5, 0.5, 0.5, 9, 0]])
    expected = torch.tensor([[0.1, 0.15, 0.05, 0.3, 0.4], [0, 0, 0.3, 0.3, 0.4]])
    torch.testing.assert_close(project(chances, returns, ATOMS), expected)


def test_the_projection_keeps_the_mass_and_the_mean():
    chances = torch.randn(50, 5, generator=torch.manual_seed(0)).softmax(1)
    returns = 0.8 * ATOMS + torch.linspace(-0.4, 0.4, 50)[:, None]
    projected = project(chances, returns, ATOMS)
    torch.testing.assert_close(projected.sum(1), torch.ones(50))
    torch.testing.assert_close(projected @ ATOMS, (chances * returns).sum(1))
    torch.testing.assert_close(project(chances, ATOMS.expand(50, 5), ATOMS), chances)


def test_batch_statistics_are_pytorchs_over_the_rows_that_count():
    x, valid = torch.randn(1, 8, 3) * 2 + 1, torch.arange(8) < 6
    norm = BatchNorm(1, 3, 0.1)
    result = norm(x, valid[:, None] / 6)
    torch.testing.assert_close(result[0, :6], torch.nn.BatchNorm1d(3)(x[0, :6]))
    torch.testing.assert_close(norm.mean[0, 0], 0.1 * x[0, :6].mean(0))
    torch.testing.assert_close(norm.var[0, 0], 0.9 + 0.1 * x[0, :6].var(0, correction=0))
    before = copy.deepcopy(norm.state_dict())
    norm(x), norm(x, torch.zeros(8, 1))
    assert_same(norm.state_dict(), before)


def test_no_diverged_step_touches_a_weight_or_a_statistic():
    results = []
    for junk in (0, 50):
        agent = small("XQC", pendulums()).learn(32)
        torch.manual_seed(0)
        batch = agent.replay.sample(16)
        batch.valid[:5] = False
        for x in (batch.obs, batch.next_obs, batch.action, batch.reward):
            x[:5] = junk
        before = weights(agent)
        agent._minimize(True, batch)
        results.append(weights(agent))
        assert not torch.equal(
            before["critics"]["norms.0.mean"], results[-1]["critics"]["norms.0.mean"]
        )
    assert_same(*results)


def test_every_units_weights_keep_a_norm_of_one():
    agent = small("XQC", pendulums(), learning_rate=0.1)
    matrices = [*agent.critics.weights, *agent.policy.actor.network.weights]
    before = copy.deepcopy(matrices)
    agent.learn(96)
    for old, new in zip(before, matrices, strict=True):
        assert (old - new).abs().max() > 0.05
        torch.testing.assert_close(new.norm(dim=2), torch.ones(new.shape[:2]))


def test_acting_uses_running_statistics_so_that_rows_are_apart():
    agent = small("XQC", pendulums()).learn(64)
    obs, before = agent.env.observe(), weights(agent)
    torch.testing.assert_close(agent.predict(obs)[:1], agent.predict(obs[:1]))
    assert_same(weights(agent), before)


def test_noise_is_held_for_k_steps_with_a_chance_of_one_over_k_squared():
    agent = small("XQC", pendulums(), noise_repeat=3)
    agent.noise, agent.noise_left = torch.zeros(20_000, 1), torch.zeros(20_000, 1)
    agent._explore(obs := torch.zeros(20_000, 3))
    shares = agent.noise_left.long().ravel().bincount() / 20_000
    assert shares.tolist() == pytest.approx([36 / 49, 9 / 49, 4 / 49], abs=0.012)
    held, first = agent.noise_left > 0, agent.noise.clone()
    agent._explore(obs)
    assert_same(agent.noise == first, held)


def test_rewards_are_divided_by_the_returns_spread_or_by_a_fifth_of_the_largest():
    agent = small("XQC", pendulums(), fit_returns=True).learn(64)
    batch = agent.replay.sample(4)
    assert agent.largest_return == agent.returns.running_return.abs().max() > 0
    agent.returns.moments.var.fill_(4)
    for largest, divisor in [(5, 2), (20, 4)]:
        agent.largest_return.fill_(largest)
        torch.testing.assert_close(agent._prepared(batch).reward, batch.reward / divisor)


@pytest.mark.slow
def test_with_symmetry_a_mirrored_observation_gets_the_mirrored_action():
    task, keys = Dog(), {"actor_keys": ["state"], "critic_keys": ["privileged"]}
    agent = small("XQC", sf.make(task, 4, seed=0), symmetry=True, **keys).learn(64)
    obs = agent.env.observe()["state"].numpy()
    image = agent.predict({"state": np.float32(task.mirror.observation["state"](obs))})
    np.testing.assert_allclose(task.mirror.action(agent.predict({"state": obs})), image, atol=1e-5)
    assert np.abs(image).max() > 0.05


@pytest.mark.slow
def test_it_learns_to_swing_a_pendulum_up():
    config = sf.XQCConfig(
        net_arch=(48, 48),
        batch_size=64,
        learning_rate=5e-3,
        gamma=0.95,
        tau=0.05,
        n_steps=2,
        policy_delay=2,
        learning_starts=400,
        ent_coef_init=0.05,
        lr_schedule="linear",
        schedule_steps=10_400,
        compile=False,
    )
    agent = sf.XQC(pendulums(), config, seed=0).learn(10_000)
    assert sf.evaluate(agent, pendulums(20), 20).mean > -250
