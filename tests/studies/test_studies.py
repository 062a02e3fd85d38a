"""Seeds and tuning, which train in processes of their own."""

import subprocess
import sys
from pathlib import Path

import fragile
import optuna
import pytest
from helpers import assert_same, weights
from optuna.storages.journal import JournalFileBackend, JournalStorage

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs import tables
from surefoot.studies.seeds import read_seeds

OWN = [f"{fragile.__file__}:Fragile", f"{fragile.__file__}:Paid", *fragile.TINY, "--steps=64"]
TUNE = ["tune", *OWN, "--space=space.toml", "--out=t", "--seed=0", "--eval-every=16"]


def killed(argv):
    """Run a command until its task kills it, with a checkpoint at each iteration."""
    Path("kill").touch()
    command = [sys.executable, "-m", "surefoot", *argv, "--save-every=0"]
    assert subprocess.run(command, capture_output=True).returncode == -9


@pytest.mark.slow
def test_seeds_outlast_a_kill_and_a_crash_and_equal_single_runs(capsys):
    command = ["train", *OWN, "--seeds", "0-1", "5"]
    killed(command)
    (out,) = Path("runs").iterdir()
    assert sf.load(out / "seed-0").steps == 32
    Path("crash-1").touch()
    assert main([*command, "--jobs=2"]) == 1
    assert "1 of 3 seeds failed (seed 1). The first: its process ended" in capsys.readouterr().err
    assert sf.load(out / "seed-5").steps == 64
    assert main(["train", *OWN, "--seed=0", "--out=alone"]) == 0
    assert_same(weights(sf.load(out / "seed-0")), weights(sf.load("alone")))


@pytest.mark.slow
def test_a_script_that_its_own_runs_import_is_refused_once_for_all_seeds(capsys):
    config = {"algorithm": "ppo", "task": "unguarded.py:make"}
    script = f"import surefoot as sf\ndef make(): ...\nsf.train_seeds({config}, [0])"
    Path("unguarded.py").write_text(script)
    with pytest.raises(sf.ConfigError, match="if __name__"):
        sf.train_seeds(config, range(3))
    assert "seed 1" not in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.parametrize("words", [["0-2"], ["0", "1", "2"], ["0,1,2"], ["0-1,", "2"]])
def test_seeds_read_as_people_write_them(words):
    assert read_seeds(words) == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seeds", "4-0"], "rising range"),
        (["--seeds", "0-2", "1"], "seed 1 is named twice"),
        (["--seeds", "0", "--seed", "0"], "not both"),
        (["--jobs", "2"], "Add --seeds"),
        (["--seeds", "0", "--jobs", "0"], "jobs must be at least 1"),
        (["--seeds", "0", "--gamma", "2"], "gamma must be at most 1"),
    ],
)
def test_bad_seeds_are_refused_at_once(flags, message, capsys):
    assert main(["train", *OWN, *flags]) == 2 and message in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_search_outlasts_a_kill_and_failures_prunes_and_writes_the_best(capsys):
    Path("space.toml").write_text(
        "critic_net_arch = [[2], [3, 3]]\n[env_kwargs]\npay = { low = -1.0, high = 20.0 }"
    )
    command = [*TUNE, "--metric=cost", "--minimize", "--finalists=2", "--fresh-seeds=1"]
    killed([*command, "--trials=1"])
    storage = JournalStorage(JournalFileBackend("t/study.log"))
    study = optuna.load_study(study_name=None, storage=storage)  # as another machine would
    (first,) = study.trials
    for pay in (5.0, 3.0, -0.5, 4.0, 6.0, 7.0, 19.0):
        study.enqueue_trial({"env_kwargs.pay": pay})
    assert main([*command, "--trials=8"]) == 0
    assert "1 failed" in capsys.readouterr().out
    by_pay = {trial.params["env_kwargs.pay"]: trial for trial in study.trials}
    assert by_pay[3.0].value == 3 and "it blew up" in by_pay[-0.5].user_attrs["error"]
    assert by_pay[19.0].state.name == "PRUNED" and sf.load("t/trial-7").steps < 64
    assert by_pay[first.params["env_kwargs.pay"]].user_attrs["name"] == "trial-0"
    assert sf.load("t/trial-0").steps > 32
    assert len(list(Path("t/finalists").glob("*/seed-*"))) == 2
    assert main(["train", "--config=t/best.toml", "--out=best", "--steps=16"]) == 0
    assert tables.read(Path("best/config.toml"))["env_kwargs"] == {"pay": 3.0}
    assert main([*command, "--trials=8", "--gamma=0.5"]) == 1
    assert "different search: its gamma is 0.99, not 0.5" in capsys.readouterr().err


