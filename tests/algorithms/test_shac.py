import pytest
import torch
from jax_doubles import Pendulum
from small_agents import small

import surefoot as sf
from surefoot.algorithms.shac import actor_loss


def test_shacs_loss_by_hand():
    def column(*values):
        return torch.tensor(values)[:, None]

    reward, value, no = column(1.0, 2, 4, 8), column(10.0, 20, 30, 40), column(*[False] * 4)
    second, third = column(False, True, False, False), column(False, False, True, False)
    cases = {
        "none": ((no, no, ~no), 1 + 1 + 1 + 1 + 40 / 16),
        "termination": ((second, second, ~no), (1 + 1) + (4 + 4 + 10)),
        "truncation": ((no, second, ~no), (1 + 1 + 5) + (4 + 4 + 10)),
        "divergence": ((no, third, ~third), (1 + 1 + 5) + (8 + 20)),
    }
    for flags, total in cases.values():
        assert actor_loss(reward, value, *flags, gamma=0.5).item() == pytest.approx(-total / 4)


@pytest.mark.slow
@pytest.mark.parametrize("use_critic", [True, False])
def test_shac_learns(use_critic):
    env = sf.make(Pendulum(), 8, seed=0, requires_grad=True, max_episode_steps=24)
    critic = {"batch_size": 32, "n_epochs": 2} if use_critic else {"use_critic": False}
    settings = {"n_steps": 8, "gamma": 0.9, "learning_rate": 0.02, **critic}
    agent = sf.SHAC(env, sf.SHACConfig(net_arch=(16,), compile=False, **settings), seed=0)
    assert sf.evaluate(agent, env, 16).mean < -10
    assert sf.evaluate(agent.learn(5000), env, 16).mean > -3


@pytest.mark.parametrize(("floor", "low", "high"), [(None, 0.0, 0.1), (-1.0, 0.25, 0.4)])
def test_shacs_noise_stays_above_its_floor(floor, low, high):
    env = sf.make(Pendulum(), 2, seed=0, requires_grad=True)
    agent = small("SHAC", env, log_std_init=-4.0, log_std_min=floor).learn(16)
    actions = agent.predict(env.reset()[:1].detach().expand(500, -1), deterministic=False)
    assert low < actions.std() < high


def test_shac_says_why_it_cannot_use_an_env():
    for env in (sf.make("Pendulum-v1"), sf.make(Pendulum())):
        with pytest.raises(sf.ConfigError, match="requires_grad=True"):
            sf.SHAC(env)
