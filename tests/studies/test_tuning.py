"""`surefoot tune`: its space, and its searches."""

import errno
import functools
import itertools
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import threading
import tomllib
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import steady
from fragile import OWN
from optuna.storages.journal import JournalFileBackend, JournalStorage

import surefoot as sf
from surefoot.checkpoints import file as checkpoint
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


class HeldWorker(ThreadWorker):
    """Trains only once `wait` has chosen it, so that a test decides the order in which jobs end."""

    held, running = [], None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.receive, self.send = self._receive, self._send

    def _send(self, message):
        if callable(message):
            self.held.append((self, message))
        else:
            self.connection.send(message)

    def _receive(self):
        message = self.connection.recv()
        if message[0] != "row":
            HeldWorker.running = None
        return message

    @classmethod
    def wait(cls, choice, connections, timeout):
        if cls.running is None:
            cls.running, job = cls.held.pop(choice)
            cls.running.connection.send(job)
        return [cls.running.connection]


def _make_quick(patch):
    patch.setattr(seeds, "Worker", ThreadWorker)
    patch.setattr(plots, "overview", lambda run, out: None)
    patch.setitem(sys.modules, "tensorboard", None)


@pytest.fixture(autouse=True)
def _quick_trials(monkeypatch):
    _make_quick(monkeypatch)


def read_toml(path):
    return tomllib.loads(Path(path).read_text())


def killed(argv):
    """Run a command until its task kills it. Its output ends only once its workers are gone too."""
    Path("kill").touch()
    command = [sys.executable, "-m", "surefoot", *argv, "--save-every=0"]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == -9


def study_in(out):
    """As Optuna's own tools read it."""
    storage = JournalStorage(JournalFileBackend(f"{out}/study.log"))
    return optuna.load_study(study_name=None, storage=storage)


def history(out):
    trials = [
        (x.params, x.state.name, x.value, x.intermediate_values) for x in study_in(out).trials
    ]
    return trials, read_toml(f"{out}/best.toml")


