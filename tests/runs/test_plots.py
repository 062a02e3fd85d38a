"""Plots, the run's own curve, and the progress bar."""

import io
import itertools
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from reporters import RUN, agent, column, reporters, train
from rich.console import Console
from rich.text import Text
from small_agents import small
from stored_agents import RELEASES

import surefoot as sf
from surefoot.cli.main import main
from surefoot.runs import plots, progress

ODD = r"$\frac{cost_$ [bold]x[/oops]"


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


@pytest.fixture
def run(undrawn):
    """Its first episode has not ended."""
    env = reporters(lambda episode, t: {"reward/a": t, "reward/b": 2, ODD: 3}, length=99)
    return train(small("PPO", env), 24)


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
    import matplotlib

    config = run / "config.toml"
    config.write_text(config.read_text().replace('"Reporter"', "'_my$task$'"))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["plot", str(run), "--y", f"info/{ODD}", "entropy", "--out=a.svg"]) == 0
    words = set(ElementTree.parse("a.svg").getroot().itertext())
    assert {f"info/{ODD}", "PPO on _my$task$"} <= words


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
        monkeypatch.setattr(plots, "_draw", lambda *arguments: 1 / 0)
    with pytest.warns(sf.SurefootWarning, match="curve.png could not be drawn") as caught:
        train(agent(), 64, save_every=0, callback=callback)
    assert len(caught) == 1 and sf.load(RUN).steps == 64 and list(column("steps")) == [32, 64]
    assert not list(Path(RUN).glob(".*partial"))


def shown(monkeypatch, width, row, terminal=True):
    """The last line that the bar draws, with rows of 1,000 steps that come 20 s apart."""
    screen, now = io.StringIO(), [0]
    console = Console(file=screen, width=width, force_terminal=terminal, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "Console", lambda **options: console)
    monkeypatch.setattr(progress, "time", type("time", (), {"monotonic": lambda: now[0]}))
    with progress.Progress(f"PPO on {ODD}\x1b[2J", 50_000, 100_000, True) as bar:
        for steps in itertools.islice(itertools.count(51_000, 1000), 3):
            now[0] += 20
            bar.show({"steps": steps, **row})
    assert "\x1b[2J" not in screen.getvalue()
    return Text.from_ansi(screen.getvalue()).plain.strip().splitlines()[-1].strip()


ROW = {"episode_return": 1234.56, "eval_return": 0.5, "success_rate": 0.25, "entropy": 7}
ROW |= {"info/[b]_error": 0.125, "info/reward/cost": 9, "reward_per_step": 2}


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_what_matters_as_plain_text(monkeypatch, terminal):
    line = shown(monkeypatch, 200, ROW, terminal).replace(", ", "  ")
    assert line.startswith(f"PPO on {ODD}")
    results = "return 1,234.6  eval 0.5  success 25%  [b]_error 0.125"
    assert line.endswith(f"{results}  50 steps/s  0:15:40 left")


def test_a_narrow_terminal_keeps_the_result_and_the_time_left(monkeypatch):
    assert shown(monkeypatch, 36, ROW) == "53%  return 1,234.6  0:15:40 left"
    unended = {"episode_return": math.nan, "reward_per_step": 2}
    assert shown(monkeypatch, 46, unended) == "53%  reward/step 2  50 steps/s  0:15:40 left"
