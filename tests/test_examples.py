"""Runs every example, small, and every Python block of the docs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from helpers import assert_same, weights

import surefoot as sf
from surefoot.cli.main import main

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    "sunrise_brax.py": (["--steps=320"], r"episode: -?\d+"),
    "gradients_through_physics.py": (["--updates=2"], r"(?s)(norm is (?!0\.000)\d.*){3}Update 1"),
    "cpu_envs_gpu_policy.py": ([], "(?s)serial.*parallel.*exact"),
    "ppo_gsde_maze.py": (["--steps=2048"], r"goal in \d+%"),
    "barkour.py": (["--steps=8192", "--film-steps=2"], r"(?s)error: \d\.\d\d m/s.*walk\.mp4"),
    "own_robot.py": (["--steps=150000"], r"ends [0-7]\.\d cm"),
    "own_simulator.py": ([], r"Return: -[12]\d\d\n"),
    "study.py": (["--steps=64", "--seeds=2", "--jobs=1"], r"(?s)gSDE +2 +-\d.* to -\d.*study\.pdf"),
    "own_algorithm.py": (["--steps=6000"], r"Return: -1\d\d\n"),
}
EXPORTS = ("deploy", "play_clip")
"""Other tests run these, on exported policies."""
SCRIPTS = sorted({*ROOT.glob("examples/*.py")} - {ROOT / f"examples/{x}.py" for x in EXPORTS})


@pytest.mark.slow
@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_example(path, monkeypatch, capsys):
    arguments, expected = EXAMPLES[path.name]
    monkeypatch.setenv("CXX", "none")  # these runs would end too soon for compiling to pay
    monkeypatch.setattr(sys, "argv", [path.name, *arguments])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_the_code_of_a_page_runs(page):
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S):
        exec(re.sub(r"\b\d+(_000)+\b", "1024", block), names)  # with its training cut short


@pytest.mark.slow
def test_a_users_robot_and_algorithm_get_the_command_line_and_exact_resume():
    command = [
        "train",
        f"{ROOT}/examples/own_algorithm.py:TD3",
        f"{ROOT}/examples/own_robot.py:Arm",
        "--randomize",
        "--seed=0",
        "--num-envs=4",
        "--learning-starts=40",
        "--action-noise=0.3",
        "--quiet",
    ]
    assert (
        main([*command, "--steps=400", "--out=unbroken"])
        == main([*command, "--steps=220", "--out=run"])
        == 0
    )
    assert main(["resume", "run", "--steps=400", "--quiet"]) == main(["eval", "run"]) == 0
    assert_same(weights(sf.load("run")), weights(sf.load("unbroken")))
