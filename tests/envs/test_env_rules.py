"""The rules of docs/envs.md, on the engines that run Gymnasium envs."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from doubles import Chatty, Counter, Early, Match, Nested, counters, faulty
from helpers import assert_same, zeros

import surefoot as sf


@pytest.fixture
def engine():
    return "serial"


IN_WORKERS_TOO = pytest.mark.parametrize("engine", ["serial", "parallel"])
"""For the rules that depend on what crosses between processes. Workers run `serial`'s own code."""


@pytest.fixture
def make(engine):
    envs = []

    def make(source, *args, **options):
        envs.append(sf.make(source, *args, engine=engine, **options))
        return envs[-1]

    yield make
    for env in envs:
        env.close()


@pytest.mark.parametrize(
    ("engine", "nested"), [("serial", False), ("serial", True), ("parallel", True)]
)
def test_the_last_step_gives_both_the_final_and_the_fresh_observation(make, nested):
    env = make(counters(None, None, nested=nested), max_episode_steps=4)
    env.reset()
    *_, third, fourth = [env.step(zeros(env)) for _ in range(4)]
    state = (lambda obs: obs["state"]) if nested else (lambda obs: obs)
    assert state(fourth.final_obs).tolist() == [[0, 0, 4], [1, 0, 4]]
    assert state(fourth.obs).tolist() == [[0, 1, 0], [1, 1, 0]]
    assert fourth.truncated.all() and fourth.done.all() and not fourth.terminated.any()
    assert fourth.info["step_count"].tolist() == [4, 4]
    assert_same(third.obs, third.final_obs)
    assert state(fourth.obs).dtype == fourth.reward.dtype == torch.float32
    if nested:
        assert fourth.final_obs["pair"][0].tolist() == [4, 4]
        assert fourth.obs["pair"][0].tolist() == [0, 0]


def test_each_slot_equals_that_env_run_alone(make):
    factories = counters(2, 3, 5)
    together = make(factories).rollout(16, lambda obs: obs[:, 1:])
    for slot, factory in enumerate(factories):
        alone = sf.make(factory).rollout(16, lambda obs: obs[:, 1:])
        assert_same(sf.tree.map(lambda x, i=slot: x[:, i : i + 1], together), alone)


@IN_WORKERS_TOO
def test_a_limit_cuts_an_action_repeat_short_and_so_does_a_termination(make):
    rollout = make(counters(None, 5), max_episode_steps=10, action_repeat=3).rollout(4)
    assert rollout.reward.T.tolist() == [[3, 3, 3, 1], [3, 2, 3, 2]]
    assert rollout.final_obs[..., 2].T.tolist() == [[3, 6, 9, 10], [3, 5, 3, 5]]
    assert rollout.truncated.T.tolist() == [[False, False, False, True], [False] * 4]
    assert rollout.terminated[:, 1].tolist() == [False, True, False, True]
    assert rollout.info["step_count"][:, 0].tolist() == [1, 2, 3, 4]
    assert rollout.info["episode_return"][-1].tolist() == [10, 5]


def test_limits_replace_the_default_and_never_clear_a_factorys(make):
    def first_end(env):
        return env.rollout(260).done[:, 0].nonzero().ravel()[:1].add(1).tolist()

    assert first_end(make("Pendulum-v1")) == [200]
    assert first_end(make("Pendulum-v1", max_episode_steps=250)) == [250]
    assert first_end(make("Pendulum-v1", max_episode_steps=-1)) == []
    assert first_end(make(lambda: gym.make("Pendulum-v1"), max_episode_steps=250)) == [200]


@IN_WORKERS_TOO
def test_a_masked_reset_restarts_only_the_chosen_slots(make):
    env = make(counters(3, 3))
    env.rollout(2)
    assert env.reset(mask=torch.tensor([True, False])).tolist() == [[0, 1, 0], [1, 0, 2]]
    rollout = env.rollout(7)
    assert rollout.info["episode_return"][rollout.done].tolist() == [3] * 5
    assert rollout.info["step_count"][rollout.done].tolist() == [3] * 5
    with pytest.raises(sf.ConfigError, match="mask must be bool"):
        env.reset(mask=[0, 1])


@IN_WORKERS_TOO
def test_returned_and_passed_tensors_belong_to_the_caller(make):
    env, twin = make(counters(3, 4), seed=0), sf.make(counters(3, 4), seed=0)
    env.reset().zero_()
    twin.reset()
    kept = []
    for _ in range(9):
        action = torch.full((2, 2), 0.5)
        step, expected = env.step(action), twin.step(action)
        assert (action == 0.5).all()
        assert_same(step, expected)
        kept.append((expected, sf.tree.map(torch.clone, expected)))
        step.obs.zero_()
        assert_same(step.final_obs, expected.final_obs)
        sf.tree.map(torch.zero_, [step, env.observe()])
    for returned, copy in kept:
        assert_same(returned, copy)


