import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from stored_agents import RELEASES

import surefoot as sf
from surefoot.cli.main import main


def write(group, scores, task="A-v0", first_seed=0, rows=(50, 100), **settings):
    for seed, score in enumerate(scores, first_seed):
        run = Path(group, task, f"seed-{seed}")
        named = {"algorithm": "ppo", "task": task, "steps": 100, "seed": seed, "env_seed": seed}
        run.mkdir(parents=True, exist_ok=True)
        (run / "config.toml").write_text(tomli_w.dumps(named | {"gamma": 0.9} | settings))
        lines = [f"{steps},1,7,{score * steps / 100}\n" for steps in rows]
        (run / "metrics.csv").write_text(
            "steps,seconds,episode_return,eval_return\n" + "".join(lines)
        )


def test_the_table_and_json_give_the_mean_of_the_middle_half_within_its_interval(capsys):
    write("low", [1, 2, 3, 4, 5, 6, 7, 1000])
    write("high", [20] * 5, gamma=0.5)
    assert main(["compare", "low", "high", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    low, high = result["groups"]
    assert (result["metric"], result["notes"]) == ("eval_return", [])
    assert (low["name"], low["iqm"]) == ("low", 4.5) and 1 < low["low"] < 4.5 < low["high"]
    assert (high["iqm"], high["low"], high["high"]) == (20, 20, 20)
    assert main(["compare", "low", "high"]) == 0
    assert " ".join(capsys.readouterr().out.splitlines()[2].split()) == "high 5 20.0 20.0 to 20.0"


def test_the_interval_is_that_of_a_plain_bootstrap():
    rng = np.random.default_rng(1)
    scores = rng.normal(size=12)
    write("a", scores)
    means = np.sort(rng.choice(scores, (50_000, 12)))[:, 3:9].mean(1)
    (group,) = sf.compare("a").groups
    assert [group.low, group.high] == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=0.04)


def test_tasks_are_scaled_and_resampled_apart():
    write("a", [10] * 6)
    write("a", [3000] * 6, "B-v0", gamma=0.5)
    result = sf.compare("a", ranges={"A-v0": [0, 10], "B-v0": [2000, 6000]})
    (group,) = result.groups  # resampled together, the tasks' shares would vary, and so the IQM
    assert (group.iqm, group.low, group.high, result.notes) == (0.625, 0.625, 0.625, [])
    write("b", [0] * 6)
    write("b", [5000] * 6, "B-v0")
    result = sf.compare(["a", "b"])
    assert result.ranges == {"A-v0": (0, 10), "B-v0": (3000, 5000)}
    assert [group.iqm for group in result.groups] == [0.5, 0.5]
    with pytest.raises(sf.ConfigError, match="two different scores for B-v0"):
        sf.compare("a", ranges={"A-v0": [0, 10]})


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (lambda: write("b", [1, 2]), "b has only 2 seeds, which is too few"),
        (lambda: write("b", [1]), "there is no interval"),
        (lambda: write("a", [1], first_seed=9, gamma=0.5), "differ in more than their seed: gamma"),
        (lambda: write("a", [1], first_seed=9, init="r"), "differ in more than their seed: init"),
        (lambda: write("a/copy", [1]), "the same seed twice"),
        (lambda: write("a", [1], rows=[50]), "is unfinished: it counts at 50 of 100"),
        (lambda: write("a", [np.nan], first_seed=9), "seed-9 is left out"),
        (lambda: write("b", range(5), "B-v0"), "not trained on the same tasks"),
        (lambda: write("b", range(5), steps=50, rows=[50]), "for 50 to 100 steps"),
    ],
)
def test_each_reason_for_doubt_is_said(spoil, note):
    write("a", range(5))
    spoil()
    (said,) = sf.compare(sorted(Path().iterdir())).notes
    assert note in said


def test_runs_given_one_by_one_are_grouped_by_their_settings():
    write("a", [1, 2, 3])
    write("b", [4, 5], gamma=0.5)
    runs = sorted(Path().glob("*/*/seed-*"))
    assert [group.iqm for group in sf.compare([*runs, runs[0]]).groups] == [2, 4.5]
    with pytest.raises(sf.ConfigError, match="Did you mean 'eval_return'"):
        sf.compare(runs, metric="eval_retrun")


def test_a_released_run_is_compared():
    run = RELEASES / "f70b393" / "files" / "run"
    last = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))[-1]
    assert sf.compare(run).groups[0].iqm == float(last["episode_return"])


def test_the_table_keeps_names_as_text_in_columns():
    write("a", [1, 1, 1, 1, 1])
    assert str(sf.compare({"[b]:smile:\x1b": "a", "歩く": "a"})).splitlines() == [
        "Group           Runs  IQM of eval_return  95% interval",
        "[b]:smile:\\x1b     5                   1        1 to 1",
        "歩く               5                   1        1 to 1",
    ]


@pytest.mark.slow
def test_tasks_of_different_lengths_are_drawn_by_their_share_of_training():
    write("a", [1, 2, 3])
    write("a", [4, 5], "B-v0", rows=(200, 400), steps=400)
    sf.compare("a", "figure.svg")
    assert "Share of training" in Path("figure.svg").read_text()


@pytest.mark.slow
def test_the_figure_keeps_names_as_text():
    write("a", [1, 2, 3])
    write("b", [4])
    sf.compare({"_$\\bad$": "a", "other": "b"}, "figure.svg")
    assert Path("figure.svg").read_text().count("_$\\bad$") == 2  # the legend and the axis
