"""Plots, and the run's own curve."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.figure
import pytest
from reporters import RUN, agent, column, reporters, train
from small_agents import small
from stored_agents import RELEASES

import surefoot as sf
from surefoot.cli.main import main

ODD = r"$\frac{cost_$ [bold]x[/oops]"


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its first episode has not ended."""
    env = reporters(lambda episode, t: {"reward/a": t, "reward/b": 2, ODD: 3}, length=99)
    return train(small("PPO", env), 24, tmp_path_factory.mktemp("run"))


def test_each_metric_gets_a_panel(run):
    figure = sf.plot(run, metric=["entropy", "info/reward*", "reward/a"])
    assert titles(figure) == ["entropy", "info/reward/a", "info/reward/b"]
    assert figure.axes[1].lines[0].get_ydata().tolist() == [4.5, 12.5, 20.5]


def test_a_wrong_name_lists_the_right_ones(run, capsys):
    assert main(["plot", str(run), "--y", "entropy", "speed"]) == 2
    said = capsys.readouterr().err
    assert "no metric 'speed'" in said and "info/reward/b" in said and "approx_kl" in said


def test_before_an_episode_has_ended_the_reward_is_drawn_under_its_own_name(run):
    figure = sf.plot(run)
    assert titles(figure) == ["Episode return", "Reward per step"]
    assert [axes.lines[0].get_ydata().tolist() for axes in figure.axes] == [[], [1, 1, 1]]


def test_names_are_plain_text_in_a_picture(run):
    config = shutil.copytree(run, Path("copy")) / "config.toml"
    config.write_text(config.read_text().replace('"Reporter"', "'_my$task$'"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["plot", "copy", "--y", f"info/{ODD}", "entropy", "--out=a.svg"]) == 0
    words = set(ElementTree.parse("a.svg").getroot().itertext())
    assert {f"info/{ODD}", "PPO on _my$task$"} <= words


def test_seeds_become_their_median_in_a_band_and_other_settings_a_line_of_their_own():
    for seed, (gamma, score) in enumerate([(0.9, 1), (0.9, 2), (0.9, 9), (0.5, 4)]):
        (folder := Path("runs", str(seed))).mkdir(parents=True)
        settings = f'algorithm = "ppo"\ntask = "A"\nenv_seed = {seed}\ngamma = {gamma}'
        (folder / "config.toml").write_text(settings)
        (folder / "metrics.csv").write_text(f"steps,seconds,episode_return\n1,1,0\n2,2,{score}\n")
    (axes,) = sf.plot("runs").axes
    drawn = {line.get_label(): line.get_ydata().tolist() for line in axes.lines}
    assert drawn == {"PPO on A, gamma=0.9 (3 seeds)": [0, 2], "PPO on A, gamma=0.5": [0, 4]}
    (band,) = axes.collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 2} == {1, 9}


def test_a_released_run_is_plotted_beside_one_with_later_metrics(run):
    shutil.copytree(RELEASES / "f70b393/files/run", "old")
    figure = sf.plot(["old", run], metric=["episode_return", "reward_per_step"])
    drawn = [[line.get_ydata().tolist() for line in axes.lines] for axes in figure.axes]
    assert drawn == [[[7.735762], []], [[], [1, 1, 1]]]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["in the way", "cannot be drawn"])
def test_a_curve_that_fails_is_one_warning(fault, monkeypatch):
    def callback(metrics):
        if fault == "in the way":
            (RUN / "curve.png").mkdir(exist_ok=True)

    if fault == "cannot be drawn":
        monkeypatch.setattr(matplotlib.figure.Figure, "add_subplot", lambda *_, **__: 1 / 0)
    with pytest.warns(sf.SurefootWarning, match="curve.png could not be drawn") as caught:
        train(agent(), 64, save_every=0, callback=callback)
    assert len(caught) == 1 and sf.load(RUN).steps == 64 and list(column("steps")) == [32, 64]
    assert not list(Path(RUN).glob(".*partial"))