def search(out, trials=12):
    Path("space.toml").write_text("gamma = { low = 0.1, high = 0.9 }")
    last = ["--metric=discount", "--finalists=2", "--fresh-seeds=1", "--eval-episodes=1"]
    return [*TUNE, *last, f"--trials={trials}", f"--out={out}", "--quiet"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Long enough to prune, and to draw from what it has learnt."""
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        _make_quick(patch)
        patch.chdir(folder)
        assert main(search("t")) == 0
    return folder / "t"


@pytest.mark.slow
def test_a_search_prunes_those_behind_the_median_and_writes_the_best(unbroken):
    trials, best = history(unbroken)
    gammas, finished = [params["gamma"] for params, *_ in trials], []
    for gamma, (_, state, value, _) in zip(gammas, trials, strict=True):
        is_behind = len(finished) >= 5 and gamma < statistics.median(finished)
        assert (state, value) == ("PRUNED" if is_behind else "COMPLETE", pytest.approx(gamma))
        finished += [] if is_behind else [gamma]
    assert len(set(gammas)) == 12 and len(finished) < 12 and best["gamma"] == max(gammas)
    pruned = next(n for n, gamma in enumerate(gammas) if gamma not in finished)
    assert sf.load(unbroken / f"trial-{pruned}").steps < 64
    assert len(list(unbroken.glob("finalists/*/seed-*"))) == 2


@pytest.mark.slow
def test_a_search_that_is_killed_and_then_extended_is_the_unbroken_one(unbroken, capsys):
    assert main(search("t", 6)) == 0
    killed(search("t"))
    assert main(search("t")) == 0
    assert history("t") == history(unbroken)
    assert main([*search("t"), "--gae-lambda=0.5"]) == 1
    assert "different search: its gae_lambda is 0.95, not 0.5" in capsys.readouterr().err


def cut(data, words, more=b""):
    """Within the last line that has these words."""
    return data[: data.rindex(words) + 3] + more


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("study.log", lambda x: x[:-1]),
        ("study.log", lambda x: cut(x, b"param_name")),
        ("study.log", lambda x: cut(x, b'"state":2', bytes(500))),  # as a trial is pruned
        ("study.log", lambda x: cut(x, b"searcher", x[: x.index(b"\n") + 1] * 2)),
        ("study.log", lambda x: b""),
        ("best.toml", lambda x: bytes(len(x))),
    ],
)
def test_a_search_with_a_damaged_file_and_a_stale_lock_is_the_unbroken_one(file, damage, unbroken):
    shutil.copytree(unbroken, "t")
    Path("t/study.log.lock").touch()
    Path("t", file).write_bytes(damage(Path("t", file).read_bytes()))
    assert main(search("t")) == 0
    assert history("t") == history(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["config.toml", "checkpoint.safetensors"])
def test_a_damaged_finalist_is_named_and_trains_again_once_removed(file, unbroken, capsys):
    shutil.copytree(unbroken, "t")
    damaged = next(Path("t").glob(f"finalists/*/*/{file}"))
    damaged.write_bytes(bytes(99))
    assert main(search("t")) == 1 and f"If {damaged.parent} is damaged" in capsys.readouterr().err
    shutil.rmtree(damaged.parent)
    assert main(search("t")) == 0 and history("t") == history(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("writer", [(checkpoint, "save_file"), (JournalFileBackend, "append_logs")])
def test_a_full_disk_stops_a_search_and_fails_no_trial(writer, unbroken, monkeypatch, capsys):
    calls, write = itertools.count(), getattr(*writer)

    def fill_up(*arguments):
        if next(calls) >= 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(*writer, fill_up)
        assert main(search("t", 3)) == 1 and "No space left" in capsys.readouterr().err
    assert main(search("t", 3)) == 0
    assert history("t")[0] == history(unbroken)[0][:3]


@pytest.mark.slow
def test_the_order_in_which_two_jobs_end_makes_no_difference(unbroken, monkeypatch):
    for out, first_to_end in [("one", 0), ("two", -1)]:
        shutil.copytree(unbroken, out)
        monkeypatch.setattr(seeds, "Worker", HeldWorker)
        monkeypatch.setattr(seeds, "wait", functools.partial(HeldWorker.wait, first_to_end))
        assert main([*search(out, 17), "--jobs=2", "--fresh-seeds=0"]) == 0
    assert history("one") == history("two") and len(history("one")[0]) == 17


@pytest.mark.slow
def test_two_machines_share_a_database_and_a_trial_that_breaks_fails_alone(capsys, monkeypatch):
    home = Path.cwd()
    url = f"sqlite:///{home / 'shared.db'}"
    command = [*TUNE, f"--storage={url}", "--fresh-seeds=0", "--env-kwargs", "extras={fee: 2}"]
    command += ["--metric=discount", "--minimize"]
    study = optuna.create_study(storage=url, study_name="t", direction="minimize")
    for gamma, tip in [(0.1, -3.5), (0.5, 5), (0.9, 3)]:
        study.enqueue_trial({"gamma": gamma, "env_kwargs.extras.tip": tip})
    for machine, trials in [("one", 2), ("two", 3)]:
        (home / machine).mkdir()
        monkeypatch.chdir(home / machine)
        space = "gamma = [0.1, 0.5, 0.9]\nenv_kwargs.extras.tip = { low = -3.5, high = 9 }"
        Path("space.toml").write_text(space)
        assert main([*command, f"--trials={trials}"]) == 0
    assert "2 finished, 0 pruned, 1 failed" in capsys.readouterr().out
    assert [trial.value for trial in study.trials] == [None, 0.5, 0.9]
    assert "it blew up" in study.trials[0].user_attrs["error"]
    best = read_toml("t/best.toml")
    assert (best["num_envs"], best["env_kwargs"]) == (2, {"extras": {"fee": 2, "tip": 5}})


def scores_of_each_choice(space, *words):
    """The metric of a trial for each choice of a space that has one entry."""
    Path("space.toml").write_text(space)
    name, choices = space.split(" = ")[0], json.loads(space.split(" = ")[1])
    Path("my study").mkdir()
    storage = JournalStorage(JournalFileBackend("my study/study.log"))
    direction = "minimize" if "--minimize" in words else "maximize"
    study = optuna.create_study(storage=storage, study_name="surefoot", direction=direction)
    for choice in choices:
        study.enqueue_trial({name: choice})
    assert main([*words, "--out=my study", f"--trials={len(choices)}", "--fresh-seeds=0"]) == 0
    return [trial.value for trial in study_in("my study").trials]


STEPS = [
    "tune",
    f"{steady.__file__}:Fixed",
    f"{steady.__file__}:Toll",
    *OWN[2:],
    "--space=space.toml",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "flags", "scores"),
    [
        ("max_episode_steps = [2, 50]", [], [-6, -6]),
        ("max_episode_steps = [2, 50]", ["--max-episode-steps=3"], [-3, -3]),
        ("action_repeat = [1, 4]", [], [-6, -6]),
        ("env_kwargs.toll = [0, 9]", ["--env-kwargs", "toll=2"], [-12, -12]),
        ("env_kwargs.toll = [0, 9]", ["--metric=toll"], [1, 1]),
    ],
)
def test_every_trial_is_scored_in_one_world(space, flags, scores, capsys):
    assert scores_of_each_choice(space, *STEPS, "--eval-every=32", *flags) == scores
    assert "--config 'my study/best.toml'" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("default::surefoot.SurefootWarning")
@pytest.mark.parametrize(
    ("flags", "sound"), [([], -6), (["--metric=eval_length", "--minimize"], 6)]
)
def test_a_policy_that_diverges_never_wins(flags, sound):
    scores = scores_of_each_choice("gamma = [0.0, 0.9]", *STEPS, "--eval-every=32", *flags)
    assert scores == [None, sound] and read_toml("my study/best.toml")["gamma"] == 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("default::surefoot.SurefootWarning")
def test_a_trial_whose_weights_have_blown_up_fails():
    flags = *TUNE, "--steps=96", "--no-center-values"  # which alone solves this env
    assert scores_of_each_choice("learning_rate = [1e30, 1e-3]", *flags) == [None, 1]


@pytest.mark.slow
def test_a_search_whose_world_was_edited_is_refused(capsys):
    Path("space.toml").write_text("gamma = [0.5, 0.9]")
    command = [*STEPS[:2], "toll.py:Toll", *STEPS[3:], "--out=t", "--fresh-seeds=0"]
    steady.write("toll.py")
    assert main([*command, "--trials=1", "--eval-every=64"]) == 0
    steady.write("toll.py", factor=100)
    assert main([*command, "--trials=2", "--eval-every=64"]) == 1
    assert "different search: its world differs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("space", "flags", "message"),
    [
        ("env_kwargs.size = [1, 2]", [], "All are scored in one world, but it sees"),
        ("env_kwargs.toll = [1, 2]", ["--metric=episode_return"], "is measured in training"),
        ("desired_kl = [0.1, 0.2]", [], "desired_kl has no effect"),
    ],
)
def test_a_space_that_cannot_be_judged_is_refused(space, flags, message, capsys):
    Path("space.toml").write_text(space)
    assert main([*STEPS, "--trials=1", *flags]) == 2 and message in capsys.readouterr().err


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
