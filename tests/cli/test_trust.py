"""Reading a run executes no code that came with it, unless this user has trained with that code."""

import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import surefoot as sf
from surefoot.checkpoints import file as checkpoint
from surefoot.cli.main import main
from surefoot.runs import config

pytestmark = pytest.mark.usefixtures("undrawn")

SMALL = ["--steps=8", "--num-envs=2", "--n-steps=4", "--n-epochs=1", "--quiet"]
MARK = "open('ran', 'w').close()\n"
"""Code that shows whether it has run."""
HOOK = """
import gymnasium, surefoot, hook_parts.physics  # a comment
class Own(surefoot.PPO): pass
def task(name="CartPole-v1"): return gymnasium.make(name)
"""
EVAL = ["eval", "--episodes=1"]


def become(user, monkeypatch):
    for variable in ("XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(variable, str(Path(user).absolute()))


def run(*words):
    """A command, with none of the user's modules imported, as in a new process."""
    path = list(sys.path)
    try:
        return main(words)
    finally:
        sys.path[:] = path
        for name in [name for name in sys.modules if name.partition("_")[0] == "hook"]:
            del sys.modules[name]


def edit(run, **changes):
    config.write(Path(run, "config.toml"), config.read(Path(run, "config.toml")) | changes)


@pytest.fixture
def project(monkeypatch, tmp_path):
    """A user's own project, with a run of its code. The current folder is beside it."""
    become("me", monkeypatch)
    Path("mine/hook_parts").mkdir(parents=True)
    Path("mine/hook.py").write_text(HOOK)
    Path("mine/hook_parts/physics.py").write_text("g = 9.81")
    monkeypatch.chdir("mine")
    assert run("train", "hook.py:Own", "hook:task", "--out=run", *SMALL) == 0
    monkeypatch.chdir(tmp_path)
    return Path("mine")


def assert_refused(capsys, *words):
    assert run(*words) == 2 and "--trust" in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "command",
    [
        "eval mine/run",
        "resume mine/run --steps=16",
        "play mine/run --port=0",
        "video mine/run",
        "export mine/run",
        "train --config=mine/run/config.toml",
        "train --config=mine/run/config.toml --seeds 0 1",
        "train ppo --config=mine/run/config.toml",
        "tune --config=mine/run/config.toml --space=space.toml --trials=1",
    ],
)
def test_no_command_runs_another_users_code_unasked(command, project, monkeypatch, capsys):
    (project / "hook.py").write_text(MARK + HOOK)
    become("another", monkeypatch)
    assert_refused(capsys, *command.split())


def test_trust_runs_it_that_once_and_training_with_it_is_remembered(project, monkeypatch, capsys):
    become("another", monkeypatch)
    assert run(*EVAL, "mine/run", "--trust") == 0
    assert_refused(capsys, *EVAL, "mine/run")
    assert run("train", "--config=mine/run/config.toml", "--trust", "--quiet") == 0
    assert run(*EVAL, "mine/run") == 0


def test_a_users_own_run_opens_after_edits_and_moves(project):
    (project / "notes.py").write_text("print(1)")
    (project / "hook.py").write_text(HOOK + "def unused(): pass")
    assert run(*EVAL, "mine/run") == 0
    shutil.copytree(project, "copied")
    assert run(*EVAL, "copied/run") == 0
    shutil.move(project, "moved")
    Path("moved/hook.py").write_text(HOOK.replace("a comment", "edited") + "def unused(): pass")
    assert run(*EVAL, "moved/run") == run("resume", "moved/run", "--steps=16", "--quiet") == 0


def test_a_users_own_run_opens_from_its_project_once_its_folder_has_moved(project, monkeypatch):
    shutil.move(project / "run", "archive")
    monkeypatch.chdir(project)
    assert run(*EVAL, "../archive") == 0


@pytest.mark.parametrize(
    "file", ["hook.py", "hook_parts/physics.py", "hook/__init__.py", "json.py", "cupy.pyc"]
)
def test_a_run_that_comes_back_with_other_code_is_not_its_trainers(file, project, capsys):
    shutil.copytree(project, "back")
    Path("back", file).parent.mkdir(exist_ok=True)
    with open(Path("back", file), "a") as code:
        code.write(f"\n{MARK}")
    assert_refused(capsys, *EVAL, "back/run")


def test_bytecode_that_comes_back_does_not_stand_in_for_the_source(project):
    shutil.copytree(project, "back")
    Path("back/hook.py").write_text(MARK + HOOK)
    py_compile.compile("back/hook.py", invalidation_mode=py_compile.PycInvalidationMode(3))
    Path("back/hook.py").write_text(HOOK)
    assert run(*EVAL, "back/run") == 0 and not Path("ran").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"task": "os:mkdir", "env_kwargs": {"path": "ran"}},
        {"task": "hook_sent:CartPole-v1", "started_in": "."},
        {"task": "hook_sent.py:task", "started_in": "."},
        {"algorithm": "hook_sent:Own", "started_in": "."},
        {"env_kwargs": {"name": "hook_sent:CartPole-v1"}},
        {"task": "hook:gymnasium"},
    ],
)
def test_settings_that_lead_to_other_code_are_refused(changes, project, capsys):
    Path("mine/run/hook_sent.py").write_text(MARK)
    edit("mine/run", **changes)
    assert_refused(capsys, *EVAL, "mine/run")
    assert_refused(capsys, "train", "--config=mine/run/config.toml")


def test_a_runs_config_cannot_pass_for_a_users_own_file(project, capsys):
    Path("hook_sent.py").write_text(MARK + "from gymnasium.envs.classic_control import CartPoleEnv")
    for file in ("mine/run/config.toml", "own.toml"):
        Path(file).write_text('algorithm = "ppo"\ntask = "hook_sent.py:CartPoleEnv"')
    assert_refused(capsys, "train", "--config=mine/run/config.toml")
    assert run("train", "--config=own.toml", *SMALL) == 0 and Path("ran").exists()


def test_a_checkpoint_leads_to_no_code():
    Path("hook_sent.py").write_text(MARK)
    sf.build("ppo", "CartPole-v1", num_envs=2).save("sent")
    content = checkpoint.read("sent")
    content["env"]["name"] = "hook_sent.py:task"
    checkpoint.write("sent", content)
    run(*EVAL, "sent")
    assert not Path("ran").exists()


def test_python_loads_anothers_algorithm_only_with_trust(project, monkeypatch):
    (project / "hook.py").write_text(MARK + HOOK)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sf.load("mine/run")  # whose class this process has met
    assert not Path("ran").exists()
    sf.load("mine/run", trust=True)
    assert Path("ran").exists() and sys.modules.pop("hook")


def test_a_run_without_code_needs_no_trust_and_a_home_need_not_be_writable(monkeypatch):
    Path("a file").touch()
    Path("hook_plain.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv")
    become("a file", monkeypatch)
    assert run("train", "ppo", "hook_plain.py:CartPoleEnv", *SMALL) == 0
    assert run("train", "ppo", "CartPole-v1", "--out=run", *SMALL) == run(*EVAL, "run") == 0


@pytest.mark.slow
def test_a_sent_folders_modules_hide_none_when_it_is_the_current_one():
    assert run("train", "ppo", "Hopper-v5", "--out=sent", *SMALL) == 0
    for name in ("json", "argparse", "torch", "ctypes"):
        Path(f"sent/{name}.py").write_text(MARK)
    command = [sys.executable, "-m", "surefoot", *EVAL, "."]
    subprocess.run(command, cwd="sent", check=True)
    assert not Path("sent/ran").exists()
