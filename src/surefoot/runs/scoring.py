"""The one world in which a policy is scored: that of its training, at its truest.

A `Task` runs on C MuJoCo, and with its `scoring` options, such as a robot's full physics.
"""

import copy
import dataclasses
import math
import os
import reprlib
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from surefoot.agents import env_copies
from surefoot.agents.agent import Agent, AnyAgent
from surefoot.agents.evaluation import Evaluation, evaluate
from surefoot.agents.loading import load
from surefoot.agents.metrics import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import LATEST, Checkpoint
from surefoot.core.errors import ConfigError, notify
from surefoot.core.files import PathLike, as_path
from surefoot.engines.serial import GymSlot
from surefoot.envs import description, table
from surefoot.envs.description import Description
from surefoot.envs.env import Env
from surefoot.runs import build, config, folder
from surefoot.runs.config import Settings

SCORE = "eval_return"
MOST_SLOTS = 64
_CURE = "Undo that, or add --current-world to play in the world as it is today."


def score(agent: AnyAgent, env: Env, episodes: int) -> Metrics:
    """An evaluation, as the columns of a run's metrics."""
    result = evaluate(agent, env, episodes)
    return {
        SCORE: result.mean,
        "eval_return_std": result.std,
        "eval_length": statistics.fmean(result.lengths),
        "eval_terminated": result.terminated,
        "eval_diverged": result.diverged,
        **({} if result.success_rate is None else {"eval_success_rate": result.success_rate}),
        **{f"eval_info/{name}": value for name, value in result.info.items()},
    }


def score_run(
    run: PathLike,
    episodes: int = 10,
    *,
    best: bool = False,
    seed: int | None = 0,
    trust: bool = False,
    **changes: Any,
) -> Evaluation:
    """Score a run folder or a checkpoint in its own world, with `changes` to `make`'s arguments."""
    stored = StoredRun.open(run, best, trust=trust)
    with stored.env(min(episodes, MOST_SLOTS), **changes) as env:
        return evaluate(stored.agent, env, episodes, seed=seed)


def scoring_env(env: Env, num_envs: int, **changes: Any) -> Env:
    """A new env in which to score what has trained in `env`, with `changes` to `make`'s arguments.

    It has what `set_attr` and `call` have changed, and nothing that the episodes have.
    """
    if env._spec.clone is None:
        raise ConfigError(
            f"A second {env.name} cannot be made, since it is wrapped in a transform or was "
            "given already built. Make one yourself, and pass it as eval_env."
        )
    asked = changes.get("env_kwargs", {})
    if env._spec.scoring is not None:
        on_host = {"engine": "native"} if table.ENGINES[env.engine].on_device else {}
        changes = on_host | changes | {"env_kwargs": {**env._spec.scoring, **asked}}
    made = env._spec.clone(num_envs, **changes)
    made._spec = dataclasses.replace(made._spec, asked_for=bool(asked))
    for name, value in env._root._changed_attributes().items():
        if name not in asked:
            made._root._restore_attr(name, value)
    follow_normalizers(made, env)
    return made


def follow_normalizers(scored: Env, trained: Env) -> None:
    """Gymnasium's running normalisers are a part of the policy that lives in the env.

    Those of `scored` are frozen: of observations as training has left them, and of rewards at 1.
    """
    learnt = _observation_statistics(trained)

    def freeze(slot: GymSlot) -> None:
        for wrapper, statistic in zip(_wrappers(slot, NormalizeObservation), learnt, strict=False):
            wrapper.obs_rms, wrapper.update_running_mean = copy.deepcopy(statistic), False
        for wrapper in _wrappers(slot, NormalizeReward):
            wrapper.update_running_mean = False

    scored._root._visit(freeze)


def _observation_statistics(env: Env) -> list[object]:
    """Those of the first slot."""
    first = np.arange(env.num_envs) == 0
    found = env._root._visit(
        lambda x: [y.obs_rms for y in _wrappers(x, NormalizeObservation)], first
    )
    return found[0] if found else []


def _wrappers(slot: GymSlot, kind: type) -> list[Any]:
    return [layer.owner for layer in slot.layers if isinstance(layer.owner, kind)]


