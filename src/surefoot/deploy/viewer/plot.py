"""The reward and its terms as HTML: a row for each, with a line on its own scale, and its value."""

import html

import numpy as np

from surefoot.deploy.viewer.player import HISTORY_SECONDS, TOTAL, RewardHistory


def reward_plot(history: RewardHistory) -> str:
    times, *columns = history.columns()
    if not len(times):
        return ""
    ages = times[-1] - times
    rows = [_row(name, ages, values) for name, values in zip(history.names, columns, strict=True)]
    return (
        '<table class="plot"><tr><th class="name">Reward a step<th class="range">'
        f'<th>last {HISTORY_SECONDS} s<th class="value">last 1 s{"".join(rows)}</table>'
    )


def _row(name: str, ages: np.ndarray, values: np.ndarray) -> str:
    """The line is drawn in a unit square, whose scale always reaches to zero."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    span = (high - low) or 1
    across, down, zero = 1 - ages / HISTORY_SECONDS, (high - values) / span, high / span
    points = " ".join(f"{x:.3f},{y:.3f}" for x, y in zip(across, down, strict=True))
    kind, label = (
        ("total", name) if name == TOTAL else ("term", html.escape(name[len("reward/") :]))
    )
    return (
        f'<tr class="{kind}"><td class="name" title="{label}">{label}'
        f'<td class="range"><div><span>{_number(high)}</span><span>{_number(low)}</span></div>'
        '<td><svg viewBox="0 0 1 1" preserveAspectRatio="none">'
        f'<line x2="1" y1="{zero:.3f}" y2="{zero:.3f}"/><polyline points="{points}"/></svg>'
        f'<td class="value">{_number(values[ages < 0.99].mean())}'
    )


def _number(value: float) -> str:
    """Three digits, or two where zeros or an exponent take up the room."""
    return f"{value:z.3g}" if 0.1 <= abs(value) < 1000 else f"{value:z.2g}"
