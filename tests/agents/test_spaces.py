"""Every dtype and shape of observation and action trains, and every action lies in its space."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from any_space import (
    ACTIONS,
    FLOAT_BOUNDS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    OBSERVATIONS,
    AnySpaces,
    box,
    integer_bounds,
    lies_in,
    nested,
)
from gymnasium import spaces
from helpers import assert_same
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from small_agents import small

import surefoot as sf

VECTOR = spaces.Box(-1, 1, (2,))
EVERY_KIND = spaces.Dict(
    floats=spaces.Tuple([box(dtype, (9,), FLOAT_BOUNDS) for dtype in FLOATS]),
    integers=spaces.Tuple([box(dtype, (5,), integer_bounds(dtype)) for dtype in INTEGERS]),
    flags=box(bool, (3,), [(0, 1), (0, 0), (1, 1)]),
    bits=spaces.MultiBinary([2, 2]),
    choice=spaces.Discrete(3, start=-1, dtype=np.int8),
    choices=spaces.MultiDiscrete([[2, 3]], np.uint16, start=[[5, 0]]),
    scalar=box(np.float64, (), [(-0.1, 0.3)]),
)


def examples(count):
    return settings(max_examples=count, suppress_health_check=list(HealthCheck))


def make(observations, actions):
    return sf.make(lambda: AnySpaces(observations, actions), 2, seed=0)


def assert_rows_lie_in(space, batch):
    for row in range(len(sf.tree.leaves(batch)[0])):
        assert lies_in(space, sf.tree.map(lambda x, row=row: x[row], batch))


def assert_trains_and_acts_within_its_space(agent):
    """The env itself checks the actions that reach it."""
    start, rows = [x.clone() for x in agent.policy.parameters()], []
    agent.learn(32, rows.append)
    assert rows[-1]["skipped_updates"] == rows[-1]["diverged"] == 0
    assert all(x.float().isfinite().all() for x in agent.policy.state_dict().values())
    to_env = agent.policy.to_env
    only_one_action = to_env.choices == [1] * to_env.size
    assert only_one_action or not all(map(torch.equal, start, agent.policy.parameters()))
    obs = agent.env.observe()
    agent.save("agent")
    assert_same(sf.load("agent").predict(obs), agent.predict(obs))
    as_numpy = sf.tree.map(torch.Tensor.numpy, obs)
    for push in (0, 1e6, -2e6):  # to the bounds, and far beyond them
        agent.policy.actor.head.bias.data += push
        assert_rows_lie_in(agent.action_space, agent.predict(obs))
        assert_rows_lie_in(agent.action_space, agent.predict(as_numpy, deterministic=False))
        assert lies_in(agent.action_space, agent.predict(sf.tree.map(lambda x: x[0], as_numpy)))
        agent.env.rollout(1, agent.policy)


@pytest.mark.slow
@examples(30)
@given(OBSERVATIONS, ACTIONS)
@example(EVERY_KIND, EVERY_KIND)
@example(spaces.Box(0, 1, (10, 10, 4), bool), spaces.Discrete(6))
@example(spaces.Dict(nothing=spaces.Box(0, 1, (0,)), x=VECTOR), VECTOR)
def test_ppo_takes_any_spaces(observations, actions):
    assert_trains_and_acts_within_its_space(small("PPO", make(observations, actions), ent_coef=0.1))


@pytest.mark.slow
@examples(20)
@given(st.sampled_from(["SAC", "Sunrise"]), OBSERVATIONS, nested(NUMBERS))
@example("SAC", EVERY_KIND, spaces.Dict(x=box(np.float16, (4,), FLOAT_BOUNDS[:4])))
def test_off_policy_agents_take_any_observations_and_bounded_numbers(name, observations, actions):
    if sf.nn.ActionMap(actions).bounded:
        assert_trains_and_acts_within_its_space(small(name, make(observations, actions)))
    else:
        with pytest.raises(sf.ConfigError, match=r"(?s)finite bounds.*Use PPO.*MapAction"):
            small(name, make(observations, actions))


@pytest.mark.parametrize("actions", [spaces.Discrete(2), box(bool, (1,), [(0, 1)]), EVERY_KIND])
@pytest.mark.parametrize(("name", "options"), [("SAC", {}), ("PPO", {"use_sde": True})])
def test_what_needs_real_numbers_names_the_cure(name, options, actions):
    with pytest.raises(sf.ConfigError, match=r"(?s)Use PPO.*MapAction"):
        small(name, make(VECTOR, actions), **options)


@pytest.mark.slow
@pytest.mark.parametrize("actions", [EVERY_KIND, box(np.float16, (), [(-0.1, 0.3)])], ids=type)
def test_exported_actions_lie_in_their_space(actions):
    observations = spaces.Dict(flags=EVERY_KIND["flags"], choices=EVERY_KIND["choices"], x=VECTOR)
    agent = small("PPO", make(observations, actions)).learn(16)
    agent.policy.actor.head.weight.data *= 1e4
    obs = sf.tree.map(lambda x: x[:, 0], agent.env.rollout(12, agent.policy).obs)
    expected = agent.predict(obs)
    assert_rows_lie_in(actions, expected)
    assert_same(torch.export.load(sf.export(agent, "a.pt2")).module()(obs), expected)
    session = onnxruntime.InferenceSession(sf.export(agent, "a.onnx"))
    names = [f"action.{path}".rstrip(".") for path in sf.tree.paths(expected)]
    found = session.run(names, {path: x.numpy() for path, x in sf.tree.paths(obs).items()})
    assert_rows_lie_in(actions, sf.tree.unflatten(expected, found))
    for value, predicted in zip(found, sf.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(value, predicted.numpy(), rtol=2e-3, atol=1e-3)


def test_each_integer_of_a_box_gets_an_equal_share_of_the_range():
    big = 2**40
    to_env = sf.nn.ActionMap(box(np.int64, (2,), [(-1, 2), (big, big + 3)]))
    actions = to_env(torch.linspace(-0.999, 0.999, 400)[:, None].expand(-1, 2))
    assert (actions - torch.tensor([-1, big])).ravel().bincount().tolist() == [200] * 4
    unbounded = sf.nn.ActionMap(spaces.Box(-np.inf, np.inf, (3,), np.int64))
    assert unbounded(torch.tensor([-2.6, 0.4, 7.5])).tolist() == [-3, 0, 8]


class Combination(gym.Env):
    """Pays for each entry of a mixed action that answers the cue."""

    observation_space = spaces.Box(0, 1, (1,), bool)
    action_space = spaces.Dict(
        switch=spaces.Box(0, 1, (), bool),
        arm=spaces.Tuple([spaces.Discrete(3, start=4), spaces.Box(0, 4, (), np.float32)]),
        gear=spaces.Box(-1, 1, (), np.int8),
    )
    answers = ([False, 6, 1, -1], [True, 4, 3, 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.random(1) < 0.5
        return self.cue, {}

    def step(self, action):
        given = np.array([action["switch"], *action["arm"], action["gear"]], float)
        return self.cue, -np.abs(given - self.answers[int(self.cue[0])]).sum(), True, False, {}


@pytest.mark.slow
def test_ppo_learns_every_entry_of_a_mixed_action():
    env = sf.make(Combination, 16, seed=0)
    agent = small("PPO", env, batch_size=64, n_epochs=4, learning_rate=0.01).learn(3000)
    for cue, answer in enumerate(Combination.answers):
        action = agent.predict(np.array([cue], bool))
        assert [action["switch"], *action["arm"], action["gear"]] == pytest.approx(answer, abs=0.4)


def test_the_replay_buffer_keeps_nested_actions():
    env = make(VECTOR, spaces.Dict(a=spaces.Discrete(3), b=spaces.Tuple([VECTOR])))
    replay, rollout = sf.ReplayBuffer(8, VECTOR, env.action_space), env.rollout(3)
    replay.add(rollout)
    stored = replay.gather(torch.arange(6)).action
    assert_same(stored, sf.tree.map(lambda x: x.flatten(0, 1), rollout.action))


def test_entries_that_share_a_path_are_refused():
    observations = spaces.Dict({"a/b": VECTOR, "a": spaces.Dict(b=VECTOR)})
    with pytest.raises(sf.ConfigError, match="same path"):
        small("PPO", make(observations, VECTOR))


def test_predict_refuses_observations_that_give_meaningless_actions():
    agent = small(
        "PPO", make(spaces.Tuple([spaces.Discrete(3, start=7), VECTOR]), spaces.Discrete(2))
    )
    with pytest.raises(sf.ConfigError, match="outside Discrete"):
        agent.predict((0, [0.0, 0.0]))
    for value in (np.nan, -np.inf):
        with pytest.raises(sf.ConfigError, match="NaN or infinity"):
            agent.predict((7, [value, 0.0]))


@pytest.mark.parametrize("settings", [{}, {"recurrent": "gru"}])
def test_an_observation_that_holds_nan_is_refused_on_any_device(settings, device):
    agent = small("PPO", sf.make("Pendulum-v1", 2, device=device), **settings)
    session, obs = agent.session(2), torch.tensor([[0, 0, 0], [0, np.nan, 0]])
    for form in (obs.numpy(), obs.to(device)):
        with pytest.raises(sf.ConfigError, match="NaN"):
            session(form)
    assert session(torch.zeros(2, 3)).isfinite().all()


def test_an_empty_observation_is_refused():
    with pytest.raises(sf.ConfigError, match="is empty"):
        small("PPO", make(spaces.Dict(), VECTOR))


def test_transforms_take_types_that_arrive_widened():
    env = sf.transforms.MapObservation(make(EVERY_KIND, VECTOR), lambda obs: obs)
    assert env.reset()["choices"].dtype == torch.int32


@pytest.mark.slow
def test_every_kind_of_space_trains_on_a_device(device):
    agent = small("PPO", make(EVERY_KIND, EVERY_KIND), device=device).learn(32)
    assert_rows_lie_in(EVERY_KIND, agent.predict(agent.env.observe()))
