"""Where a run's rows go beside `metrics.csv`: TensorBoard, W&B and a user's own loggers."""

import contextlib
import copy
import importlib.util
import re
import secrets
import tempfile
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from surefoot.core.errors import ConfigError, brief, require, warn_once
from surefoot.core.files import replacing
from surefoot.core.tree import Tree
from surefoot.deploy.video import to_gif
from surefoot.runs import config

_WANDB_ID = "wandb-id.txt"


class Logger:
    """Is told how a run goes. Override what you need: any object with a `log` method will do.

    Under `torchrun`, only rank 0's loggers are called. An exception in one becomes a warning.
    """

    wants_video = False
    """Have the final policy filmed, once the run has reached its steps."""

    def start(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> None:
        """Training starts, or resumes from `steps`. Rows after that step will come again."""

    def log(self, row: Mapping[str, float]) -> None:
        """A row of `metrics.csv`, less the metrics that have no value in it."""

    def video(self, path: Path, steps: int) -> None:
        """The newest video in the run folder, once the run has reached its steps."""

    def flush(self) -> None:
        """A checkpoint is about to be saved, so the rows so far will not come again."""

    def cut_short(self, error: BaseException) -> None:
        """An error, Ctrl-C or SIGTERM is ending the run. `close` comes next."""

    def close(self) -> None:
        """Training has stopped, for whatever reason."""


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
        as_code = textwrap.indent(config.dumps(settings), "    ")  # it is read as Markdown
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


class WandbLogger(Logger):
    """Sends the settings, the metrics and a video. A resumed run continues the same W&B run.

    Args:
        project: The W&B project, or `entity/project`.
        video: Film the final policy.
        options: More arguments for `wandb.init`, such as `group`, `tags` or `mode="offline"`.
    """

    def __init__(self, project: str, *, video: bool = True, **options: object) -> None:
        if not isinstance(project, str) or not project.rpartition("/")[2].strip():
            raise ConfigError(f"Name the W&B project, as in --wandb my-robot, not {project!r}.")
        entity, _, project = project.rpartition("/")
        self._options = {"entity": entity or None, "project": project, **options}
        self._wandb, self.wants_video = require("wandb", "wandb"), video

    def start(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> None:
        file, self._exit_code = folder / _WANDB_ID, 0
        if not (file.exists() and re.fullmatch(rb"[^\0\s]+\s*", file.read_bytes())):
            with replacing(file) as new:
                new.write_text(f"{self._options.get('id') or secrets.token_hex(8)}\n", "utf-8")
        options = {
            "id": file.read_text("utf-8-sig").strip(),
            "name": "/".join(folder.resolve().parts[-2:]),
            "dir": folder,
            "resume": "allow",
            "reinit": "create_new",  # a run of the user's own may be open in this process
        }
        self._run = self._wandb.init(**options | self._options)
        self._run.config.update(dict(settings), allow_val_change=True)
        self._next_step = self._run.step

    def log(self, row: Mapping[str, float]) -> None:
        # After a kill, W&B already has some of the rows that come again, and they are the same.
        if row["steps"] >= self._next_step:
            self._run.log(dict(row), step=int(row["steps"]), commit=True)

    def video(self, path: Path, steps: int) -> None:
        film = self._wandb.Video(str(path), format=path.suffix[1:].lower())
        self._run.log({"video": film, "steps": steps})

    def cut_short(self, error: BaseException) -> None:
        self._exit_code = 1 if isinstance(error, Exception) else 255  # W&B's failed, and killed

    def close(self) -> None:
        self._run.finish(exit_code=self._exit_code)


class LoggerGroup:
    """A run's loggers as one. Each gets its own copy of what it is told, and none can end the run.

    TensorBoard is among them whenever it is installed.
    """

    def __init__(self, loggers: Iterable[Logger]) -> None:
        if isinstance(loggers, str) or not isinstance(loggers, Iterable):
            raise ConfigError(f"loggers takes a list, as in loggers=[MyLogger()], not {loggers!r}.")
        self._loggers = list(loggers)
        for logger in self._loggers:
            if isinstance(logger, type) or not callable(getattr(logger, "log", None)):
                raise ConfigError(
                    f"{logger!r} is no logger. Pass an object with a method log(row), such as an "
                    "instance of a subclass of surefoot.Logger."
                )
        has_tensorboard = any(isinstance(logger, TensorBoardLogger) for logger in self._loggers)
        if importlib.util.find_spec("tensorboard") and not has_tensorboard:
            self._loggers.insert(0, TensorBoardLogger())
        self._first_errors: dict[tuple[int, str], str] = {}

    def wants_video(self) -> bool:
        return any(getattr(logger, "wants_video", False) for logger in self._loggers)

    @contextlib.contextmanager
    def session(self, folder: Path, settings: Mapping[str, Tree], steps: int) -> Iterator[None]:
        """Start the loggers, tell them of an exception that ends the block, and close them."""
        self.call("start", folder, settings, steps)
        try:
            yield
        except BaseException as error:
            self.call("cut_short", error)
            raise
        finally:
            self.call("close")

    def call(self, method: str, *arguments: object) -> None:
        for logger in [logger for logger in self._loggers if hasattr(logger, method)]:
            own = [copy.deepcopy(x) if isinstance(x, Mapping) else x for x in arguments]
            try:
                getattr(logger, method)(*own)
            except Exception as error:
                if method == "start":
                    self._loggers = [other for other in self._loggers if other is not logger]
                # A later error's text may differ, as by a time or an address, and is no news.
                cause = self._first_errors.setdefault((id(logger), method), brief(error))
                outcome = " without it" if method == "start" else ""
                warn_once(
                    self,
                    f"{type(logger).__name__}.{method} failed ({cause}). The run goes on{outcome}, "
                    "and its folder has all the metrics.",
                )
