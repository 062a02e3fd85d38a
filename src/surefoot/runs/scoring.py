"""The world in which a policy is scored: its training's, on C MuJoCo and with `Task.scoring`."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.evaluation import evaluate
from surefoot.agents.loading import load
from surefoot.agents.metrics import Metrics
from surefoot.agents.staging import require_no_statistics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import LATEST, Checkpoint
from surefoot.core.errors import ConfigError, notify
from surefoot.core.files import PathLike, as_path
from surefoot.core.references import names_robot
from surefoot.envs import description, table
from surefoot.envs.env import Env
from surefoot.runs import build, config, folder, given

SCORE = "eval_return"
MOST_SLOTS = 64


def score(agent: AnyAgent, env: Env, episodes: int) -> Metrics:
    """An evaluation, as the columns of a run's metrics."""
    result = evaluate(agent, env, episodes)
    return {
        SCORE: result.mean,
        "eval_return_std": result.std,
        "eval_length": sum(result.lengths) / episodes,
        "eval_terminated": result.terminated,
        "eval_diverged": result.diverged,
        **({} if result.success_rate is None else {"eval_success_rate": result.success_rate}),
        **{f"eval_info/{name}": value for name, value in result.info.items()},
    }


def scoring_env(env: Env, num_envs: int, truest: bool = True, **changes: Any) -> Env:
    """A new env like `env`, with what `set_attr` and `call` have changed and its episodes have not.

    `truest` gives a task its `scoring` options. `changes` are to the arguments of `make`.
    """
    if env._spec.clone is None:
        raise ConfigError(
            f"A second {env.name} cannot be made, since it is wrapped in a transform or was "
            "given already built. Make one yourself, and pass it as eval_env."
        )
    require_no_statistics(env)
    asked = changes.get("env_kwargs", {})
    if (options := env._spec.scoring) is not None:
        changes["env_kwargs"] = {**(options if truest else {}), **asked}
        if changes.get("engine", "auto") == "auto":
            changes["engine"] = "native"
    made = env._spec.clone(num_envs, **changes)
    made._spec = dataclasses.replace(made._spec, asked_for=bool(asked))
    for name, value in env._root._changed_attributes().items():
        if name not in asked:
            made._root._restore_attr(name, value)
    return made


def was_chosen(content: Checkpoint) -> bool:
    """Whether a run's best policy is so by an evaluation."""
    best = content.get("best")
    return bool(best and best["by"].startswith(SCORE) and best["score"] > -math.inf)


def policy_file(run: PathLike, best: bool) -> Path:
    path = as_path(run)
    return path / (folder.BEST if best else LATEST) if path.is_dir() else path


class StoredRun(NamedTuple):
    """The policy of a run folder or of a checkpoint, and the world that it was trained in."""

    agent: Agent
    settings: config.Settings
    world: description.Description

    @classmethod
    def open(
        cls, run: PathLike, best: bool = False, device: str = "cpu", trust: bool = False
    ) -> "StoredRun":
        path, file = as_path(run), policy_file(run, best)
        if not path.is_dir():
            agent = load(file, device=device, trust=trust)
            saved = agent._training_state.describe_env()
            task = saved["arguments"]["source"] if names_robot(saved["name"]) else saved["name"]
            names = {"algorithm": type(agent).__name__, "task": task}
            in_python = not description.can_rebuild(saved)
            return cls(agent, {**saved["arguments"], **names, "made_in_python": in_python}, saved)
        stored = folder.read_layer(path, trust)
        settings = build.resolve(stored)  # which also imports a user's own algorithm
        folder.check_checkpoint(file, content := checkpoint.read(file), stored)
        if best and not was_chosen(content):
            notify(f"{path} did not evaluate, or has no score yet, so its best policy is its last.")
            file = path / LATEST
        if best:  # it too was last judged in the world as the run left it
            content = checkpoint.read(path / LATEST)
        agent = load(file, device=device, networks=given.networks_of(config.RunConfig.of(settings)))
        return cls(agent, settings, content["env"])

    def env(self, num_envs: int, current_world: bool = False, **changes: Any) -> Env:
        """Its `scoring_env`. Unless `current_world`, a world that has changed since is refused."""
        here: dict[str, Any] = {"device": "cpu", "requires_grad": False, "workers": None}
        trained_on = table.ENGINES[self.world["engine"]]
        if not trained_on.is_exact:  # and this machine may not even have it
            here["engine"] = trained_on.same_as or "auto"
        if current_world:
            settings = config.merge(self.settings, {"env_kwargs": changes.get("env_kwargs", {})})
            with build.build_env(settings, num_envs=1, **here) as env:
                description.set_attributes(env, self.world)
                return scoring_env(env, num_envs, **changes)
        with build.build_env(self.settings, num_envs=1, **here) as env:
            description.enter(env, self.world, "Undo that, or add --current-world.")
            return scoring_env(env, num_envs, **changes)