def test_a_rollout_survives_a_policy_that_reuses_and_overwrites_memory(make):
    out = torch.zeros(1, 2)

    def policy(obs):
        out.copy_(obs[:, 2:])
        obs.fill_(-1)
        return sf.Act(out, {"seen": out})

    rollout = make(Counter).rollout(3, policy)
    assert rollout.obs[:, 0, 2].tolist() == rollout.action[:, 0, 0].tolist() == [0, 1, 2]
    assert_same(rollout.extras["seen"], rollout.action)


def test_any_tensor_is_a_valid_action(make):
    env = make(Counter, 2)
    env.reset()
    values = torch.tensor([[0.5, -0.25], [1.0, 0.0]])
    forms = [
        values.T.contiguous().T,
        torch.cat([torch.ones(1), values.ravel()])[1:].view(2, 2),
        values.repeat_interleave(2, 1)[:, ::2],
        values.double(),
        values.bfloat16(),
        values.half(),
        values.clone().requires_grad_() * 1,
        torch.complex(values, -values).conj().imag,
        values.numpy()[::-1].copy()[::-1],
        values.tolist(),
    ]
    for action in forms:
        assert_same(env.step(action).info["action"], values)


def test_one_env_takes_an_action_without_its_batch_axis(make):
    env = make("CartPole-v1")
    env.reset()
    assert env.step(1).obs.shape == env.step(torch.tensor([0])).obs.shape == (1, 4)
    assert env.rollout(3, lambda obs: torch.tensor(1)).action.shape == (3, 1)


def test_a_wrong_action_names_its_fault_and_moves_nothing(make):
    box, discrete = make(Counter, 3), make(Match, 3)
    before = box.reset(), discrete.reset()
    for env, action, message in [
        (box, torch.zeros(2), r"shape \(2,\).*need \(3, 2\)"),
        (box, torch.zeros(1, 2), "Nothing is broadcast"),
        (box, torch.tensor([[0, 0], [0, np.nan], [0, 0]]), "slot 1 holds NaN"),
        (box, np.full((3, 2), 1e300), "NaN or infinity"),
        (box, None, "must be one tensor"),
        (discrete, torch.eye(3), "not one-hot"),
        (discrete, torch.zeros(3), "are integers"),
        (discrete, torch.tensor([0, 1, 2]), "2 for slot 2 is out of range.*from -1 to 1"),
    ]:
        with pytest.raises(sf.ActionError, match=message):
            env.step(action)
    assert_same((box.observe(), discrete.observe()), before)


def test_one_seed_gives_one_result_and_no_two_slots_or_runs_share_a_stream(make):
    env = make("Pendulum-v1", 4, seed=0, max_episode_steps=3)
    first = env.rollout(10)
    assert_same(first, sf.make("Pendulum-v1", 4, seed=0, max_episode_steps=3).rollout(10))
    env.reset(seed=0)
    assert_same(first, env.rollout(10))
    starts = torch.cat([first.obs[::3].flatten(0, 1), env.reset(seed=1)])
    assert len(starts.unique(dim=0)) == len(starts) == 20


@pytest.mark.parametrize(
    ("engine", "fault"),
    [("serial", "nan"), ("serial", "huge"), ("serial", "reward"), ("parallel", "nan")],
)
def test_a_diverged_slot_is_truncated_counted_and_warned_of_once(make, fault):
    env = make(faulty(fault))
    with pytest.warns(sf.SurefootWarning, match="diverged") as caught:
        rollout = env.rollout(7)
    assert len(caught) == 1
    assert rollout.info["diverged"].nonzero().tolist() == [[2, 2], [5, 2]]
    assert rollout.truncated[2, 2] and not rollout.terminated[2, 2]
    assert rollout.reward[2].tolist() == [1, 1, 0, 1]
    assert rollout.final_obs[2, 2].tolist() == [2, 0, 2]
    assert rollout.obs[3, 2].tolist() == [2, 1, 0]
    assert all(leaf.float().isfinite().all() for leaf in sf.tree.leaves(rollout))
    assert env.check() == {"diverged": 2, "bad_gradients": 0}


@IN_WORKERS_TOO
def test_a_non_finite_reset_and_a_misshapen_observation_are_errors(make):
    with pytest.raises(sf.SimulatorError, match="reset of slot 2"):
        make(faulty("nan", "reset")).reset()
    with pytest.raises(sf.SimulatorError, match="does not fit the space"):
        make(faulty("shape")).rollout(3)


@pytest.mark.parametrize(("engine", "repeat"), [("serial", 1), ("serial", 2), ("parallel", 1)])
def test_an_info_entry_that_comes_and_goes_is_masked(make, repeat):
    env = make([lambda: Chatty(0, 2), lambda: Chatty(1, 5)], action_repeat=repeat)
    rollout = env.rollout(7)
    assert_same(rollout.info["_episode/r"], rollout.terminated)
    assert_same(rollout.info["episode/r"], rollout.terminated * 0.5)
    assert_same(rollout.info["sim/step_count"], -rollout.terminated.long())
    assert rollout.info["step_count"].min() == 1


