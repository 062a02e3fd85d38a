"""`metrics.csv`, and the same rows as TensorBoard events."""

import csv
import importlib.util
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from surefoot.core.errors import CheckpointError
from surefoot.core.files import replacing


def read_rows(path: Path) -> Iterator[dict[str, float]]:
    """The rows of a metrics file. A last line that a kill cut short is left out."""
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(line for line in file if line.endswith("\n")):
                yield {key: float(value or "nan") for key, value in row.items()}
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Mend it or remove it.") from error


class MetricsLog:
    """Appends rows. Opening it drops the rows after `steps`, which the run is about to repeat."""

    def __init__(self, path: Path, steps: int) -> None:
        self._path = path
        self._columns = ["steps", "seconds", "episode_return"]
        if path.exists():
            self._columns = list(next(read_rows(path), self._columns))
        self._rewrite(row for row in self._stored() if row["steps"] <= steps)
        self._events = _open_events(path.parent, steps)

    def append(self, row: Mapping[str, float]) -> None:
        if added := [key for key in row if key not in self._columns]:
            self._columns += added
            self._file.close()
            self._rewrite(self._stored())
        self._file.write(self._line(row))
        self._file.flush()
        if self._events is not None:
            _add_event(self._events, row)

    def sync(self) -> None:
        """Put the rows on disk. Done before each checkpoint, so none that it covers is lost."""
        os.fsync(self._file.fileno())
        if self._events is not None:
            self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
        self._file.close()

    def _stored(self) -> Iterable[dict[str, float]]:
        return read_rows(self._path) if self._path.exists() else ()

    def _rewrite(self, rows: Iterable[Mapping[str, float]]) -> None:
        with replacing(self._path) as new, open(new, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerow(self._columns)
            file.writelines(map(self._line, rows))
        self._file = open(self._path, "a", newline="", encoding="utf-8")  # noqa: SIM115

    def _line(self, row: Mapping[str, float]) -> str:
        values = (float(row.get(key, math.nan)) for key in self._columns)
        return ",".join(f"{x:.0f}" if x.is_integer() else f"{x:.7g}" for x in values) + "\n"


def _open_events(folder: Path, steps: int) -> Any:
    if importlib.util.find_spec("tensorboard") is None:
        return None
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder))
    # This tells TensorBoard to forget the steps that are about to be repeated.
    writer.add_event(Event(step=steps + 1, session_log=SessionLog(status=SessionLog.START)))
    return writer


def _add_event(writer: Any, row: Mapping[str, float]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event

    event = Event(step=int(row["steps"]), wall_time=time.time())
    for key, value in row.items():
        if key != "steps" and not math.isnan(value):
            event.summary.value.add(tag=key, simple_value=value)
    writer.add_event(event)
