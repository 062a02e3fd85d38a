"""Scores and films a policy as it trains, apart from its training, and keeps the best one."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from surefoot.agents import env_copies, staging
from surefoot.agents.acting import Session
from surefoot.agents.agent import AnyAgent, policy_checkpoint
from surefoot.agents.metrics import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import Checkpoint
from surefoot.core import tree
from surefoot.core.errors import ConfigError, notify
from surefoot.deploy.video import record_video
from surefoot.envs import description
from surefoot.envs.env import Env
from surefoot.nn.streams import Stream
from surefoot.runs import scoring
from surefoot.runs.scoring import MOST_SLOTS, SCORE

_FILMED_STEPS = 500


class Evaluator:
    """Plays the same episodes at every evaluation, so that scores differ by the policy alone."""

    def __init__(self, agent: AnyAgent, episodes: int, env: Env | None) -> None:
        if not isinstance(env, Env | None):
            raise ConfigError(f"eval_env must be an env from surefoot.make(...), not {env!r}.")
        self._agent, self._episodes, self._owns_env = agent, episodes, env is None
        with _apart_from_training(agent):
            self.env = env or self._make_env()
            self._check()
        self.best: Checkpoint | None = None
        """The policy with the highest score."""
        self._world: object = None
        """Where `best` got its score. Scores compare only if this is the same."""
        self._remembers = False
        """Its env may remember an evaluation, as one with a curriculum would."""

    def score(self) -> Metrics:
        """Score the agent's policy, which may so become the best."""
        with _apart_from_training(self._agent):
            row, own = self._play(), _copied(policy_checkpoint(self._agent))
            world = description.as_set(self.env), env_copies.memory_of(self.env)
            if self.best and world != self._world:
                again = self._score_weights(self.best, own)
                if again != self.best["best"]["score"]:  # in a new world, the newer wins a tie
                    self.best = _with_score(self.best, again) if again > row[SCORE] else None
        self._world = world
        if row[SCORE] > (self.best["best"]["score"] if self.best else -math.inf):
            self.best = _with_score(own, row[SCORE])
        return row

    def close(self) -> None:
        if self._owns_env:
            self.env.close()

    def _play(self) -> Metrics:
        moved = description.as_set(self.env) != description.as_set(self._agent.env)
        if self._owns_env and (moved or self._remembers):
            self.env.close()
            self.env = self._make_env()
        scoring.follow_normalizers(self.env, self._agent.env)
        with env_copies.forgetting(self.env) as wholly:
            self._remembers = not wholly and self.env._spec.scoring is None  # a task never does
            return scoring.score(self._agent, self.env, self._episodes)

    def _score_weights(self, other: Checkpoint, own: Checkpoint) -> float:
        self._agent.policy.load_state_dict(other["policy"])
        try:
            return self._play()[SCORE]
        finally:
            self._agent.policy.load_state_dict(own["policy"])

    def _make_env(self) -> Env:
        return _second_env(self._agent, min(self._episodes, MOST_SLOTS))

    def _check(self) -> None:
        """Refuse an unfit env before training, and not hours later at the first evaluation."""
        agent, env = self._agent, self.env
        if env_copies.shares_simulators(env, agent.env):
            raise ConfigError(
                "Evaluation would step the very env that the agent trains in. Pass an eval_env "
                "that is made apart from it."
            )
        staging.require_fit(agent, env)
        Session(agent, env.num_envs)(env.reset(0))


class BestPolicy:
    """The file of the evaluator's best policy. While there is none, it holds the latest."""

    def __init__(self, agent: AnyAgent, path: Path, evaluator: Evaluator | None) -> None:
        self._agent, self._evaluator, self._first_step = agent, evaluator, agent.steps
        stored = _copied(checkpoint.read(path)) if path.exists() else None
        self._saved = stored if stored and scoring.was_chosen(stored) else None
        if evaluator:
            evaluator.best = self._saved

    def save(self, path: Path) -> None:
        best = self._evaluator.best if self._evaluator else self._saved
        if best and not self._evaluator and self._agent.steps > self._first_step:
            aside = path.with_stem(f"{path.stem}-{best['steps']}")
            checkpoint.write(aside, best)
            notify(f"the run goes on without evaluating. Its best policy so far is kept as {aside}")
            best = None
        if best is None:
            checkpoint.write(path, _with_score(policy_checkpoint(self._agent), -math.inf))
        elif best is not self._saved:
            checkpoint.write(path, best)
        self._saved = best


def film(agent: AnyAgent, evaluator: Evaluator | None, out: Path) -> None:
    notify("filming the final policy")
    with _apart_from_training(agent), contextlib.ExitStack() as stack:
        env = evaluator.env if evaluator else stack.enter_context(_second_env(agent, 1))
        record_video(agent, env, out, max_steps=_FILMED_STEPS)


def _second_env(agent: AnyAgent, num_envs: int) -> Env:
    env_copies.require_no_open_file(agent.env, "Pass an eval_env that has a file of its own.")
    return scoring.scoring_env(agent.env, num_envs)


def _with_score(content: Checkpoint, score: float) -> Checkpoint:
    return {**content, "best": {"score": score, "by": SCORE if score > -math.inf else ""}}


def _copied(content: Checkpoint) -> Checkpoint:
    return tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content)


@contextlib.contextmanager
def _apart_from_training(agent: AnyAgent) -> Iterator[None]:
    """Another env may draw from the process's own generators, or count in a shared variable."""
    with staging.separate_generators(0), Stream(0, agent.device), env_copies.forgetting(agent.env):
        yield