@pytest.mark.slow
def test_two_machines_share_a_database_and_a_diverged_trial_fails_alone(capsys, monkeypatch):
    home = Path.cwd()
    url = f"sqlite:///{home / 'shared.db'}"
    command = [*TUNE, f"--storage={url}", "--fresh-seeds=0", "--env-kwargs", "extras={fee: 2}"]
    command += ["--steps=96"]
    study = optuna.create_study(storage=url, study_name="t", direction="maximize")
    for rate, tip in [(1e30, 9), (1e-3, 5), (1e-3, 3)]:
        study.enqueue_trial({"learning_rate": rate, "env_kwargs.extras.tip": tip})
    for machine, limit in [("one", "--trials=2"), ("two", "--budget=0.5s")]:
        (home / machine).mkdir()
        monkeypatch.chdir(home / machine)
        Path("space.toml").write_text(
            "learning_rate = [1e-3, 1e30]\nenv_kwargs.extras.tip = { low = 0, high = 9 }"
        )
        assert main([*command, limit]) == 0
    assert "2 finished, 0 pruned, 1 failed" in capsys.readouterr().out
    assert [trial.value for trial in study.trials] == [None, 1 + 2 + 5, 1 + 2 + 3]
    assert "diverged" in study.trials[0].user_attrs["error"]
    assert sf.load("../one/t/trial-0").steps < 96
    best = tables.read(Path("t/best.toml"))
    assert (best["num_envs"], best["env_kwargs"]) == (2, {"extras": {"fee": 2, "tip": 5}})


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("", "nothing to search"),
        ("gama = [0.9]", "Did you mean 'gamma'"),
        ("seed = [1, 2]", "seed cannot be searched"),
        ("gamma = 0.9", "entry gamma cannot work. It is one value"),
        ("gamma = []", "entry gamma cannot work. It needs at least one choice"),
        ("gamma = { low = 0.9, high = 1.5 }", "entry gamma = 1.5 cannot work"),
        ("gamma = { low = 0.9, high = 0.5 }", "low must be below high"),
        ("gamma = { low = 0, high = 1, log = true }", "low must be above 0"),
        ("gamma = { low = 0, high = 1, step = 0.3 }", "Steps of 0.3 do not lead"),
        ("gamma = { min = 0, max = 1 }", "A range has no setting 'min'"),
        ("batch_size = { low = 0.5, high = 4 }", "low must be a whole number"),
        ("activation = { low = 0, high = 1 }", "give it a list of choices"),
        ("critic_net_arch = [64, 64]", "critic_net_arch must be a list"),
        ("n_steps = [4, 8]", "entry n_steps is also given as a flag"),
        ("[env_kwargs]\nwage = [1]", "entry env_kwargs.wage = 1 cannot work"),
        ("[env_kwargs.extras]\ntip = [1]\nfee = 2", "entry env_kwargs.extras.fee cannot work"),
        ("[env_kwargs]\npay = [1, -2]", "entry env_kwargs.pay = -2 cannot work"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(space, message, capsys):
    Path("space.toml").write_text(space)
    assert main([*TUNE, "--trials=1"]) == 2 and message in capsys.readouterr().err
    assert not Path("t").exists()
