"""`compare` and `plot` on runs that were trained: which policy counts, and in which world."""

import json
import math
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import steady
from small_agents import small

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs import plots

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The simulation of Toll diverged"),
]

FIXED, TOLL = f"{steady.__file__}:Fixed", f"{steady.__file__}:Toll"
SMALL = {"n_steps": 8, "num_envs": 2, "n_epochs": 1, "net_arch": [4], "compile": False}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(plots, "overview", lambda run, out: None)
    monkeypatch.setitem(sys.modules, "tensorboard", None)


def train(out, task=TOLL, steps=64, eval_every=None, seed=0, **settings):
    agent = sf.build(FIXED, task, seed=seed, **SMALL | settings)
    sf.train(agent, steps, out, eval_every=eval_every, log_every=16, progress=False)


def scores(*folders, **options):
    result = sf.compare(folders, **options)
    return {x.name: [y for z in x.scores.values() for y in z] for x in result.groups}


def test_the_last_policy_counts_and_the_folders_are_untouched():
    train("stale", steps=32, eval_every=32)
    assert scores("stale") == {"stale": [-12]}
    train("stale")
    train("never/0", gamma=0.5)
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    assert scores("stale", "never") == {"stale": [-6], "never": [-6]}
    assert scores("stale", "never", metric="eval_info/toll") == {"stale": [1], "never": [1]}
    assert sf.compare(["stale", "never"]).metric == "eval_return"
    assert before == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_runs_that_cannot_play_count_by_one_measure():
    def toll():
        return steady.Toll()

    train("a", toll, eval_every=64)
    train("b", toll, steps=32, eval_every=32, gamma=0.5)
    assert scores("a", "b") == {"a": [-6], "b": [-12]}
    train("b", toll, gamma=0.5)
    result = sf.compare(["a", "b"])
    assert result.metric == "episode_return" and "count by their own rows" in result.notes[0]
    assert scores("a", "b", metric="eval_return") == {"a": [-6]}


def test_two_factories_are_two_groups_even_in_one_folder():
    for seed, g in enumerate([1, 1, 10]):
        env = sf.make(lambda g=g: gym.make("Pendulum-v1", g=g, max_episode_steps=4), 2, seed=seed)
        sf.train(small("PPO", env), 16, f"runs/{seed}", progress=False)
    for folders in (["runs"], sorted(Path("runs").iterdir())):
        assert list(map(len, scores(*folders).values())) == [2, 1]
    assert str(sf.compare("runs", "figure.svg")).count("IQM of") == 2
    labels = [line.get_label() for line in sf.plot("runs").axes[0].lines]
    assert ["(2 seeds)" in label for label in labels] == [True, False]


def test_an_edited_reward_is_another_world_and_another_folder_is_not():
    for seed, (script, factor) in enumerate(
        [("a/toll.py", 1), ("b/toll.py", 1), ("b/toll.py", 100)]
    ):
        steady.write(script, factor)
        train(f"runs/{seed}", f"{script}:Toll", eval_every=64, seed=seed)
    assert scores("runs") == {
        "runs: a/toll.py:Toll": [-6, -6],
        "runs: b/toll.py:Toll": [-600],
    }


def test_a_diverging_policy_ranks_last_and_the_statistics_survive(capsys):
    for seed in range(2):
        train(f"bad/{seed}", seed=seed, gamma=0, eval_every=32)
    train("good/0", eval_every=32)
    for copy in "123":
        shutil.copytree("good/0", f"good/{copy}")
    shutil.copytree("bad/1", "good/4")
    bad, good = sf.compare(["bad", "good"], "figure.svg").groups
    assert (bad.iqm, bad.low, bad.high) == (-math.inf,) * 3
    assert (good.iqm, good.low, good.high) == (-6, -math.inf, -6)
    assert main(["compare", "bad", "good", "--json"]) == 0
    bad, good = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["groups"]
    assert bad["iqm"] < good["iqm"] == -6
    assert scores("bad", "good", metric="eval_length") == {"good": [6] * 4}


def test_code_that_came_with_a_run_is_not_run_without_trust(monkeypatch, tmp_path):
    steady.write("sent/toll.py")
    train("sent/run", "sent/toll.py:Toll")
    steady.write("sent/toll.py")
    with open("sent/toll.py", "a") as script:
        script.write("open('ran', 'w').close()")
    for variable in ("XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(variable, str(tmp_path / "another user"))
    assert "--trust" in sf.compare("sent").notes[0] and not Path("ran").exists()
    assert main(["compare", "sent", "--trust"]) == 0 and Path("ran").exists()


def test_a_seed_that_has_lost_its_settings_is_not_passed_over():
    train("runs/0")
    shutil.copytree("runs/0", "runs/1")
    Path("runs/1/config.toml").write_text("")
    with pytest.raises(sf.CheckpointError, match="1 has lost its settings"):
        sf.compare("runs")


def test_a_robot_is_scored_in_full_physics(capsys):
    agent = sf.build("ppo", "surefoot/Go1", critic_net_arch=[4], max_episode_steps=5, **SMALL)
    sf.train(agent, 16, "fast", progress=False)
    assert main(["eval", "fast", "--json", "--env-kwargs", "physics=full"]) == 0
    assert scores("fast") == {"fast": [json.loads(capsys.readouterr().out)["mean"]]}


def test_a_policy_that_diverges_at_every_step_has_no_score_from_its_training():
    train("run", env_kwargs={"lasts": 1})
    agent = sf.load("run")
    *_, bias = (x for x in agent.policy.parameters() if x.shape == (3,))
    bias.data[2] = 1000
    agent.save("run/checkpoint.safetensors")
    assert scores("run") == {"run": [-math.inf]}


def test_seeds_that_a_curriculum_left_at_different_levels_play_at_one():
    for seed, level in enumerate([2.0, 5.0]):
        agent = sf.build(FIXED, TOLL, seed=seed, **SMALL)

        def harder(metrics, env=agent.env, level=level):
            env.set_attr("toll", level)

        sf.train(agent, 64, f"runs/{seed}", callback=harder, progress=False)
    assert scores("runs") == {"runs": [-12, -12]}
