"""The file that holds a study, which a kill or a full disk may leave with half a line."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.storages.journal import JournalFileBackend

from surefoot.core.errors import notify
from surefoot.core.files import replacing


class Journal(JournalFileBackend):
    """Optuna's log, cut back to its sound lines, under a lock that dies with its process.

    Each line builds on those before it, so none after a damaged one can be used. A search gets
    back what they said from its seed and its trials' folders.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writing = FileLock(path.with_name(f".{path.name}.lock"))
        super().__init__(str(path), self._writing)  # type: ignore[arg-type]
        with self._writing:
            self._cut_back()

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._writing:
            with open(self._path, "rb") as file:
                file.seek(max(0, self._path.stat().st_size - 1))
                is_torn = file.read() not in (b"", b"\n")  # by another process of this search
            if is_torn:
                self._cut_back()
            super().append_logs(logs)

    def _cut_back(self) -> None:
        lines = self._path.read_bytes().splitlines(keepends=True)
        sound = list(itertools.takewhile(_is_sound, lines))
        if len(lines) > len(sound) + 1:
            with replacing(copy := self._path.with_suffix(".damaged.log")) as new:
                new.write_bytes(b"".join(lines))
            notify(f"line {len(sound) + 1} of {self._path} is damaged. It is kept as {copy.name}.")
        if len(lines) > len(sound):
            os.truncate(self._path, sum(map(len, sound)))


def _is_sound(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line.decode()), dict) and line.endswith(b"\n")
    except ValueError:
        return False