def in_words(env: Env) -> str:
    """Which world an env is, in a phrase."""
    arguments = env._spec.arguments
    options = {**arguments["env_kwargs"], **env._root._changed_attributes()}
    if limit := arguments["max_episode_steps"]:
        options["max_episode_steps"] = limit
    listed = ", ".join(f"{name}={reprlib.repr(options[name])}" for name in sorted(options))
    name = f"{'randomized ' if arguments['randomize'] else ''}{env.name} on {env.engine}"
    return f"{name}, with {listed}" if listed else name


def was_chosen(content: Checkpoint) -> bool:
    """Whether a run's best policy is so by an evaluation."""
    return content["best"]["by"].startswith(SCORE) and content["best"]["score"] > -math.inf


def policy_file(run: PathLike, best: bool) -> Path:
    path = as_path(run)
    return path / (folder.BEST if best else LATEST) if path.is_dir() else path


@dataclass
class StoredRun:
    """The policy of a run folder or of a checkpoint, and the world that it was trained in."""

    agent: Agent
    settings: Settings
    world: Description
    memory: list[bytes]
    """What training had changed in the first slot's own objects, if that was saved."""

    @classmethod
    def open(
        cls, run: PathLike, best: bool = False, device: str = "cpu", trust: bool = False
    ) -> "StoredRun":
        path, file = as_path(run), policy_file(run, best)
        if not path.is_dir():
            agent = load(file, device=device, trust=trust)
            saved = agent._training_state.describe_env()
            names = {"algorithm": type(agent).__name__, "task": saved["name"]}
            in_python = not description.can_rebuild(saved)
            settings = {**saved["arguments"], **names, "made_in_python": in_python}
            return cls(agent, settings, saved, _memory_in(agent._training_state.saved_env_state))
        stored = folder.read_layer(path, trust)
        settings = build.resolve(stored)  # which also imports a user's own algorithm
        content = checkpoint.read(file)
        folder.check_checkpoint(file, content, stored)
        if best and not ("best" in content and was_chosen(content)):
            notify(f"{path} did not evaluate, or has no score yet, so its best policy is its last.")
            return cls.open(path, False, device, trust)
        if best and (path / LATEST).exists():  # it was last judged in the world that the run left
            content = checkpoint.read(path / LATEST)
        memory = _memory_in(content["training"][0]["env"] if content["training"] else None)
        return cls(load(file, device=device), settings, content["env"], memory)

    def env(
        self, num_envs: int, *, scored: bool = True, current_world: bool = False, **changes: Any
    ) -> Env:
        """Its world on the CPU, with `changes` to `make`'s arguments. Any other is refused.

        Args:
            num_envs: The number of slots.
            scored: Whether a task has its `scoring` options.
            current_world: Take the code and the files as they are today, unchecked.
            changes: Those to `env_kwargs` are merged with the run's own.
        """
        asked = {name: _absolute(x) for name, x in changes.get("env_kwargs", {}).items()}
        own = self.settings.get("env_kwargs", {})
        # A file that is asked for takes the place of the run's own, which may be gone.
        files = {name: x for name, x in asked.items() if _names_a_file(own.get(name))}
        settings = config.merge(self.settings, {"env_kwargs": files})
        here: dict[str, Any] = {"device": "cpu", "requires_grad": False, "workers": None}
        if table.ENGINES[self.world["engine"]].on_device:  # which this machine may not have
            here["engine"] = "auto"
        with (
            description.where_begun(self.world),
            build.build_env(settings, num_envs=1, **here) as trained,
        ):
            if current_world or files:
                description.set_attributes(trained, self.world)
            else:
                description.enter(trained, self.world, _CURE)
            if self.memory and _observation_statistics(trained):
                trained.reset(0)
                env_copies.put_back(trained, self.memory)
            if not scored and trained._spec.scoring:
                trained._spec = dataclasses.replace(trained._spec, scoring={})
            return scoring_env(trained, num_envs, **changes | {"env_kwargs": asked})


def _memory_in(env_state: Mapping[str, Any] | None) -> list[bytes]:
    return [x.numpy().tobytes() for x in ((env_state or {}).get("objects") or [])[:1]]


def _names_a_file(option: object) -> bool:
    return isinstance(option, str) and os.path.splitext(option)[1][1:].isalpha()


def _absolute(option: Any) -> Any:
    """The env is made in the folder that the run began in."""
    return os.path.abspath(option) if _names_a_file(option) and os.path.isfile(option) else option
