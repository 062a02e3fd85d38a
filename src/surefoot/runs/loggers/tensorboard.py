"""Events for TensorBoard, in the run folder."""

import tempfile
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

from surefoot.core.errors import require
from surefoot.core.tree import Tree
from surefoot.deploy.video import to_gif
from surefoot.runs import tables
from surefoot.runs.loggers.logger import Logger


class TensorBoardLogger(Logger):
    """Writes the metrics as scalars, the settings as text, and the video as a moving image.

    Every run has one if `tensorboard` is installed. Pass your own to ask for a `video`.
    """

    def __init__(self, *, video: bool = False) -> None:
        self.wants_video = video

    def start(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> None:
        self._events = require("tensorboard.compat.proto.event_pb2", "tensorboard")
        from tensorboard.plugins.text.summary_v2 import text_pb
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(folder))
        # This tells TensorBoard to forget the steps that are about to be repeated.
        restart = self._events.SessionLog(status=self._events.SessionLog.START)
        self._add(steps + 1, session_log=restart)
        as_code = textwrap.indent(tables.dumps(settings), "    ")  # it is read as Markdown
        self._add(steps + 1, summary=text_pb("settings", as_code))

    def log(self, row: Mapping[str, float]) -> None:
        values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "steps"]
        self._add(int(row["steps"]), summary={"value": values})

    def video(self, path: Path, steps: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            gif = path if path.suffix.lower() == ".gif" else to_gif(path, Path(scratch, "video"))
            image = {"encoded_image_string": gif.read_bytes()}
        self._add(steps, summary={"value": [{"tag": "video", "image": image}]})

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, steps: int, **content: object) -> None:
        self._writer.add_event(self._events.Event(step=steps, wall_time=time.time(), **content))
