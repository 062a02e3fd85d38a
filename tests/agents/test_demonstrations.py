import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from own_envs import Menu

import surefoot as sf
from surefoot.cli.main import main


def balance(obs):
    return (obs[:, 2] + 0.5 * obs[:, 3] + 0.05 * obs[:, 1] > 0).long()


def recorded(name="CartPole-v1", policy=balance, steps=1500):
    with sf.make(name, 4, seed=0) as env:
        return sf.Demonstrations(env.rollout(steps, policy))


def same(one, other):
    paths = [sf.tree.paths(vars(x)) for x in (one, other)]
    return paths[0].keys() == paths[1].keys() and all(
        x.equal(paths[1][k]) for k, x in paths[0].items()
    )


def test_a_rollout_becomes_episodes_in_order_and_a_file_gives_them_back():
    for source in ("Blackjack-v1", Menu):
        steps = sf.Demonstrations(sf.make(source, 3, action_mask=source is Menu).rollout(7))
        ends = steps.terminated | steps.truncated
        assert len(steps) == 21 and ends[6::7].all()
        for now, then in zip(*map(sf.tree.leaves, (steps.obs, steps.final_obs)), strict=True):
            assert torch.equal(then[:-1][~ends[:-1]], now[1:][~ends[:-1]])
        steps.save("steps.safetensors")
        assert same(sf.Demonstrations.load("steps.safetensors"), steps)
    with pytest.raises(sf.CheckpointError, match="cannot be read as demonstrations"):
        sf.Demonstrations.load("missing")


