"""Scores and films a policy as it trains, apart from its training, and keeps the best one."""

import contextlib
import math
from pathlib import Path

import torch

from surefoot.agents import staging
from surefoot.agents.agent import AnyAgent, policy_checkpoint
from surefoot.agents.metrics import Metrics
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.file import Checkpoint
from surefoot.core import seeding, tree
from surefoot.core.errors import ConfigError, notify
from surefoot.deploy.video import record_video
from surefoot.envs import description
from surefoot.envs.env import Env
from surefoot.runs import scoring
from surefoot.runs.scoring import MOST_SLOTS, SCORE

_FILMED_STEPS = 500


class Evaluator:
    """Plays the same episodes at every evaluation, so that scores differ by the policy alone."""

    def __init__(self, agent: AnyAgent, episodes: int, env: object) -> None:
        self._agent, self._episodes, self._owns_env = agent, episodes, env is None
        self._borrowed = contextlib.ExitStack()
        with seeding.separate_generators(0):
            if env is None:
                env = scoring.scoring_env(agent.env, min(episodes, MOST_SLOTS))
            elif not isinstance(env, Env):
                env = self._borrowed.enter_context(staging.made_for(agent, env))
        self.env: Env = env
        if staging.shares_simulators(self.env, agent.env):
            raise ConfigError(
                "Evaluation would step the very env that the agent trains in. Pass an eval_env "
                "that is made apart from it."
            )
        staging.require_fit(agent, self.env)
        self.best: Checkpoint | None = None
        """The policy with the highest score."""
        self._world: object = None
        """What `set_attr` had made of the env in which `best` got its score."""

    def score(self) -> Metrics:
        """Score the agent's policy, which may so become the best."""
        policy, own = self._agent.policy, _copied(policy_checkpoint(self._agent))
        world = description.as_set(self._agent.env if self._owns_env else self.env)
        row = self._play(world)
        if self.best and world != self._world:
            with contextlib.ExitStack() as stack:
                stack.callback(policy.load_state_dict, own["policy"])
                policy.load_state_dict(self.best["policy"])
                again = self._play(world)[SCORE]
            if again != self.best["best"]["score"]:  # in a new world, the newer wins a tie
                self.best = _with_score(self.best, again) if again > row[SCORE] else None
        self._world = world
        if row[SCORE] > (self.best["best"]["score"] if self.best else -math.inf):
            self.best = _with_score(own, row[SCORE])
        return row

    def close(self) -> None:
        self._borrowed.close()
        if self._owns_env:
            self.env.close()

    def _play(self, world: object) -> Metrics:
        if self._owns_env and world != description.as_set(self.env):
            self.env.close()
            with seeding.separate_generators(0):
                self.env = scoring.scoring_env(self._agent.env, self.env.num_envs)
        # A Gymnasium env may count its episodes, as a curriculum, so its attributes are put back.
        before = self.env._root._visit(lambda slot: slot.attributes.save()["attributes"])
        row = scoring.score(self._agent, self.env, self._episodes)
        self.env._root._visit(lambda slot: slot.attributes.load(before[slot.number]))
        return row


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
    with contextlib.ExitStack() as stack:
        env = evaluator.env if evaluator else stack.enter_context(scoring.scoring_env(agent.env, 1))
        record_video(agent, env, out, max_steps=_FILMED_STEPS)


def _with_score(content: Checkpoint, score: float) -> Checkpoint:
    return {**content, "best": {"score": score, "by": SCORE if score > -math.inf else ""}}


def _copied(content: Checkpoint) -> Checkpoint:
    return tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, content)
