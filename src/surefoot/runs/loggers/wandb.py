"""A run on Weights & Biases."""

import secrets
from collections.abc import Mapping
from pathlib import Path

from surefoot.core.errors import ConfigError, require
from surefoot.core.files import replacing
from surefoot.core.tree import Tree
from surefoot.runs.loggers.logger import Logger

_ID = "wandb-id.txt"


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
        if not (folder / _ID).exists():
            with replacing(folder / _ID) as new:
                new.write_text(f"{self._options.get('id') or secrets.token_hex(8)}\n", "utf-8")
        options = {
            "id": (folder / _ID).read_text("utf-8-sig").strip(),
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

    def close(self) -> None:
        self._run.finish()
