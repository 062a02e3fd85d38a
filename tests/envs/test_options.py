"""`env_kwargs` are read as the types of the simulator's own defaults, however they arrive."""

import functools
import math
from typing import Literal

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import surefoot as sf
from surefoot.envs import options


class Base(CartPoleEnv):
    def __init__(
        self,
        loud=True,
        g=10,
        span=(0.0, 1.0),
        name="a",
        mode: Literal["on", "off"] | None = None,
        maze=((1, 1), (1, 0)),
        anything=None,
    ):
        super().__init__()
        self.given = dict(locals())


class Heir(Base):
    def __init__(self, **options):
        super().__init__(**options)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("loud", "false", False),
        ("loud", "No", False),
        ("g", "9.81", 9.81),
        ("g", "inf", math.inf),
        ("span", ["0.5", 2], [0.5, 2]),
        ("span", "(1, 2)", [1, 2]),
        ("name", "false", "false"),
        ("name", "1.10", "1.10"),
        ("mode", "off", "off"),
        ("maze", [[1, "c"]], [[1, "c"]]),
        ("anything", "False", False),
    ],
)
def test_an_option_is_read_as_its_defaults_type(name, given, expected):
    (found,) = sf.make(Heir, env_kwargs={name: given}).call("given")
    (typed,) = options.read_words(Heir, [f"{name}={given}"]).values()
    assert repr(found[name]) == repr(typed) == repr(expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loud": "flase"}, "loud must be true or false"),
        ({"g": "9,81"}, "g must be a number"),
        ({"g": "nan"}, "g must be a number"),
        ({"span": [0, math.nan]}, "span must be a number"),
    ],
)
def test_an_option_that_cannot_be_read_is_refused(given, message):
    for source in (Heir, functools.partial(Base, g=3), [Base, Base]):
        with pytest.raises(sf.ConfigError, match=message):
            sf.make(source, env_kwargs=given)


def test_false_is_false_through_a_factory_that_passes_its_options_on():
    def factory(**options):
        return gym.make("CartPole-v1", **options)

    env = sf.make(factory, env_kwargs={"sutton_barto_reward": "false"})
    assert env.rollout(1).reward.item() == 1


@pytest.mark.parametrize("engine", ["native", "serial"])
def test_a_quoted_false_keeps_a_hopper_from_terminating(engine):
    given = {"terminate_when_unhealthy": "false", "healthy_reward": "1.5"}
    env = sf.make("Hopper-v5", engine=engine, seed=0, env_kwargs=given)
    rollout = env.rollout(100)
    assert not rollout.terminated.any() and rollout.info["reward_survive"][0] == 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "given", "expected"),
    [
        ("surefoot/Go1", {"mirror": "false", "noise": "0.5"}, {"mirror": False, "noise": 0.5}),
        ("brax/hopper", {"terminate_when_unhealthy": "off"}, {"terminate_when_unhealthy": False}),
        ("playground/CartpoleBalance", {"vision": "no"}, {"vision": False}),
    ],
)
def test_each_family_of_names_declares_its_options(source, given, expected):
    assert options.read(source, given) == expected