def test_lists_of_steps_are_as_good_as_arrays():
    listed = sf.Demonstrations(obs=[{"a": [1.0, 2]}, {"a": [3.0, 4]}], action=[0, 1])
    assert same(listed, sf.Demonstrations(obs={"a": np.array([[1.0, 2], [3, 4]])}, action=[0, 1]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_data_set_is_read_by_object_or_by_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, seen = minari.DataCollector(gym.make("Pendulum-v1", max_episode_steps=4)), []
    for seed in range(2):
        seen.append(env.reset(seed=seed)[0])
        seen += [env.step(np.float32([seed]))[0] for _ in range(4)]
    steps = sf.Demonstrations(env.create_dataset("tests/swing-v0"))
    assert np.array_equal(steps.obs, seen[:4] + seen[5:9])
    assert np.array_equal(steps.final_obs, seen[1:5] + seen[6:])
    assert steps.truncated.tolist() == [False, False, False, True] * 2
    assert same(steps, sf.Demonstrations("tests/swing-v0"))
    assert sf.build("sac", "Pendulum-v1", demonstrations="minari:tests/swing-v0").learns_from()
    with pytest.raises(sf.ConfigError, match="no data set"):
        sf.Demonstrations("tests/other-v0")


@pytest.mark.parametrize(
    ("task", "obs", "action", "cause"),
    [
        ("CartPole-v1", np.zeros((3, 4)), [0, 1], "2 actions, but obs"),
        ("CartPole-v1", np.zeros((2, 5)), [0, 1], r"obs has the shape \(5,\)"),
        ("CartPole-v1", np.zeros((2, 4)), [0, 2], "row 1 holds 2"),
        ("CartPole-v1", np.zeros((2, 4)), [0.5, 1], "fractions"),
        ("CartPole-v1", np.zeros((2, 4)), np.eye(2), r"action has the shape \(2,\)"),
        ("CartPole-v1", [[0] * 4, [np.nan] * 4], [0, 1], "NaN or infinity in row 1"),
        ("CartPole-v1", {"x": np.zeros((2, 4))}, [0, 1], r"entries \['x'\]"),
        ("CartPole-v1", [], [], "no steps"),
        ("Pendulum-v1", np.zeros((2, 3)), [[0], [30]], "env's units"),
        ("Taxi-v4", [1, 2], [0, 1], "action_mask"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_the_cause(task, obs, action, cause):
    with pytest.raises(sf.ConfigError, match=cause):
        sf.build("bc", task, demonstrations=sf.Demonstrations(obs=obs, action=action))


def test_cloning_gives_actions_in_the_envs_units():
    obs = np.random.default_rng(0).uniform(-1, 1, (500, 3))
    steps = sf.Demonstrations(obs=obs, action=2 * obs[:, 0])
    agent = sf.BC(gym.make("Pendulum-v1"), demonstrations=steps, seed=0).learn(50_000)
    assert np.abs(agent.predict(obs)[:, 0] - 2 * obs[:, 0]).mean() < 0.05


@pytest.mark.slow
def test_the_command_line_clones_resumes_and_goes_on_into_ppo():
    recorded().save("expert.safetensors")
    words = ["train", "bc", "CartPole-v1", "--demonstrations", "expert.safetensors", "--seed", "0"]
    assert not main([*words, "--steps", "200k", "--out", "clone"])
    assert not main(["resume", "clone", "--steps", "300k"])
    assert not main(
        ["train", "ppo", "CartPole-v1", "--init", "clone", "--steps", "512", "--out", "on"]
    )
    assert all(sf.evaluate(sf.load(x), "CartPole-v1", 3).mean > 400 for x in ("clone", "on"))
    assert sf.load("clone").learn(1).steps > 300_000
    recorded(steps=9).save("expert.safetensors")
    assert main(["resume", "clone", "--steps", "400k"]) == 1  # they are other demonstrations


def test_a_clone_stays_as_it_is_until_ppos_critic_has_learnt():
    steps = recorded("Swimmer-v5", None, 9)
    sf.build("bc", "Swimmer-v5", demonstrations=steps).learn(1).save("clone")
    agent = sf.build("ppo", "Swimmer-v5", init="clone", gamma=0.9)
    first = agent.predict(steps.obs)
    assert torch.allclose(agent.learn(2048).predict(steps.obs), first, atol=1e-6)
    assert not torch.allclose(agent.learn(512).predict(steps.obs), first, atol=1e-3)
    agent.save("whole")
    assert not sf.build("ppo", "Swimmer-v5", init="whole").actor_waits_until


def test_a_share_of_each_batch_is_shown_with_sums_that_stop_at_an_episodes_end():
    env = sf.make("Pendulum-v1")
    replay = sf.ReplayBuffer(9, env.observation_space, env.action_space, gamma=0.5, n_steps=3)
    obs, ends = 100 + torch.arange(6.0)[:, None].expand(-1, 3), torch.arange(6) == 1
    steps = sf.Demonstrations(obs=obs, action=torch.zeros(6, 1), reward=[8] * 6, terminated=ends)
    replay.keep(steps, 0.25)
    replay.add(env.rollout(30))  # which fills it three times over
    batch = replay.sample(400)
    shown = batch.obs[:, 0] >= 100
    rows = torch.stack([batch.obs[:, 0], batch.reward, batch.discount, batch.next_obs[:, 0]], 1)
    assert shown.sum() == 100
    assert rows[shown].unique(dim=0).tolist() == [
        [100, 12, 0, 101],
        [101, 8, 0, 101],
        [102, 14, 0.125, 105],
        [103, 12, 0.25, 105],
        [104, 8, 0.5, 105],
    ]


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "xqc", "sunrise"])
def test_off_policy_agents_learn_from_them_and_keep_them(algorithm):
    task = "CartPole-v1" if algorithm == "dqn" else "Pendulum-v1"
    settings = {"learning_starts": 0, "train_freq": 1, "gradient_steps": 1, "seed": 0}
    steps = recorded(task, None, 10)
    agent = sf.build(algorithm, task, demonstrations=steps, demonstration_share=1, **settings)
    agent.learn(8).save("agent.safetensors")
    batch = sf.load("agent.safetensors").replay.sample(50)
    assert (batch.obs[:, None] == steps.obs).all(2).any(1).all()
    with pytest.raises(sf.ConfigError, match="reward and terminated"):
        sf.build(
            algorithm, task, demonstrations=sf.Demonstrations(obs=steps.obs, action=steps.action)
        )


@pytest.mark.slow
def test_an_update_with_a_mask_and_demonstrations_compiles(capsys):
    steps = sf.Demonstrations(sf.make(Menu, action_mask=True).rollout(9))
    agent = sf.build("dqn", Menu, demonstrations=steps, compile=True, learning_starts=16).learn(96)
    assert agent._training_state.compiler.active and "eagerly" not in capsys.readouterr().err


def test_a_function_teaches_and_a_run_is_not_resumed_with_another():
    def student(teacher):
        return sf.Distill(sf.make("CartPole-v1", 16, seed=0), teacher=teacher, seed=0)

    sf.train(agent := student(balance), 8000, "run")
    assert sf.evaluate(agent, "CartPole-v1", 3).mean > 400
    sf.train(student(balance), 8500, "run")
    with pytest.raises(sf.CheckpointError, match="the teacher"):
        sf.train(student(lambda obs: (obs[:, 0] > 0).long()), 9000, "run")
    with pytest.raises(sf.ConfigError, match="teacher's actions do not fit"):
        student(lambda obs: obs).learn(1)
