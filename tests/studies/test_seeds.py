"""`--seeds` and `train_seeds`, which train in processes of their own."""

from pathlib import Path

import pytest
from fragile import OWN
from helpers import assert_same, weights

import surefoot as sf
from surefoot.cli.main import main
from surefoot.studies.seeds import read_seeds


@pytest.mark.slow
def test_seeds_outlast_ctrl_c_and_a_crash_and_equal_single_runs(capsys):
    command = ["train", *OWN, "--seeds", "0-1", "5"]
    Path("interrupt").touch()
    assert main(command) == 130 and "stopped and saved" in capsys.readouterr().err
    (stopped,) = Path("runs").glob("*/*")
    assert stopped.name == "seed-0" and sf.load(stopped).steps == 48

    Path("crash-1").touch()
    assert main([*command, "--jobs=2"]) == 1
    said = capsys.readouterr().err
    assert "1 of 3 seeds failed (seed 1). The first: its process ended with code 3" in said
    assert sf.load(stopped.with_name("seed-5")).steps == 64
    assert main(["train", *OWN, "--seed=0", "--out=alone"]) == 0
    assert_same(weights(sf.load(stopped)), weights(sf.load("alone")))


@pytest.mark.slow
def test_a_script_that_its_own_runs_import_is_refused_once_for_all_seeds(capsys):
    config = {"algorithm": "ppo", "task": "unguarded.py:make"}
    script = f"import surefoot as sf\ndef make(): ...\nsf.train_seeds({config}, [0])"
    Path("unguarded.py").write_text(script)
    with pytest.raises(sf.ConfigError, match="if __name__"):
        sf.train_seeds(config, range(3))
    assert "seed 1" not in capsys.readouterr().err and not Path("runs").exists()


def test_the_same_command_finds_the_folder_that_release_2774f38_named(capsys):
    Path("runs").mkdir()
    Path("runs/ppo-CartPole-v1-seeds-2f27d8bb").touch()  # a file, so that nothing trains
    assert main(["train", "ppo", "CartPole-v1", "--seeds", "0-1"]) == 1
    assert "seeds-2f27d8bb is a file" in capsys.readouterr().err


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
