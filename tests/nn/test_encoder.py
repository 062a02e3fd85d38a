"""A user's own networks, and how images are read."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from any_space import AnySpaces
from doubles import Match
from gymnasium import spaces
from helpers import assert_same, weights
from small_agents import ON_ANY_ENGINE, small
from torch import nn

import surefoot as sf


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pendulums(count=4):
    return sf.make("Pendulum-v1", count, seed=0, max_episode_steps=7)


def observing(space, actions=None):
    return sf.make(lambda: AnySpaces(space, actions or spaces.Box(-1, 1, (1,))), 2, seed=0)


@pytest.mark.parametrize("name", ON_ANY_ENGINE)
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(("steps", "slots"), [(3, 4), (5, 1), (1, 3)])
def test_a_policy_takes_a_whole_rollout_or_one_observation(name, own, steps, slots):
    agent = small(name, pendulums(slots), networks={"actor": nn.Linear(3, 8)} if own else None)
    obs = agent.env.rollout(steps).obs
    actions = agent.policy(obs)
    torch.testing.assert_close(actions, torch.stack([agent.policy(x) for x in obs]))
    torch.testing.assert_close(agent.policy(obs[0, 0]), actions[0, 0])


@pytest.mark.parametrize("observations", ["image", "discrete", "dict"])
def test_a_policy_takes_a_rollout_of_any_observations(observations):
    agent = small("PPO", sf.make(lambda: Match("multibinary", observations), 2, seed=0))
    obs = agent.env.rollout(3).obs
    assert agent.policy(obs).shape == (3, 2, 2, 1)
    assert_same(agent.policy(obs), agent.predict(obs))


class Stateful(nn.Module):
    """A linear layer, and then `rule(self, features)`."""

    def __init__(self, rule):
        super().__init__()
        self.linear, self.cell, self.rule = nn.Linear(3, 8), nn.GRUCell(8, 8), rule
        self.silent = nn.Linear(8, 8)
        nn.init.zeros_(self.silent.weight)
        self.state, self.past, self.calls, self.cache = None, [], 0, {}
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, obs):
        return self.rule(self, self.linear(obs))


def gru(net, x):
    fits = net.state is not None and len(net.state) == len(x)
    net.state = net.cell(x, net.state.detach() if fits else None)
    return net.state


def gru_while_acting(net, x):
    return gru(net, x) if len(x) == 4 else net.cell(x)


def gru_behind_zero_weights(net, x):
    return x + net.silent(gru(net, x))


def two_calls_ago(net, x):
    net.past = [old for old in net.past[-2:] if len(old) == len(x)] + [x.detach()]
    return x + net.past[0] * (len(net.past) == 3)


def one_state_for_four_slots(net, x):
    return net.cell(x, torch.zeros(4, 8))


class AlongTheBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 8)

    def forward(self, obs):
        return self.lstm(obs)[0]


@pytest.mark.parametrize(("name", "role"), [("PPO", "actor"), ("PPO", "critic"), ("SAC", "actor")])
@pytest.mark.parametrize(
    "rule",
    [gru, gru_while_acting, gru_behind_zero_weights, two_calls_ago, one_state_for_four_slots, None],
)
def test_a_network_with_a_hidden_state_is_refused(name, role, rule):
    with pytest.raises(sf.ConfigError, match="recurrent"):
        small(name, pendulums(), networks={role: Stateful(rule) if rule else AlongTheBatch()})


def counting(net, x):
    net.calls += 1
    return x * min(1, net.calls / 10)


def caching(net, x):
    net.cache["last"] = x.detach()
    return x + net.cache.setdefault(len(x), torch.ones(len(x), 1))


def centering(net, x):
    net.mean.lerp_(x.detach().mean(0), 0.5)
    return x - net.mean


def dropping_always(net, x):
    return nn.functional.dropout(x, 0.5, training=True)


def numpy_noise(net, x):
    return x + np.random.normal()


def after_linear(*layers):
    return nn.Sequential(nn.Linear(3, 8), *layers)


@pytest.mark.parametrize(
    "build",
    [
        lambda: after_linear(nn.Dropout(0.5), nn.BatchNorm1d(8)),
        lambda: after_linear(nn.BatchNorm1d(8, track_running_stats=False)),
        lambda: after_linear(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
        lambda: after_linear(nn.utils.spectral_norm(nn.Linear(8, 8))),
        lambda: nn.LazyLinear(8),
        *[
            lambda rule=rule: Stateful(rule)
            for rule in (counting, caching, centering, dropping_always, numpy_noise)
        ],
    ],
)
def test_other_state_is_accepted_and_the_check_leaves_no_trace(build):
    class Unchecked(sf.PPO):
        """Only the networks that a user passes are checked."""

        def build(self, networks):
            super().build({"actor": network})

    torch.manual_seed(0)
    np.random.seed(0)
    checked = small("PPO", pendulums(), networks={"actor": build()}).learn(32)
    torch.manual_seed(0)
    np.random.seed(0)
    network = build()
    assert_same(weights(Unchecked(pendulums(), checked.config, seed=0).learn(32)), weights(checked))


def test_loading_does_not_repeat_the_check():
    small("PPO", pendulums(), networks={"actor": Stateful(counting)}).learn(32).save("agent")
    assert sf.load("agent", networks={"actor": Stateful(gru)}).steps == 32


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64])
def test_a_network_is_tried_on_integer_boxes_as_the_normalizer_gives_them(dtype):
    network = nn.Linear(3, 8)
    before = network.weight.clone()
    small("PPO", observing(spaces.Box(0, 1, (3,), dtype)), networks={"actor": network}).learn(32)
    assert not torch.equal(network.weight, before)


def test_a_network_is_tried_only_on_indices_of_its_space():
    class FromSeven(nn.Embedding):
        def forward(self, index):
            return super().forward(index - 7)

    env = observing(spaces.Discrete(3, start=7))
    assert small("PPO", env, networks={"actor": FromSeven(3, 8)}).learn(16).steps == 16


def images(*shape):
    return observing(spaces.Box(0, 255, shape, np.uint8))


def channels(agent):
    modules = [
        m for part in vars(agent).values() if isinstance(part, nn.Module) for m in part.modules()
    ]
    first = [m.layers[0] for m in modules if hasattr(m, "channels_last")]
    (count,) = {layer.in_channels for layer in first}
    return count


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((40, 40, 12), 12),
        ((10, 10, 17), 17),
        ((2, 30, 40, 8), 16),
        ((9, 9, 3), 3),
        ((12, 40, 40), 12),
        ((4, 16, 20), 4),
        ((64, 10, 10), 64),
        ((9, 16, 20), 9),
    ],
)
def test_an_images_channels_are_found_by_its_shape(shape, expected):
    assert channels(small("PPO", images(*shape))) == expected


@pytest.mark.parametrize("shape", [(16, 16, 16), (30, 10, 20)])
def test_an_image_whose_channels_could_be_at_either_end_is_refused(shape):
    with pytest.raises(sf.ConfigError, match="Set image_channels"):
        small("PPO", images(*shape))


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_the_config_says_where_the_channels_are(name):
    assert channels(small(name, images(10, 10, 12), image_channels="first")) == 10
    last = small(name, images(10, 10, 12), image_channels="last")
    first, obs = small(name, images(12, 10, 10)), last.env.observe()
    last.save("agent")
    assert channels(last) == 12
    torch.testing.assert_close(sf.load("agent").predict(obs), first.predict(obs.movedim(-1, 1)))
    with pytest.raises(sf.ConfigError, match="image_channels would have no effect"):
        small(name, pendulums(), image_channels="last")


def test_an_action_that_a_new_policy_cannot_reach_is_refused():
    vector = gym.spaces.Box(-1, 1, (2,))
    with pytest.raises(sf.ConfigError, match="one bound, far from 0"):
        small("PPO", observing(vector, spaces.Box(20, np.inf, (1,))))


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_network_that_writes_to_its_input_harms_nothing(name):
    class Halving(nn.Linear):
        def forward(self, obs):
            return super().forward(obs.div_(2) if self.in_place else obs / 2)

    def trained(in_place):
        torch.manual_seed(0)
        networks = {"actor": Halving(3, 8), "critic": Halving(3, 8)}
        for network in networks.values():
            network.in_place = in_place
        agent = small(name, pendulums(), networks=networks, normalize_observations=False)
        obs = torch.ones(3)
        agent.learn(32).predict(obs)
        assert obs.tolist() == [1, 1, 1]
        return weights(agent)

    assert_same(trained(True), trained(False))


def test_parts_that_would_mix_up_a_rollouts_axes_say_so():
    ppo = small("PPO", pendulums(1))
    sac = small("SAC", pendulums(), networks={"actor": nn.Linear(3, 8), "critic": nn.Linear(3, 8)})
    rollout = sac.env.rollout(2)
    for misuse in (
        lambda: ppo.policy.actor(ppo.env.rollout(5).obs),
        lambda: sac.policy.actor(rollout.obs[:1]),
        lambda: sac.critics(rollout.obs, rollout.action),
    ):
        with pytest.raises(sf.ConfigError, match="takes one batch axis"):
            misuse()


@pytest.mark.parametrize(
    "shape", [(84, 84, 3), (3, 40, 48), (4, 16, 16, 3), (4, 3, 16, 16), (20, 20)]
)
def test_images_of_every_layout_are_encoded(shape):
    encoder = sf.nn.Encoder(spaces.Box(0, 255, shape, np.uint8))
    assert (
        encoder(torch.zeros(2, *shape, dtype=torch.uint8)).shape
        == (2, encoder.features)
        == (2, 256)
    )


def test_the_order_of_dict_keys_does_not_matter():
    box = spaces.Box(-9, 9, (1,))
    one, other = (sf.nn.Encoder(spaces.Dict([(key, box) for key in keys])) for keys in ("ab", "ba"))
    obs = {"b": torch.tensor([[2.0]]), "a": torch.tensor([[1.0]])}
    assert one(obs).tolist() == other(obs).tolist() == [[1, 2]]