@IN_WORKERS_TOO
def test_an_action_repeat_keeps_the_last_report_of_each_info_entry(make):
    info = make([lambda: Early(0), lambda: Early(1, 3)], action_repeat=4).rollout(3).info
    assert info["always"].T.tolist() == [[4, 8, 12], [3, 3, 3]]
    assert info["early"].T.tolist() == [[2, 0, 9], [2, 2, 2]]
    assert info["_early"].T.tolist() == [[True, False, True], [True] * 3]


@IN_WORKERS_TOO
def test_dict_actions_reach_their_slots(make):
    rollout = make(Nested, 3, seed=0).rollout(5)
    assert_same(rollout.action, {key: rollout.info[key] for key in ("gear", "push")})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "task"),
    [
        ("serial", "FrozenLake-v1"),
        ("serial", "Blackjack-v1"),
        ("serial", "Pendulum-v1"),
        ("serial", "Hopper-v5"),
        ("parallel", "Blackjack-v1"),
    ],
)
def test_a_loaded_state_goes_on_exactly(make, task):
    env, other = (
        make(task, 3, seed=0, max_episode_steps=9),
        make(task, 3, seed=1, max_episode_steps=9),
    )
    for steps in (4, 11):
        env.rollout(steps)
        other.load_state_dict(env.state_dict())
        assert_same(env.rollout(20), other.rollout(20))


@IN_WORKERS_TOO
def test_call_and_set_attr_reach_every_slot(make):
    env = make(counters(2, 3, 4))
    env.set_attr("pay", torch.tensor(2.5))
    assert env.call("length") == [2, 3, 4]
    assert [obs[0] for obs in env.call("observe")] == [0, 1, 2]
    assert env.rollout(1).reward.tolist() == [[2.5] * 3]
    with pytest.raises(sf.ConfigError, match="Did you mean 'length'"):
        env.set_attr("lenght", 1)


def test_an_env_must_be_reset_and_open(make):
    with make(Counter) as env, pytest.raises(sf.SimulatorError, match=r"env\.reset\(\)"):
        env.step(zeros(env))
    env.close()
    with pytest.raises(sf.SimulatorError, match="closed"):
        env.reset()


def test_an_envs_exception_names_its_slot_and_the_env_recovers_by_a_reset():
    env = sf.make(faulty("raise"))
    with pytest.raises(RuntimeError, match=r"(?s)fell off.*slot 2"):
        env.rollout(3)
    with pytest.raises(sf.SimulatorError, match="a step failed"):
        env.step(zeros(env))
    assert env.rollout(2).info["step_count"][-1].tolist() == [2] * 4


SHARED = Counter()


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("HalfCheeta-v5", {}, sf.ConfigError, "Did you mean 'HalfCheetah-v5'"),
        ("cartpole", {}, sf.ConfigError, "Did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"engine": "native"}, sf.ConfigError, "not one of Gymnasium's v5"),
        ("CartPole-v1", {"engine": "seriall"}, sf.ConfigError, "Did you mean 'serial'"),
        ("CartPole-v1", {"num_envs": 0}, sf.ConfigError, "num_envs must be at least 1"),
        ("CartPole-v1", {"num_envs": 2.5}, sf.ConfigError, "whole number"),
        ("CartPole-v1", {"num_envs": 10**12}, sf.TooLargeError, "GiB.*Lower num_envs"),
        ("CartPole-v1", {"device": "cuda:99"}, sf.DeviceError, "not available.*cpu"),
        ("CartPole-v1", {"device": "gpu"}, sf.DeviceError, "not available"),
        ("CartPole-v1", {"seed": -1}, sf.ConfigError, "seed"),
        ("CartPole-v1", {"max_episode_steps": 0}, sf.ConfigError, "-1 for none"),
        ("CartPole-v1", {"requires_grad": True}, sf.ConfigError, "'jax' engine"),
        ("CartPole-v1", {"randomize": True}, sf.ConfigError, "randomize needs"),
        ("Hopper-v5", {"env_kwargs": {"ctrl_cost": 1}}, sf.ConfigError, "'ctrl_cost_weight'"),
        (3, {}, sf.ConfigError, "function that builds"),
        (lambda: SHARED, {"num_envs": 2}, sf.ConfigError, "same env twice"),
        (lambda: None, {}, sf.ConfigError, "must return a gymnasium.Env"),
        ([Counter, Match], {}, sf.ConfigError, "same spaces"),
        ([Counter, Counter], {"num_envs": 3}, sf.ConfigError, "one each"),
        ([], {}, sf.ConfigError, "one each"),
    ],
)
def test_make_explains_bad_input(source, options, error, message):
    with pytest.raises(error, match=message):
        sf.make(source, **options)


def test_env_kwargs_reach_a_factory():
    env = sf.make(functools.partial(Counter, slot=4), env_kwargs={"length": 2})
    assert env.rollout(2).terminated.ravel().tolist() == [False, True]
