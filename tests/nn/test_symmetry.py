"""`symmetry=True` makes a policy mirror-equivariant and a critic mirror-invariant."""

import numpy as np
import pytest
import torch
from helpers import assert_same, weights
from twins import Twins, swapped

import surefoot as sf

OFF_POLICY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 100}
AGENTS = {
    "ppo": (sf.PPO, {"n_steps": 8}),
    "ppo with gSDE": (sf.PPO, {"n_steps": 8, "use_sde": True, "actor_keys": ["place"]}),
    "sac": (sf.SAC, OFF_POLICY | {"critic_keys": ["place"]}),
    "sac with gSDE": (sf.SAC, OFF_POLICY | {"use_sde": True}),
    "sunrise": (sf.Sunrise, OFF_POLICY),
}


def trained(name, env=None, steps=64, **options):
    algorithm, settings = AGENTS[name]
    config = algorithm.Config(symmetry=True, net_arch=[8], learning_rate=0.02, **settings | options)
    return algorithm(env or sf.make(Twins(), 4, seed=0), config, seed=0).learn(steps)


def and_image():
    obs = {
        key: torch.rand(5, 2, generator=torch.Generator().manual_seed(len(key)))
        for key in ("place", "more")
    }
    return obs, {"place": -obs["place"].flip(1), "more": obs["more"] * torch.tensor([-1, 1])}


def assert_equivariant(agent):
    action, of_image = map(agent.predict, and_image())
    assert (action - of_image).abs().max() > 1e-3
    torch.testing.assert_close(of_image, -action.flip(1))


@pytest.mark.parametrize("name", AGENTS)
def test_a_mirrored_observation_gets_the_mirrored_action_also_once_loaded(name):
    agent = trained(name)
    assert_equivariant(agent)
    agent.save("policy.safetensors", training_state=False)
    assert_equivariant(sf.load("policy.safetensors"))


def test_values_spreads_and_statistics_are_the_same_in_the_mirror():
    ppo, sac, action = trained("ppo"), trained("sac"), torch.rand(5, 2) - 0.5
    for agent in (ppo, sac):
        obs, image = map(agent.policy.normalizer, and_image())
        torch.testing.assert_close(image["place"], -obs["place"].flip(1))
        chance = agent.policy.actor(obs).log_prob(action)
        torch.testing.assert_close(agent.policy.actor(image).log_prob(-action.flip(1)), chance)
    torch.testing.assert_close(ppo.critic(obs), ppo.critic(image))
    torch.testing.assert_close(sac.critics(obs, action), sac.critics(image, -action.flip(1)))
    assert not torch.allclose(sac.critics(obs, action), sac.critics(image, action))


def test_resuming_is_exact():
    trained("ppo", steps=32).save("half.safetensors")
    resumed = sf.load("half.safetensors", sf.make(Twins(), 4, seed=0)).learn(32)
    assert_same(weights(resumed), weights(trained("ppo")))


def test_it_trains_on_an_accelerator(device):
    assert_equivariant(trained("sac", sf.make(Twins(), 4, seed=0, device=device), 16))


@pytest.mark.slow
def test_shac_has_it_too():
    env = sf.make(Twins(), 4, seed=0, requires_grad=True)
    assert_equivariant(sf.SHAC(env, sf.SHACConfig(symmetry=True, n_steps=4), seed=0).learn(32))


def test_a_mirror_passes_through_the_transforms_that_keep_it():
    env = sf.make(Twins(), 4, seed=0)
    agent = trained("ppo", sf.transforms.FrameStack(sf.transforms.TimeLimit(env, 5), 5))
    action, of_image = map(agent.predict, and_image())  # five frames of one env
    torch.testing.assert_close(of_image, -action.flip(0))
    with pytest.raises(sf.ConfigError, match="no mirror passes through MapAction"):
        trained("ppo", sf.transforms.MapAction(env, lambda action: action.abs()))
    with pytest.raises(sf.ConfigError, match="symmetry has no effect on CartPole-v1"):
        trained("ppo", sf.make("CartPole-v1", 4))


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (swapped, swapped, "a function for each entry"),
        (Twins.mirror.observation, lambda x: 2 * x, "actions must only swap entries"),
        (Twins.mirror.observation, lambda x: x[:, ::-1] * np.array([1, -1]), "applied twice"),
        ({"place": swapped, "more": lambda x: x[:, 0]}, swapped, "mirror of more failed"),
    ],
)
def test_what_is_no_mirror_is_refused(observation, action, message):
    task = Twins()
    task.mirror = sf.Mirror(observation, action)
    with pytest.raises(sf.ConfigError, match=message):
        sf.make(task)


def test_a_mirror_must_keep_actions_within_their_bounds():
    task = Twins()
    task.action_space = type(sf.make(task).action_space)(0, 1, (2,))
    with pytest.raises(sf.ConfigError, match="mirrored bounds"):
        sf.make(task)
