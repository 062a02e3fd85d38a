"""What every agent promises."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from doubles import Match, counters, faulty
from helpers import assert_same, weights, zeros
from rail import rail
from small_agents import ON_ANY_ENGINE, small

import surefoot as sf


@pytest.fixture(params=ON_ANY_ENGINE)
def name(request):
    return request.param


def pendulums(**options):
    return sf.make("Pendulum-v1", 4, seed=0, max_episode_steps=7, **options)


def test_learn_rounds_up_reports_and_stops(name):
    agent, rows = small(name, pendulums()), []
    assert agent.learn(0, rows.append).steps == 0 and not rows
    size = agent.learn(1, rows.append).steps
    assert agent.learn(size + 1, rows.append).steps == 3 * size
    assert [row["steps"] for row in rows] == [size, 2 * size, 3 * size]
    assert agent.learn(10**6, lambda metrics: np.False_).steps == 4 * size


def test_one_seed_gives_one_agent_whatever_else_happens(name):
    plain = small(name, pendulums()).learn(128)
    disturbed, obs = small(name, pendulums()), torch.randn(5, 3)

    def meddle(metrics):
        torch.rand(3)
        disturbed.predict(obs, deterministic=False)
        sf.evaluate(disturbed, sf.make("Pendulum-v1", max_episode_steps=2), 1, deterministic=False)

    assert_same(weights(disturbed.learn(64, meddle).learn(64)), weights(plain))
    assert not torch.equal(
        small(name, pendulums(), seed=1).learn(128).predict(obs), plain.predict(obs)
    )


def test_the_users_random_stream_is_left_alone(name):
    before = torch.get_rng_state()
    small(name, pendulums()).learn(64)
    assert_same(torch.get_rng_state(), before)


def test_predict_answers_in_kind(name):
    env = sf.make(lambda: Match("box", "dict"), 3, seed=0)
    agent, obs = small(name, env), env.reset()
    batch = agent.predict(obs)
    assert batch.shape == (3, 2) and not batch.requires_grad
    assert_same(agent.policy(obs).detach(), batch)
    as_numpy = agent.predict(sf.tree.map(lambda x: x.numpy(), obs))
    assert isinstance(as_numpy, np.ndarray) and (as_numpy == batch.numpy()).all()
    one = agent.predict(
        {"extra": 3, "noise": obs["noise"][0].tolist(), "cue": obs["cue"][0].double().numpy()}
    )
    assert env.action_space.contains(one) and one == pytest.approx(as_numpy[0], abs=1e-5)
    assert not torch.equal(agent.predict(obs, deterministic=False), batch)
    with pytest.raises(sf.ConfigError, match=r"shape \(3, 1\).*\(2,\)"):
        agent.predict({**obs, "cue": obs["cue"][:, :1]})
    with pytest.raises(sf.ConfigError, match="structure"):
        agent.predict({"cue": obs["cue"]})


@pytest.mark.parametrize("fault", ["nan", "reward"])
def test_a_diverged_slot_harms_no_weight_or_statistic(name, fault):
    agent, rows = small(name, sf.make(faulty(fault)), normalize_observations=True), []
    with pytest.warns(sf.SurefootWarning, match="diverged"):
        agent.learn(160, rows.append)
    assert all(x.float().isfinite().all() for x in sf.tree.leaves(weights(agent)))
    assert rows[-1]["skipped_updates"] == 0 and rows[-1]["diverged"] == 13
    assert agent.policy.normalizer.moments[0].count == 160 - 13
    assert (rows[-1]["episode_return"], rows[-1]["episode_length"]) == (5, 5)


def test_episodes_are_logged_right_across_an_outside_reset_and_step(name):
    env, rows = sf.make(counters(3, 3)), []
    agent = small(name, env).learn(16, rows.append)
    env.reset()
    env.step(zeros(env))
    agent.learn(32, rows.append)
    assert {(r["episode_return"], r["episode_length"]) for r in rows if r["episodes"]} == {(3, 3)}
    assert rows[-1]["episodes"] == 2 * (2 + 5)


def test_a_users_networks_are_trained_in_place_and_only_in_updates(name):
    def net():
        return torch.nn.Sequential(
            torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1)
        )

    networks = {"actor": net(), "critic": net()}
    before = {key: module[0].weight.clone() for key, module in networks.items()}
    agent = small(name, pendulums(), networks=networks).learn(96)
    assert all(not torch.equal(networks[key][0].weight, before[key]) for key in networks)
    trained, obs = weights(agent), torch.randn(1, 3)
    assert_same(agent.predict(obs), agent.predict(obs))
    assert_same(weights(agent), trained)
    agent.save("a.safetensors")
    with pytest.raises(sf.CheckpointError, match="networks="):
        sf.load("a.safetensors")
    loaded = sf.load("a.safetensors", networks={"actor": net(), "critic": net()})
    assert_same(weights(loaded.learn(64)), weights(agent.learn(64)))
    with pytest.raises(sf.ConfigError, match="Did you mean 'actor'"):
        small(name, pendulums(), networks={"actr": net()})


@pytest.mark.slow
def test_memory_levels_off(name):
    one_pass = {"n_epochs": 1} if name == "PPO" else {"gradient_steps": 1, "train_freq": 8}
    agent = small(name, sf.make("Hopper-v5", 4, seed=0), **one_pass).learn(320)

    def held(steps):
        agent.learn(steps)
        gc.collect()
        tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
        return tracemalloc.get_traced_memory()[0], tensors

    tracemalloc.start()
    try:
        (early, early_tensors), (late, late_tensors) = held(320), held(1600)
    finally:
        tracemalloc.stop()
    assert late - early < 50_000 and late_tensors == early_tensors


def test_evaluate_is_not_biased_toward_short_episodes():
    result = sf.evaluate(lambda obs: obs[:, :2], sf.make(counters(1, 9)), episodes=5)
    assert result.lengths == [1, 1, 1, 9, 9] and result.returns == [1, 1, 1, 9, 9]
    assert (result.mean, result.std) == pytest.approx((4.2, np.std(result.returns)))


def test_evaluate_is_seeded():
    agent = small("PPO", pendulums())
    first, again, other = (
        sf.evaluate(agent, agent.env, 6, seed=s, deterministic=False) for s in (0, 0, 1)
    )
    assert first == again != other


def test_actions_of_size_0_are_refused():
    with pytest.warns(sf.SurefootWarning, match="size 0"):
        env = sf.make(rail(actuators=""), engine="native")
    with pytest.raises(sf.ConfigError, match=r"size 0.*actuators"):
        sf.PPO(env)


@pytest.mark.parametrize("role", ["actor", "critic"])
def test_a_network_that_returns_float64_is_refused(name, role):
    class Doubles(torch.nn.Module):
        def forward(self, x):
            return x.double()

    with pytest.raises(sf.ConfigError, match="Doubles returns float64"):
        small(name, pendulums(), networks={role: Doubles()})


def test_what_is_given_in_evaluation_mode_stays_so(name):
    def network():
        return torch.nn.Sequential(
            torch.nn.BatchNorm1d(3).eval(), torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)
        )

    networks = {"actor": network(), "critic": network()}
    for _ in range(2):  # the first agent leaves all of them in evaluation mode
        before = networks["actor"][2].running_mean.clone()
        agent = small(name, pendulums(), networks=networks).learn(64)
        assert not torch.equal(networks["actor"][2].running_mean, before)
    frozen = [x for path, x in sf.tree.paths(weights(agent)).items() if ".0.running_mean" in path]
    assert len(frozen) >= 2 and not any(x.any() for x in frozen)
    networks["actor"][2].requires_grad_(False)
    before = networks["actor"][2].running_mean.clone()
    small(name, pendulums(), networks=networks).learn(64)
    assert torch.equal(networks["actor"][2].running_mean, before)


@pytest.mark.parametrize("answer", [{}, [], (), "", None, True, {"loss": 0}])
def test_only_false_or_zero_from_a_callback_stops_learning(answer):
    agent = small("PPO", pendulums())
    assert agent.learn(64, lambda _: answer).steps == 64
    assert agent.learn(64, lambda _: 0).learn(64, lambda _: torch.tensor(False)).steps == 128


@pytest.mark.slow
def test_agents_in_two_threads_end_as_they_do_alone():
    alone = [weights(small(name, pendulums()).learn(160)) for name in ("PPO", "SAC")]
    agents, before = [small(name, pendulums()) for name in ("PPO", "SAC")], torch.get_rng_state()
    threads = [threading.Thread(target=agent.learn, args=(160,)) for agent in agents]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([weights(agent) for agent in agents], alone)
    assert_same(torch.get_rng_state(), before)
