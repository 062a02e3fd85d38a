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
from surefoot.engines.serial import GymSlot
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
        self.world = self._current_world()
        """What `set_attr` and `call` have made of it. Scores compare only if this is the same."""
        self.scored: Checkpoint | None = None
        """The policy that got the latest score."""

    def score(self) -> Metrics:
        moved = (world := self._current_world()) != self.world
        self.world, self.scored = world, _snapshot(self._agent)
        return self._play(moved)

    def score_again(self, earlier: Checkpoint) -> float:
        """The score of an earlier policy, in the world of the latest score."""
        policy, own = self._agent.policy, _snapshot(self._agent)
        policy.load_state_dict(earlier["policy"])
        try:
            return self._play()[SCORE]
        finally:
            policy.load_state_dict(own["policy"])

    def close(self) -> None:
        if self._owns_env:
            self.env.close()

    def _play(self, moved: bool = False) -> Metrics:
        """An env may remember its episodes, as a curriculum. None may remember an evaluation."""
        with _apart_from_training(self._agent), contextlib.ExitStack() as stack:
            if not self._owns_env:
                stack.enter_context(env_copies.restored(self.env))
            elif moved or self.env._root._visit(GymSlot.identity):
                self.env.close()
                self.env = self._make_env()
            return scoring.score(self._agent, self.env, self._episodes)

    def _make_env(self) -> Env:
        return scoring.scoring_env(self._agent.env, min(self._episodes, MOST_SLOTS))

    def _current_world(self) -> object:
        return description.as_set(self._agent.env if self._owns_env else self.env)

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
    """The policy with the highest score. While none has a score, the latest policy."""

    def __init__(self, agent: AnyAgent, path: Path, evaluator: Evaluator | None) -> None:
        self._agent, self._evaluator, self._first_step = agent, evaluator, agent.steps
        stored = _copied(checkpoint.read(path)) if path.exists() else None
        self._best = stored if stored and scoring.was_chosen(stored) else None
        self._world: object = None
        """Where `_best` got its score. That of a stored one is not known."""
        self._is_saved = True

    def consider(self, row: Metrics) -> None:
        evaluator, score = self._evaluator, row.get(SCORE, math.nan)
        if evaluator is None or evaluator.scored is None or math.isnan(score):
            return
        if self._best and self._world != evaluator.world:
            again = evaluator.score_again(self._best)
            if again != self._best["best"]["score"]:  # in a new world, a tie goes to the newer
                self._choose(self._best if again > score else None, again)
        self._world = evaluator.world
        if score > (self._best["best"]["score"] if self._best else -math.inf):
            self._choose(evaluator.scored, score)

    def save(self, path: Path) -> None:
        if self._best and not self._evaluator and self._agent.steps > self._first_step:
            aside = path.with_stem(f"{path.stem}-{self._best['steps']}")
            checkpoint.write(aside, self._best)
            notify(f"the run does not evaluate any more, so its best policy so far is now {aside}")
            self._best = None
        if self._best is None:
            latest = policy_checkpoint(self._agent)
            latest["best"] = {"score": -math.inf, "by": ""}
            checkpoint.write(path, latest)
        elif not self._is_saved:
            checkpoint.write(path, self._best)
        self._is_saved = True

    def _choose(self, content: Checkpoint | None, score: float) -> None:
        self._best, self._is_saved = content, False
        if content:
            content["best"] = {"score": score, "by": SCORE}


def film(agent: AnyAgent, evaluator: Evaluator | None, out: Path) -> None:
    notify("filming the final policy")
    with _apart_from_training(agent), contextlib.ExitStack() as stack:
        env = evaluator.env if evaluator else stack.enter_context(scoring.scoring_env(agent.env, 1))
        record_video(agent, env, out, max_steps=_FILMED_STEPS)


def _snapshot(agent: AnyAgent) -> Checkpoint:
    return _copied(policy_checkpoint(agent))


def _copied(content: Checkpoint) -> Checkpoint:
    return tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content)


@contextlib.contextmanager
def _apart_from_training(agent: AnyAgent) -> Iterator[None]:
    """Making an env may draw from the process's own generators."""
    with staging.separate_generators(0), Stream(0, agent.device):
        yield
