"""The commands that take a trained policy: `eval`, `play`, `video` and `export`."""

import json as json_format
import time
from pathlib import Path
from typing import Any

from surefoot.agents.agent import Agent
from surefoot.agents.evaluation import Evaluation, evaluate
from surefoot.agents.loading import load
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import LATEST
from surefoot.cli.flags import read_yes_or_no
from surefoot.core import spaces
from surefoot.core.errors import CheckpointError, SurefootError, notify, require, warn
from surefoot.core.files import as_path
from surefoot.core.settings import whole_number
from surefoot.deploy.export import export
from surefoot.deploy.video import record_video
from surefoot.deploy.viewer.play import play
from surefoot.envs import description
from surefoot.envs.env import Env
from surefoot.runs import build, folder
from surefoot.runs.config import Settings
from surefoot.runs.evaluation import MOST_SLOTS
from surefoot.runs.progress import printable


def evaluate_run(
    run: str,
    best: bool,
    device: str,
    episodes: Any,
    json: bool,
    stochastic: bool,
    seed: Any,
    **world: Any,
) -> None:
    episodes = whole_number("episodes", episodes, 1)
    agent, settings = _open(run, best, device)
    with _env_to_play(settings, min(episodes, MOST_SLOTS), **world) as env:
        result = evaluate(agent, env, episodes, seed=seed, deterministic=not stochastic)
    if json:
        print(json_format.dumps({"mean": result.mean, "std": result.std, **vars(result)}))
    else:
        _print_evaluation(result, episodes)


def _print_evaluation(result: Evaluation, episodes: int) -> None:
    length = sum(result.lengths) / episodes
    print(
        f"Return {result.mean:,.1f} ± {result.std:,.1f} over {episodes} episodes "
        f"of {length:,.0f} steps"
    )
    shares = {"Succeeded": result.success_rate, "Terminated": result.terminated or None}
    lines = {name: f"{share:.0%}" for name, share in shares.items() if share is not None}
    lines |= {f"info/{printable(name)}": f"{x:.4g}" for name, x in result.info.items()}
    for name, value in lines.items():
        print(f"  {name:<{max(map(len, lines))}}  {value}")


def play_run(run: str, best: bool, host: str, port: Any, seed: Any, **world: Any) -> None:
    require("viser", "play")  # before the slow part
    follower = Follower(run, best)
    with _env_to_play(follower.settings, 1, **world) as env:
        serving = {"host": host, "port": port, "title": f"{run} ({env.name})"}
        play(follower.agent, env, seed=seed, newer=follower.newer, **serving)


def film_run(
    run: str,
    best: bool,
    out: str | None,
    engine: str | None,
    env_kwargs: dict[str, Any] | None,
    **filming: Any,
) -> None:
    agent, settings = _open(run, best)
    with _env_to_play(settings, 1, engine, env_kwargs) as env:
        print(f"Saved {record_video(agent, env, out or _beside(run, 'video.mp4'), **filming)}")


def export_run(run: str, best: bool, out: str | None) -> None:
    agent, _ = _open(run, best)
    print(f"Saved {export(agent, out or _beside(run, 'policy.onnx'))}")


class Follower:
    """The agent of a run folder or a checkpoint, and each that is saved in its place."""

    def __init__(self, run: str, best: bool) -> None:
        self._run, self._best, self._file = run, best, _policy_file(run, best)
        if as_path(run).is_dir() and not self._file.exists():
            folder.read_layer(as_path(run))  # which refuses a folder that is no run's
            notify(f"waiting for the run to save {self._file}. If it has stopped, resume it.")
            while not self._file.exists():
                time.sleep(0.2)
        self._seen = folder.file_version(self._file)
        self.agent, self.settings = _open(run, best)

    def newer(self) -> Agent | None:
        if (version := folder.file_version(self._file)) in (self._seen, None):
            return None
        self._seen = version
        try:
            agent, _ = _open(self._run, self._best)
            for kind in ("observation_space", "action_space"):
                if not spaces.same(getattr(agent, kind), getattr(self.agent, kind)):
                    raise CheckpointError(f"{self._file} now holds a policy of another {kind}.")
        except (SurefootError, OSError) as error:
            warn(f"The viewer goes on with the weights that it has. {error}")
            return None
        self.agent = agent
        return agent


def _open(run: str, best: bool, device: str = "cpu") -> tuple[Agent, Settings]:
    """The agent of a run folder or a checkpoint, and settings that describe its env."""
    path, file = as_path(run), _policy_file(run, best)
    if not path.is_dir():
        agent = load(file, device=device)
        saved = agent._training_state.training_env.describe()
        names = {"algorithm": type(agent).__name__, "task": saved["name"]}
        in_python = not description.can_rebuild(saved)
        return agent, {**saved["arguments"], **names, "made_in_python": in_python}
    stored = folder.read_layer(path)
    settings = build.resolve(stored)  # which also imports a user's own algorithm
    agent = load(file, device=device)
    try:
        folder.check_checkpoint(file, checkpoint.read(file), stored)
    except CheckpointError as error:
        warn(str(error))
    return agent, settings


def _env_to_play(
    settings: Settings,
    num_envs: int,
    engine: str | None,
    env_kwargs: dict[str, Any] | None,
    randomize: bool | None = None,
) -> Env:
    """The run's env on the CPU, as the flags change it. `--randomize` keeps a run's own draws."""
    options = settings.get("env_kwargs", {}) | (env_kwargs or {})
    settings = read_yes_or_no(settings | {"env_kwargs": options})
    changes: dict[str, Any] = {}
    if engine:
        changes["engine"] = engine
    if randomize is False or (randomize and not settings.get("randomize")):
        changes["randomize"] = randomize
    return build.build_env(
        settings, num_envs=num_envs, device="cpu", requires_grad=False, workers=None, **changes
    )


def _policy_file(run: str, best: bool) -> Path:
    path = as_path(run)
    return path / (folder.BEST if best else LATEST) if path.is_dir() else path


def _beside(run: str, name: str) -> Path:
    path = as_path(run)
    return path / name if path.is_dir() else path.with_name(name)
