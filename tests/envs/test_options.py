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
        mass=1.0,
        span=(0.0, 1.0),
        name="a",
        weights={"x": 1.0},  # noqa: B006
        limit: float | None = None,
        mode: Literal["on", "off"] | None = None,
        size: int | str = "auto",
        anything=None,
        **ignored,
    ):
        super().__init__()
        self.given = {"loud": loud, "g": g, "mass": mass, "span": span, "name": name, "size": size}
        self.given |= {"weights": weights, "limit": limit, "mode": mode, "anything": anything}


class Heir(Base):
    def __init__(self, own=0, **options):
        super().__init__(**options)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("loud", "false", False),
        ("loud", "No", False),
        ("loud", "0", False),
        ("g", "9.81", 9.81),
        ("g", "1e3", 1000),
        ("mass", "1e-3", 0.001),
        ("mass", "inf", math.inf),
        ("span", ["0.5", 2], [0.5, 2]),
        ("span", "(1, 2)", [1, 2]),
        ("name", "false", "false"),
        ("name", "1.10", "1.10"),
        ("weights", {"x": "2"}, {"x": 2}),
        ("limit", "0.5", 0.5),
        ("limit", "none", None),
        ("mode", "off", "off"),
        ("size", "big", "big"),
        ("anything", "False", False),
    ],
)
def test_an_option_is_read_as_its_defaults_type(name, given, expected):
    (found,) = sf.make(Heir, env_kwargs={name: given}).call("given")
    (typed,) = options.read_words(Heir, [f"{name}={given}"]).values()
    assert repr(found[name]) == repr(typed) == repr(expected)


def test_a_flag_may_give_any_type_that_an_option_declares():
    words = ["size=4", "anything=[1, a]", "name='x y'"]
    assert options.read_words(Heir, words) == {"size": 4, "anything": [1, "a"], "name": "x y"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loud": "flase"}, "loud must be true or false"),
        ({"mass": "heavy"}, "mass must be a number"),
        ({"mass": "9,81"}, "mass must be a number"),
        ({"mass": True}, "mass must be a number"),
        ({"mass": "nan"}, "NaN"),
        ({"span": [0, math.nan]}, "NaN"),
        ({"anything": math.nan}, "NaN"),
        ({"mas": 2}, "would ignore it. Did you mean 'mass'"),
    ],
)
def test_an_option_that_cannot_be_read_or_would_be_ignored_is_refused(given, message):
    for source in (Heir, functools.partial(Base, g=3), [Base, Base]):
        with pytest.raises(sf.ConfigError, match=message):
            sf.make(source, env_kwargs=given)


def test_a_factory_that_passes_its_options_on_takes_any():
    def passes(**options):
        return gym.make("CartPole-v1", **options)

    def looks(**options):
        return gym.make("CartPole-v1", sutton_barto_reward=options.get("sutton_barto_reward"))

    for factory in (passes, looks, "CartPole-v1"):
        env = sf.make(factory, env_kwargs={"sutton_barto_reward": "false"})
        assert env.rollout(1).reward.item() == 1
    with pytest.raises(sf.ConfigError, match="Write False, without quotes"):
        sf.make(passes, env_kwargs={"sutton_barto_reward": "no"})
    with pytest.raises(sf.ConfigError, match="would ignore it"):
        sf.make(lambda **options: gym.make("CartPole-v1"), env_kwargs={"g": 1})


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
        ("playground/CartpoleBalance", {"vision": "false"}, {"vision": False}),
        ("playground/Go1Getup", {"noise_config.level": "0.5"}, {"noise_config.level": 0.5}),
    ],
)
def test_each_family_of_names_declares_its_options(source, given, expected):
    assert options.read(source, given) == expected
