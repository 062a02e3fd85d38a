"""`surefoot play`: which policy it shows, and in which world."""

import shutil
from pathlib import Path

import pytest
from small_agents import small

import surefoot as sf
from surefoot.cli import commands
from surefoot.cli.main import main

pytestmark = pytest.mark.usefixtures("undrawn")

RUN = "<b>a&amp;b"


def train(steps):
    flags = ["--num-envs=2", "--n-steps=8", "--no-compile", "--quiet", "--seed=0", "--out", RUN]
    assert main(["train", "ppo", "puck:Puck", "--steps", str(steps), *flags]) == 0


@pytest.mark.slow
def test_it_plays_in_the_world_that_its_flags_ask_for(monkeypatch):
    def note(agent, env, **options):
        seen.append((env.mujoco()[0].body_mass[1], env.call("command")[0], options["host"]))

    seen = []
    monkeypatch.setattr(commands, "play", note)
    train(16)
    assert main(["play", RUN, "--best"]) == 0
    assert main(["play", RUN, "--randomize", "--env-kwargs", "command=[1,0,0]", "--host=::1"]) == 0
    assert seen == [(1, None, "127.0.0.1"), (3, [1, 0, 0], "::1")]


@pytest.mark.slow
def test_it_waits_for_a_first_save_and_keeps_its_weights_if_a_later_one_is_unfit(monkeypatch):
    train(16)
    file = Path(RUN, "checkpoint.safetensors")
    kept = file.rename("kept")
    monkeypatch.setattr(commands.time, "sleep", lambda _: shutil.copy(kept, file))
    assert commands.Follower(RUN, False).first.agent.steps == 16
    follower = commands.Follower(str(file), False)
    assert follower.newer() is None
    file.unlink()
    assert follower.newer() is None
    file.write_text("half a copy")
    with pytest.warns(sf.SurefootWarning, match="weights that it has.*damaged"):
        assert follower.newer() is None
    assert follower.newer() is None  # and it warns only once
    small("PPO", sf.make("Pendulum-v1", 4)).save(file)
    with pytest.warns(sf.SurefootWarning, match="another observation_space"):
        assert follower.newer() is None
    kept.replace(file)
    assert follower.newer().steps == 16


def test_a_folder_that_is_no_run_is_refused_and_not_waited_for(capsys):
    assert main(["play", "."]) == 1
    assert "is not a run folder" in capsys.readouterr().err
