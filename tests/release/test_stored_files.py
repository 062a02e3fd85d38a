"""Every later version opens the files of each release whole. `record.py` wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from stored_agents import RELEASES, command_of, own_env, users_algorithm

import surefoot as sf
from surefoot.cli.main import main


def stored(kind):
    return [
        pytest.param(path.parent / "files", name, expected, id=f"{path.parent.name}-{name}")
        for path in sorted(RELEASES.glob("*/behaviour.json"))
        for name, expected in json.loads(path.read_text())[kind].items()
    ]


def tensors(values):
    if isinstance(values, dict):
        return {key: tensors(value) for key, value in values.items()}
    return torch.tensor(values)


def assert_trained_on_as_it_did(agent, expected):
    """Loosely enough for another CPU. One update at the stored rates moves an action further."""
    later = {"later_action": agent.predict(expected["obs"]), "later_obs": agent.env.observe()}
    torch.testing.assert_close(later, {key: expected[key] for key in later}, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("files", "case", "expected"), stored("agents"))
def test_a_checkpoint_predicts_keeps_everything_and_trains_on_as_it_did(files, case, expected):
    path, expected = files / f"{case}.safetensors", tensors(expected)
    users_algorithm()
    agent = sf.load(path, own_env(case))
    torch.testing.assert_close(agent.predict(expected["obs"]), expected["action"])
    agent.save("again")
    before, after = load_file(path), load_file("again")
    torch.testing.assert_close({name: after[name] for name in before}, before, atol=0, rtol=0)
    assert agent.learn(32).steps == 64
    assert_trained_on_as_it_did(agent, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("files", "name", "expected"), stored("runs"))
def test_a_run_folder_resumes_as_it_did(files, name, expected):
    shutil.copytree(files / name, "run")
    rows, expected = Path("run/metrics.csv").read_text().splitlines(), tensors(expected)
    torch.testing.assert_close(sf.load("run").predict(expected["obs"]), expected["action"])
    assert main(["resume", "run", "--steps=64", "--quiet"]) == 0
    assert main(["eval", "run", "--best", "--episodes=1"]) == 0
    resumed = sf.load("run")
    assert resumed.steps == 64
    assert_trained_on_as_it_did(resumed, expected)
    longer = Path("run/metrics.csv").read_text().splitlines()
    assert len(longer) > len(rows) and all(map(str.startswith, longer, rows))


@pytest.mark.parametrize("begun", sorted(RELEASES.glob("*/files/recipe")))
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
