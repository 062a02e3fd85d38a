"""What reaches a row of metrics."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from reporters import RUN, KilledError, agent, column, kill_at, reporters, rows, train
from small_agents import small

import surefoot as sf
from surefoot.runs.metrics import read_metrics
from surefoot.testing import accelerator

pytestmark = pytest.mark.usefixtures("undrawn")


def test_an_info_entry_is_its_mean_over_the_steps_that_reported_it_since_the_last_row():
    def first(episode, t):
        seldom = {"seldom": 10 * episode} if t == 1 and episode in (0, 1, 2, 9) else {}
        return {"t": t, "pair": [1, 2], "one": [7], "_own": 2, "gap": [math.nan, 3][t % 2]} | seldom

    train(small("PPO", reporters(first, lambda episode, t: {"t": 3 * t})), 96, log_every=32)
    assert column("info/t") == {32: 5, 64: 5, 96: 5}
    assert column("info/seldom") == {32: 10, 96: 90}
    last = read_metrics(RUN)[-1]
    infos = {name.removeprefix("info/"): x for name, x in last.items() if "info/" in name}
    assert infos == {"t": 5, "seldom": 90, "one": 7, "_own": 2, "gap": 3}
    assert last["reward_per_step"] == 1 and "success_rate" not in last


@pytest.mark.parametrize("engine", ["serial", "parallel", "native"])
def test_reward_terms_add_up_to_the_reward_on_each_engine(engine):
    workers = {} if engine == "serial" else {"workers": 1}
    with sf.make("HalfCheetah-v5", 2, engine=engine, seed=0, **workers) as env:
        train(small("PPO", env), 32)
    for row in read_metrics(RUN):
        assert math.isnan(row["episode_return"]) and row["info/reward_ctrl"] < 0
        terms = row["info/reward_forward"] + row["info/reward_ctrl"]
        assert terms == pytest.approx(row["reward_per_step"], abs=1e-5)


@pytest.mark.slow
def test_a_jax_envs_metrics_and_successes_reach_the_rows_and_the_evaluations():
    from jax_doubles import JaxCounter

    class Succeeding(JaxCounter):
        def reset(self, key):
            state = super().reset(key)
            return dataclasses.replace(state, metrics={"t": 0.0, "success": 0.0})

        def step(self, state, action):
            state = super().step(state, action)
            return dataclasses.replace(state, metrics={"t": state.obs[2], "success": state.done})

    train(small("PPO", sf.make(Succeeding([4]), 2, seed=0)), 16, eval_every=16, eval_episodes=2)
    names = ["info/t", "success_rate", "eval_info/t", "eval_success_rate"]
    assert [column(name)[16] for name in names] == [2.5, 1, 2.5, 1]


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (lambda episode, t: {"success": t == 4 and episode % 2}, 0.5),
        (lambda episode, t: {"is_success": float(t < 4)}, 0),
        (lambda episode, t: {"is_success": True} if (episode, t) == (3, 4) else {}, 0.25),
        (lambda episode, t: {"success": True} if t == 1 and episode != 1 else {}, 0.75),
        (lambda episode, t: {"success": t == 1} if t < 3 else {}, 0),
    ],
)
def test_success_is_the_last_that_an_episode_reported(report, expected):
    assert_success_rate(reporters(report), expected)


@pytest.mark.slow
def test_success_is_read_from_a_device(device):
    def report(episode, t):
        return {"success": True} if t == 1 and episode != 1 else {}

    assert_success_rate(reporters(report, device=device), 0.75)


def assert_success_rate(env, expected):
    train(small("PPO", env, n_steps=2, n_epochs=1), 16, log_every=16)
    assert column("success_rate") == {16: expected}
    assert sf.evaluate(torch.zeros_like, env, 4).success_rate == expected


def test_a_value_that_a_callback_gives_seldom_is_logged():
    def callback(metrics):
        if metrics["steps"] % 160 == 0:
            metrics["seldom"] = metrics["steps"]
        metrics["often"] = torch.tensor(metrics["steps"])

    train(agent(), 640, callback=callback, log_every=64)
    assert column("seldom") == {192: 160, 320: 320, 512: 480, 640: 640}
    assert column("often") == {steps: steps - 16 for steps in range(64, 641, 64)}


def test_a_metric_of_every_second_update_is_logged():
    learner = small("SAC", sf.make("Pendulum-v1", 4, seed=0), gradient_steps=1)
    seen = []
    train(learner, 160, callback=seen.append, log_every=32)
    given = [metrics["actor_loss"] for metrics in seen if "actor_loss" in metrics]
    assert list(column("actor_loss").values()) == pytest.approx(given) and len(given) == 5


def test_a_row_averages_all_that_an_algorithm_and_a_callback_have_logged():
    class Logging(sf.PPO):
        def iterate(self):
            self.log("both", torch.tensor([0.0, 2.0], requires_grad=True))
            self.log("both", np.float32(4))
            return super().iterate()

    env = sf.make("CartPole-v1", 4, seed=0)
    learner = Logging(env, sf.PPOConfig(n_steps=8, n_epochs=1, compile=False))

    def callback(metrics):
        if metrics["steps"] in (32, 128):
            learner.log("both", metrics["steps"] + 3)

    learner.log("early", 1)
    train(learner, 128, callback=callback, log_every=64)
    assert column("both") == {64: (10 + 35) / 5, 128: pytest.approx((10 + 131) / 5)}
    assert column("early") == {64: 1}
    seen = []
    learner.learn(1, seen.append)
    assert seen[0]["both"] == 2.5 and seen[0]["reward_per_step"] == 1


def test_a_users_own_success_rate_is_not_mixed_with_ours():
    def callback(metrics):
        if metrics["steps"] == 8:
            metrics["success_rate"] = 0.3

    train(small("PPO", reporters(lambda episode, t: {"success": True})), 32, callback=callback)
    assert column("success_rate") == {8: 0.3}


def test_what_is_no_metric_is_refused_or_warned_of():
    learner = agent()
    for name, value, message in [
        ("x", "high", "a number"),
        (3, 1, "name"),
        ("steps", 1, "another"),
    ]:
        with pytest.raises(sf.ConfigError, match=message):
            learner.log(name, value)
    with pytest.warns(sf.SurefootWarning, match="'phase' is no number") as caught:
        train(learner, 64, callback=lambda metrics: metrics.update(phase="warm", steps=0))
    assert len(caught) == 1 and list(column("steps")) == [32, 64]


@pytest.mark.slow
def test_rows_after_a_kill_between_them_are_those_of_an_unbroken_run():
    def run(out, kill=None):
        env = reporters(lambda episode, t: {"success": True} if t == 1 else {"t": t}, length=11)
        learner = small("PPO", env)

        def callback(metrics):
            learner.log("logged", metrics["steps"] ** 2 / 7)
            metrics["put"] = metrics["steps"] / 3

        train(learner, 96, out, callback=kill_at(kill, callback), log_every=40, save_every=0)

    run("unbroken")
    for steps in (16, 40, 64):
        with pytest.raises(KilledError):
            run(RUN, steps)
    run(RUN)
    assert rows() == rows("unbroken") and column("success_rate") == {40: 1, 80: 1, 96: 1}


@pytest.mark.slow
def test_metrics_add_no_synchronisation(monkeypatch):
    """A step of SAC with one env reads the device for the env's action, for the episodes that
    ended and for the diagnostics, however much is reported and logged."""
    reads, copy, dispatch = [], accelerator._copy, accelerator._dispatch

    def counting_copy(to, source, non_blocking=False):
        if source.device.type == "simulated" and to.is_cpu:
            reads.append(source)
        return copy(to, source, non_blocking)

    def counting_dispatch(op, *args, **kwargs):
        if op is torch.ops.aten._local_scalar_dense.default:
            reads.append(args[0])
        return dispatch(op, *args, **kwargs)

    monkeypatch.setattr(accelerator, "_copy", counting_copy)
    monkeypatch.setattr(accelerator, "_dispatch", counting_dispatch)
    device, counts = sf.testing.simulated_accelerator(), []
    env = reporters(
        lambda e, t: {"a": t, "success": True} | {"b": 1} if t % 2 else {}, device=device
    )
    learner = small("SAC", env, train_freq=1, gradient_steps=1, learning_starts=4, n_steps=1)

    def callback(metrics):
        learner.log("logged", torch.full((3,), 2.0, device=device))
        metrics["put"] = torch.ones((), device=device)
        counts.append(len(reads))

    train(learner, 14, callback=callback, log_every=1000)
    assert set(np.diff(counts[6:])) == {3}
    assert [column(name)[14] for name in ("logged", "put", "info/a")] == [
        2,
        1,
        pytest.approx(13 / 7),
    ]
