"""A robot's file is a task, and its runs find that file again."""

import os
import shutil
from pathlib import Path

import legged
import pytest
import torch

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs.metrics import Run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undrawn")]

SMALL = {"num_envs": 2, "n_steps": 8, "n_epochs": 1, "max_episode_steps": 5, "compile": False}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]


def pup(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return legged.urdf(Path(path))


@pytest.mark.parametrize("name", ["PUP.URDF", "pup.xml", "pup.mjcf"])
@pytest.mark.parametrize("kind", [str, Path])
def test_make_takes_the_path(name, kind):
    with sf.make(kind(pup(f"robots/{name}")), 2, env_kwargs={"control_period": "0.04"}) as env:
        assert (env.name, env.action_space.shape, env.dt) == (name, (12,), 0.04)


def test_a_run_finds_its_file_from_anywhere_and_knows_when_it_has_changed(capsys, monkeypatch):
    top, file = Path.cwd(), pup("project/robots/Pup.URDF")
    monkeypatch.chdir("project")
    assert main(["train", "ppo", "robots/Pup.URDF", "--steps=16", "--seed=0", *FLAGS]) == 0
    assert "FL_shin_joint" in capsys.readouterr().err  # the summary
    monkeypatch.chdir(top)
    shutil.move("project", "moved")
    run, file = "moved/runs/ppo-Pup.URDF-1", Path("moved", *file.parts[1:])
    pup("robots/Pup.URDF").write_text("another file of that name")
    assert main(["resume", run, "--steps=32"]) == main(["eval", run, "--episodes=1"]) == 0
    assert Run(Path(run)).steps == 32 and "Return" in capsys.readouterr().out

    file.write_text(file.read_text().replace('value="5"', 'value="6"'))
    for command in (["eval", run], ["resume", run, "--steps=48"]):
        assert main(command) == 1
        assert "Pup.URDF is not the world" in capsys.readouterr().err
    file.unlink()
    assert main(["eval", run]) == 2
    assert f"no robot's file at {top / file}. Put it back" in capsys.readouterr().err
    assert main(["export", run, "--out=policy.pt2"]) == 0

    settings, elsewhere = Path(run, "config.toml"), pup(top / "far/Pup.URDF").as_posix()
    settings.write_text(settings.read_text().replace("robots/Pup.URDF", elsewhere))
    assert main(["eval", run, "--episodes=1"]) == 0


def test_python_makes_the_same_run_with_the_robots_recipe(monkeypatch):
    file = pup("robots/pup.urdf" if os.name == "nt" else "at 10:30/pup.urdf")
    assert main(["train", "ppo", str(file), "--steps=16", "--seed=0", "--out=a", *FLAGS]) == 0
    agent = sf.build("ppo", file.absolute(), seed=0, **SMALL)
    sf.train(agent, 16, "b", progress=False)
    assert agent.config.actor_keys == ("state",) and not Run(Path("a")).differences(Run(Path("b")))
    for ours, theirs in zip(*(sf.load(x).policy.parameters() for x in "ab"), strict=True):
        assert torch.equal(ours, theirs)

    plain = sf.PPO(sf.make(file, 2, max_episode_steps=5), agent.config)
    sf.train(plain, 16, "c", progress=False)
    monkeypatch.chdir("c")
    assert main(["eval", ".", "--episodes=1"]) == main(["eval", "checkpoint.safetensors"]) == 0
    assert sf.load(".").learn(16).steps == 32


@pytest.mark.parametrize(
    ("name", "words"),
    [("gone.urdf", "gone.urdf. Check the path"), ("pup.urdf.xacro", "xacro FILE")],
)
def test_a_file_that_is_no_robots_is_refused(name, words, capsys):
    Path("pup.urdf.xacro").write_text('<robot name="a"><xacro:leg/></robot>')
    assert main(["train", "ppo", "--net-arch", "8", "8", name]) == 2
    assert words in capsys.readouterr().err
