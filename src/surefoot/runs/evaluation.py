"""Scores and films a policy as it trains, apart from its training, and keeps the best one."""

import contextlib
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from surefoot.agents.acting import Session
from surefoot.agents.agent import AnyAgent, policy_checkpoint
from surefoot.agents.evaluation import evaluate
from surefoot.agents.metrics import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import Best, Checkpoint
from surefoot.core import seeding, spaces, tree
from surefoot.core.errors import ConfigError, notify, warn
from surefoot.deploy.video import record_video
from surefoot.engines.serial import GymSlot
from surefoot.envs import description
from surefoot.envs.env import Env
from surefoot.nn.streams import Stream

SCORE = "eval_return"
MOST_SLOTS = 64
_FILMED_STEPS = 500


class Evaluator:
    """Plays the same episodes at every evaluation, so that scores differ by the policy alone."""

    def __init__(self, agent: AnyAgent, episodes: int, env: Env | None) -> None:
        self._agent, self._episodes = agent, episodes
        self._seed = seeding.derive(agent.seed, "evaluation while training")
        self._owns_env = env is None
        with _separate_random_state(agent):
            self.env = _clone_env(agent.env, min(episodes, MOST_SLOTS)) if env is None else env
            self._check()
        world = description.identity(description.describe(self.env, agent.device))
        del world["num_envs"]
        self.label = f"{SCORE} in {json.dumps(world, sort_keys=True)}"
        """Scores can be compared only if they have the same label."""

    def score(self) -> Metrics:
        with _separate_random_state(self._agent):
            if self._owns_env:
                _follow_attributes(self.env, self._agent.env)
            result = evaluate(self._agent, self.env, self._episodes, seed=self._seed)
        return {
            SCORE: result.mean,
            "eval_return_std": result.std,
            "eval_length": float(np.mean(result.lengths)),
            "eval_terminated": result.terminated,
            **({} if result.success_rate is None else {"eval_success_rate": result.success_rate}),
            **{f"eval_info/{name}": value for name, value in result.info.items()},
        }

    def close(self) -> None:
        if self._owns_env:
            self.env.close()

    def _check(self) -> None:
        """Refuse an unfit env before training, and not hours later at the first evaluation."""
        agent, env = self._agent, self.env
        if not isinstance(env, Env):
            raise ConfigError(f"eval_env must be an env from surefoot.make(...), not {env!r}.")
        if env._root is agent.env._root or _simulators(env) & _simulators(agent.env):
            raise ConfigError(
                "Evaluation would step the very env that the agent trains in. Pass an eval_env "
                "that is made apart from it."
            )
        if not spaces.same(env.action_space, agent.action_space):
            raise ConfigError(
                f"eval_env takes actions in {env.action_space}, but the agent acts in "
                f"{agent.action_space}. Make it, and wrap it, like the training env."
            )
        try:
            Session(agent, env.num_envs)(env.reset(self._seed))
        except ConfigError as error:
            raise ConfigError(
                f"eval_env does not fit the agent. {error} Make it, and wrap it, like the "
                "training env."
            ) from error


class BestPolicy:
    """The policy at the row with the highest score. Until a row has one, the latest policy."""

    def __init__(self, agent: AnyAgent, path: Path, evaluator: Evaluator | None) -> None:
        self._agent = agent
        self._metric = SCORE if evaluator else "episode_return"
        self._by = evaluator.label if evaluator else self._metric
        self._unsaved: Checkpoint | None = None
        stored = checkpoint.read(path).get("best") if path.exists() else None
        self._best: Best = stored or {"score": -math.inf, "by": self._by}
        self._frozen = not evaluator and self._best["by"] != self._by
        self._frozen &= self._best["score"] > -math.inf
        if self._frozen:
            warn(f"{path} was chosen by evaluation, so without eval_every it stays as it is.")

    def consider(self, row: Metrics) -> None:
        score = row.get(self._metric, math.nan)
        to_beat = self._best["score"] if self._best["by"] == self._by else -math.inf
        if score > to_beat and not self._frozen:
            self._best, self._unsaved = {"score": score, "by": self._by}, self._snapshot()

    def save(self, path: Path) -> None:
        if self._unsaved is not None or self._best["score"] == -math.inf:
            content = self._unsaved or self._snapshot()
            content["best"] = self._best
            checkpoint.write(path, content)
            self._unsaved = None

    def _snapshot(self) -> Checkpoint:
        content = policy_checkpoint(self._agent)
        return tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content)


def film(agent: AnyAgent, evaluator: Evaluator | None, out: Path) -> None:
    notify("filming the final policy")
    with _separate_random_state(agent), contextlib.ExitStack() as stack:
        if evaluator:
            env = evaluator.env
        else:
            env = stack.enter_context(_clone_env(agent.env, 1))
            _follow_attributes(env, agent.env)
        record_video(agent, env, out, max_steps=_FILMED_STEPS)


def _clone_env(env: Env, num_envs: int) -> Env:
    """A new env, made as `env` was."""
    if env._spec.clone is None:
        raise ConfigError(
            f"A second {env.name} cannot be made, since it is wrapped in a transform or was "
            "given already built. Make one yourself, and pass it as eval_env."
        )
    return env._spec.clone(num_envs)


def _follow_attributes(clone: Env, env: Env) -> None:
    """Set in `clone` what `set_attr` has set in `env`."""
    own = clone._root._attributes
    for name, value in env._root._attributes.items():
        if name not in own or own[name] is not value:
            clone.set_attr(name, value)
            own[name] = value


@contextlib.contextmanager
def _separate_random_state(agent: AnyAgent) -> Iterator[None]:
    """An env may draw from the process's own generators. Those draws must not move training's."""
    seed = seeding.derive(agent.seed, "apart from training")
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with Stream(seed, agent.device):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _simulators(env: Env) -> set[object]:
    """Tells its Gymnasium envs from others, since a factory may hand out the same one twice."""
    return set(env._root._visit(GymSlot.identity))
