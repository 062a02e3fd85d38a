"""Whatever is done to a run's files, it reads them rightly, or refuses and leaves them alone."""

import dataclasses
import shutil
from pathlib import Path

import pytest
from small_agents import small

import surefoot as sf
from surefoot.checkpoints import file as checkpoint
from surefoot.cli.main import main
from surefoot.runs.metrics import read_metrics

RUN = Path("run")
CONFIG, LATEST, BEST = (
    RUN / x for x in ("config.toml", "checkpoint.safetensors", "best.safetensors")
)


pytestmark = pytest.mark.usefixtures("undrawn")


def train(out=RUN, seed=0, env_seed=0, g=10.0, callback=None, steps=32, **settings):
    env = sf.make("Pendulum-v1", 4, seed=env_seed, env_kwargs={"g": g}, max_episode_steps=4)
    agent = small("PPO", env, seed=seed, **settings)
    sf.train(agent, steps, out, progress=False, callback=callback and (lambda _: callback(agent)))


def resume():
    return main(["resume", str(RUN), "--steps=64", "--quiet"])


def assert_refused(message, capsys):
    before = {file.name: file.read_bytes() for file in RUN.iterdir()}
    assert resume() != 0 and message in capsys.readouterr().err
    assert {file.name: file.read_bytes() for file in RUN.iterdir()} == before


def edit(old, new):
    assert old in CONFIG.read_text()
    CONFIG.write_text(CONFIG.read_text().replace(old, new))


@pytest.mark.parametrize("file", [LATEST, BEST], ids=lambda file: file.stem)
@pytest.mark.parametrize("other", [{"seed": 1}, {"env_seed": 1}, {"gamma": 0.5}, {"g": 3.0}])
def test_another_runs_file_is_refused(file, other, capsys):
    train()
    train("other", **other)
    shutil.copy(Path("other", file.name), file)
    assert_refused(f"{file} is not of the run that config.toml describes", capsys)


def test_another_runs_file_of_the_first_release_is_refused(capsys):
    train()
    train("other", gamma=0.5)
    checkpoint.write(LATEST, checkpoint.read("other/checkpoint.safetensors") | {"run": None})
    assert_refused("gamma is 0.5, not 0.99", capsys)
    assert main(["eval", str(RUN)]) != 0 and "not of the run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: edit("gamma = 0.99", "gamma = 0.9"), "If config.toml was edited"),
        (lambda: edit("n_epochs = 2\n", ""), "n_epochs is 2, not"),
        (lambda: edit("\nseed = 0\n", "\n"), "seed is 0, not"),
        (lambda: edit('task = "Pendulum-v1"\n', ""), "has no task"),
        (lambda: edit("gamma =", "gamma:"), "not valid TOML"),
        (lambda: CONFIG.unlink(), "no config.toml"),
        (lambda: LATEST.unlink(), "has lost its checkpoint"),
        (lambda: LATEST.write_bytes(LATEST.read_bytes().replace(b"\n", b"\r\n")), "damaged"),
        (lambda: BEST.write_bytes(b""), "Or remove it"),
        (lambda: shutil.copy(LATEST, BEST), "has no score"),
    ],
)
def test_a_harmful_change_is_refused_with_its_cause(change, message, capsys):
    train()
    change()
    assert_refused(message, capsys)


def test_harmless_changes_are_read_rightly():
    train()
    edit("n_steps = 8", 'n-steps = "8"  # a note')
    edit("steps = 32", "steps = 0.064k")
    edit("compile = false", 'compile = "auto"')
    CONFIG.write_text(CONFIG.read_text(), "utf-8-sig", newline="\r\n")
    BEST.unlink()
    (RUN / ".notes").touch()
    assert main(["resume", str(RUN), "--quiet"]) == 0
    assert sf.load(RUN).steps == sf.load(BEST).steps == 64
    assert (RUN / ".notes").exists()


def test_another_runs_metrics_file_gives_way_to_the_runs_own_rows():
    train()
    train("other", env_seed=1)
    own = (RUN / "metrics.csv").read_text()
    shutil.copy("other/metrics.csv", RUN)
    assert resume() == 0 and (RUN / "metrics.csv").read_text().startswith(own)


@pytest.mark.parametrize("change", [CONFIG.unlink, lambda: RUN.rename("moved")])
def test_a_run_whose_settings_or_folder_are_taken_away_as_it_trains_resumes(change):
    train(callback=lambda agent: change() and None)
    assert resume() == 0 and sf.load(RUN).steps == 64
    assert [row["steps"] for row in read_metrics(RUN)] == [32, 64]


def test_training_a_finished_run_again_keeps_its_settings():
    train(steps=20)
    before = CONFIG.read_text()
    train(steps=20)
    assert CONFIG.read_text() == before


def test_a_folder_is_not_saved_over():
    train()
    with pytest.raises(sf.CheckpointError, match="is a folder"):
        sf.load(RUN).save(RUN)


def test_a_run_whose_callback_replaces_its_config_resumes():
    def anneal(agent):
        agent.config = dataclasses.replace(agent.config, ent_coef=0.5)

    train(callback=anneal)
    train(callback=anneal, steps=64)
    assert sf.load(RUN).steps == 64
