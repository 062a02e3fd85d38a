"""The progress bar."""

import io
import math

import pytest
from rich.console import Console
from rich.text import Text

from surefoot.runs import progress

ODD = r"$\frac{cost_$ [bold]x[/oops]"
ROW = {"episode_return": 1234.56, "eval_return": 0.5, "success_rate": 0.25, "entropy": 7}
ROW |= {"info/[b]_error": 0.125, "info/reward/cost": 9, "reward_per_step": 2}


@pytest.fixture
def shown(monkeypatch):
    def shown(width, rows, terminal=True, seconds=(20, 40, 60)):
        """The last line that is drawn for these rows of 1,000 steps, which come at these times."""
        screen, now = io.StringIO(), 0
        options = {"force_terminal": terminal, "_environ": {"TERM": "xterm"}}
        console = Console(file=screen, width=width, get_time=lambda: now, **options)
        monkeypatch.setattr(progress, "Console", lambda **_: console)
        with progress.Display(visible=True) as display:
            bar = display.add(f"PPO on {ODD}\x1b[2J", 50_000, 100_000)
            for index, row in enumerate(rows):
                now = seconds[index]
                bar.show({"steps": 51_000 + 1000 * index, **row})
        assert "\x1b[2J" not in screen.getvalue()
        return Text.from_ansi(screen.getvalue()).plain.strip().splitlines()[-1].strip()

    return shown


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_what_matters_as_plain_text(shown, terminal):
    line = shown(200, [ROW] * 3, terminal).replace(", ", "  ")
    assert line.startswith(f"PPO on {ODD}")
    results = "return 1,234.6  eval 0.5  success 25%  [b]_error 0.125"
    assert line.endswith(f"{results}  50 steps/s  0:15:40 left")


def test_before_an_episode_has_ended_the_reward_is_shown(shown):
    unended = {"episode_return": math.nan, "reward_per_step": 2}
    assert shown(200, [unended] * 3).endswith("53% reward/step 2  50 steps/s  0:15:40 left")


def test_the_rate_leaves_out_a_wait_for_the_compiler_and_needs_no_frequent_rows(shown):
    rows = [{"compile_seconds": seconds} for seconds in (0, 900, 900)]
    assert shown(200, rows, seconds=(500, 1900, 2400)).endswith(" 2 steps/s  6:31:40 left")
