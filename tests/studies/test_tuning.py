"""`surefoot tune`: its space, and its searches."""

import multiprocessing
import subprocess
import sys
import threading
import tomllib
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
from fragile import OWN
from optuna.storages.journal import JournalFileBackend, JournalStorage

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs import plots
from surefoot.studies import seeds

TUNE = ["tune", *OWN, "--space=space.toml", "--out=t", "--seed=0", "--eval-every=16"]


class ThreadWorker:
    """Stands in for a worker process, which would spend most of its time importing PyTorch."""

    def __init__(self, environment, import_path):
        self.connection, theirs = multiprocessing.Pipe()
        self.send, self.receive = self.connection.send, self.connection.recv
        parent = SimpleNamespace(
            send=lambda kind, value=None: theirs.send((kind, value)), receive=theirs.recv
        )
        self._thread = threading.Thread(
            target=lambda: [function(parent) for function in iter(theirs.recv, None)], daemon=True
        )
        self._thread.start()

    def dismiss(self):
        self.send(None)

    def close(self, seconds):
        self._thread.join(seconds)


@pytest.fixture(autouse=True)
def _quick_trials(monkeypatch):
    monkeypatch.setattr(seeds, "Worker", ThreadWorker)
    monkeypatch.setattr(plots, "overview", lambda run, out: None)


def read_toml(path):
    return tomllib.loads(Path(path).read_text())


def killed(argv):
    """Run a command until its task kills it. Its output ends only once its workers are gone too."""
    Path("kill").touch()
    command = [sys.executable, "-m", "surefoot", *argv, "--save-every=0"]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == -9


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
    assert read_toml("best/config.toml")["env_kwargs"] == {"pay": 3.0}
    assert main([*command, "--trials=8", "--gamma=0.5"]) == 1
    assert "different search: its gamma is 0.99, not 0.5" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("default::surefoot.SurefootWarning")  # of the diverged trial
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
    best = read_toml("t/best.toml")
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
        ("gamma = { low = 0.9, high = 0.5 }", "entry gamma cannot work. `low <= high` must hold"),
        (
            "gamma = { low = 0, high = 1, log = true }",
            "entry gamma cannot work. `low > 0` must hold",
        ),
        ("gamma = { low = 0, high = 1, step = 0.3 }", "Steps of 0.3 do not lead"),
        ("n_epochs = { low = 1, high = 3, step = 0 }", "entry n_epochs cannot work. `step > 0`"),
        ("env_kwargs.pay = { low = nan, high = 1.0 }", "entry env_kwargs.pay cannot work"),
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
