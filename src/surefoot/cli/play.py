"""`surefoot play`: the viewer, with the newest weights of a run."""

import contextlib
import time
from typing import Any

from surefoot.agents.agent import Agent
from surefoot.cli.opening import env_to_play, open_policy, policy_file, settings_in
from surefoot.core import spaces
from surefoot.core.errors import CheckpointError, SurefootError, notify, require, warn
from surefoot.core.files import as_path
from surefoot.deploy.viewer.play import play


def play_run(
    run: str,
    best: bool,
    imports: list[str],
    engine: str,
    env_kwargs: list[str],
    randomize: bool | None,
    **serving: Any,
) -> None:
    require("viser", "play")  # before the slow part
    follower = Follower(run, best, imports)
    with env_to_play(follower.settings, 1, engine, env_kwargs, randomize) as env:
        play(follower.agent, env, title=f"{run} ({env.name})", newer=follower.newer, **serving)


class Follower:
    """The agent of a run folder or a checkpoint, and each that is saved in its place."""

    def __init__(self, run: str, best: bool, imports: list[str]) -> None:
        self._which, self._file = (run, best, imports), policy_file(run, best)
        if as_path(run).is_dir() and not self._file.exists():
            settings_in(as_path(run))  # which refuses a folder that is no run's
            notify(f"waiting for the run to save {self._file}. If it has stopped, resume it.")
            while not self._file.exists():
                time.sleep(0.2)
        self._seen = self._version()
        self.agent, self.settings = open_policy(*self._which)

    def newer(self) -> Agent | None:
        if (version := self._version()) in (self._seen, None):
            return None
        self._seen = version
        try:
            agent, _ = open_policy(*self._which)
            for kind in ("observation_space", "action_space"):
                if not spaces.same(getattr(agent, kind), getattr(self.agent, kind)):
                    raise CheckpointError(f"{self._file} now holds a policy of another {kind}.")
        except (SurefootError, OSError) as error:
            warn(f"The viewer goes on with the weights that it has. {error}")
            return None
        self.agent = agent
        return agent

    def _version(self) -> tuple[int, int, int] | None:
        with contextlib.suppress(OSError):
            status = self._file.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
        return None
