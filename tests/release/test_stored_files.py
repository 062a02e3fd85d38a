"""Every later version opens the files of each release whole. `record.py` wrote them."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from stored_agents import (
    RELEASES,
    command_of,
    own_env,
    seeds_command,
    tune_command,
    users_algorithm,
)

import surefoot as sf
from surefoot.cli.main import main
from surefoot.envs import table
from surefoot.robots import robot
from surefoot.robots.physics import build_model


def stored(kind):
    return [
        pytest.param(
            path.parent / "files",
            name,
            expected,
            id=f"{path.parent.name}-{name}",
            marks=[pytest.mark.slow] * (name in ("SHAC", "PPO-mjx")),
        )
        for path in sorted(RELEASES.glob("*/behaviour.json"))
        for name, expected in json.loads(path.read_text())[kind].items()
    ]


def tensors(values):
    if isinstance(values, dict):
        return {key: tensors(value) for key, value in values.items()}
    return torch.tensor(values)


def rows_of(run):
    with open(Path(run, "metrics.csv"), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def with_the_contacts_of_then(stance, learnt, held, dt, fast, edit):
    """The releases trained robots on a cheaper contact model. All else must go on as it did."""
    model, drive = build_model(stance, learnt, held, dt, fast, edit)
    if fast:
        model.opt.cone, model.opt.impratio = 0, min(model.opt.impratio, 10)
        soles = (model.geom_contype != 0) & (model.geom_type == 2)
        model.geom_condim[soles], model.geom_margin[soles], model.body_margin[:] = 3, 0, 0
    return model, drive


def assert_trained_on_as_it_did(agent, expected, slots=slice(None)):
    """Loosely enough for another CPU. One update at the stored rates moves an action further."""
    later = {"later_action": agent.session(2)(expected["obs"]), "later_obs": agent.env.observe()}
    both = [sf.tree.map(lambda x: x[slots], {x: y[x] for x in later}) for y in (later, expected)]
    torch.testing.assert_close(*both, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("files", "case", "expected"), stored("agents"))
def test_a_checkpoint_predicts_keeps_everything_and_trains_on_as_it_did(files, case, expected):
    path, expected = files / f"{case}.safetensors", tensors(expected)
    users_algorithm()
    agent = sf.load(path, own_env(case))
    torch.testing.assert_close(agent.session(2)(expected["obs"]), expected["action"])
    agent.save("again")
    before, after = load_file(path), load_file("again")
    torch.testing.assert_close({name: after[name] for name in before}, before, atol=0, rtol=0)
    assert agent.learn(32).steps == 64
    assert_trained_on_as_it_did(agent, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("files", "name", "expected"), stored("runs"))
def test_a_run_folder_resumes_as_it_did(files, name, expected, monkeypatch):
    monkeypatch.setattr(robot, "build_model", with_the_contacts_of_then)
    shutil.copytree(files / name, "run")
    rows, expected = rows_of("run"), tensors(expected)
    torch.testing.assert_close(sf.load("run").session(2)(expected["obs"]), expected["action"])
    assert main(["resume", "run", "--steps=64", "--quiet"]) == 0
    assert main(["eval", "run", "--best", "--episodes=1"]) == 0
    resumed = sf.load("run")
    assert resumed.steps == 64
    if name == "go1":  # whose first slot begins an episode, which draws one of today's delays
        assert_trained_on_as_it_did(resumed, expected, 1)
    elif name != "rough":  # whose ground was a height field, so its episodes start again
        assert_trained_on_as_it_did(resumed, expected)
    longer = rows_of("run")
    assert len(longer) > len(rows)
    assert all(old.items() <= new.items() for old, new in zip(rows, longer, strict=False))


@pytest.mark.slow
def test_a_robots_run_goes_on_in_todays_contacts_and_keeps_its_engine():
    shutil.copytree(RELEASES / "2774f38/files/go1", "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(table.ENGINES["simd"]), "automatic", True)
        assert main([*command_of("go1", "run"), "--steps=64"]) == 0
    resumed = sf.load("run")
    assert (resumed.steps, resumed.env.engine, resumed.env.mujoco()[0].opt.cone) == (
        64,
        "native",
        1,
    )


def in_each_release(name):
    found = sorted(RELEASES.glob(f"*/files/{name}"))
    assert found
    return pytest.mark.parametrize("begun", found, ids=lambda path: path.parents[1].name)


@in_each_release("recipe")
def test_the_command_that_began_a_run_goes_on_with_it_though_the_recipe_has_changed(begun, capsys):
    shutil.copytree(begun, "run")
    assert main([*command_of("recipe", "run"), "--gamma=0.5"]) != 0
    assert "holds a different run" in capsys.readouterr().err
    assert main(command_of("recipe", "run")) == 0
    assert sf.load("run").config == sf.load(begun).config


def test_a_new_run_gets_the_recipe_of_today_and_keeps_it():
    for _ in range(2):
        assert main(command_of("recipe", "run")) == 0
        assert sf.load("run").config.optimizer == "soap"


@pytest.mark.slow
@in_each_release("seeds")
def test_seeds_are_compared_and_plotted_untouched_and_more_can_be_added(begun, capsys):
    shutil.copytree(begun, "seeds")
    before = contents("seeds")
    assert main(["compare", "seeds", "--json"]) == 0
    (group,) = json.loads(capsys.readouterr().out)["groups"]
    last = [float(rows_of(f"seeds/seed-{seed}")[-1]["eval_return"]) for seed in (0, 1)]
    assert group["scores"] == {"CartPole-v1": last}
    assert main(["plot", "seeds", "--out=curves.png"]) == 0
    assert contents("seeds") == before
    assert main(seeds_command("0-2", "seeds")) == 0
    assert [sf.load(f"seeds/seed-{seed}").steps for seed in range(3)] == [32] * 3
    assert rows_of("seeds/seed-0") == rows_of(begun / "seed-0")


@pytest.mark.slow
@in_each_release("study")
def test_a_study_goes_on_from_its_trials_and_its_winner_trains(begun, capsys):
    shutil.copytree(begun, "study")
    assert main(["train", "--config=study/best.toml", "--out=winner", "--quiet"]) == 0
    assert main(tune_command(3, "study")) == 0
    assert "3 finished" in capsys.readouterr().out
    trials = sorted(path.name for path in Path("study").glob("trial-?"))
    assert trials == ["trial-0", "trial-1", "trial-2"]
    assert all(rows_of(f"study/{name}") == rows_of(begun / name) for name in trials[:2])
