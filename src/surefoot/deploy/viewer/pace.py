"""`Pace`: holds a simulation to real time."""

import collections

_MOST_DEBT = 0.1
"""Seconds that are made up for after a hold-up. More would show as a burst of speed."""


class Pace:
    def __init__(self) -> None:
        self._due: float | None = None
        self._simulated = 0.0
        self._marks = collections.deque[tuple[float, float]]()
        """The real and the simulated time at each step of the last two seconds."""

    def wait(self, now: float, seconds: float) -> float:
        """How long to sleep after a step that simulated `seconds`."""
        self._due = max((now if self._due is None else self._due) + seconds, now - _MOST_DEBT)
        self._simulated += seconds
        self._marks.append((max(self._due, now), self._simulated))
        while len(self._marks) > 2 and self._marks[0][0] < now - 2:
            self._marks.popleft()
        return max(self._due - now, 0.0)

    @property
    def share(self) -> float:
        """Of real time, lately: 1 unless steps take too long."""
        if len(self._marks) < 2:
            return 1.0
        (start, first), (end, last) = self._marks[0], self._marks[-1]
        return min((last - first) / (end - start), 1.0) if end > start else 1.0
