"""The one world in which a search scores all its trials, whatever worlds they train in."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping

from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.envs.env import Env
from surefoot.runs import build
from surefoot.runs.config import RunConfig
from surefoot.runs.scoring import MOST_SLOTS, scoring_env


class Arena:
    """The world of these settings, as it is today. It can be sent to a worker."""

    def __init__(self, settings: Mapping[str, Tree], may_lack_limit: bool) -> None:
        self._settings = build.resolve(settings)
        with build.build_env(self._settings, num_envs=1) as env:
            self.world = description.describe(env, env.device)
            limit = self._settings["max_episode_steps"]
            if may_lack_limit and (limit == -1 or not (limit or _has_an_end(env))):
                raise ConfigError("Its episodes have no step limit, and might never end.")

    @contextlib.contextmanager
    def env_for(self, trial: Mapping[str, Tree]) -> Iterator[Env]:
        """A trial keeps its own action repeat, which is a part of its policy."""
        run = RunConfig.of({**self._settings, **trial})
        slots = min(run.eval_episodes, MOST_SLOTS)
        with build.build_env(self._settings, num_envs=1) as env:
            description.enter(env, self.world, "Undo that, or search in another folder.")
            with scoring_env(env, slots, action_repeat=run.action_repeat) as scored:
                yield scored


def _has_an_end(env: Env) -> bool:
    """Whether random actions end an episode, or are more than the env can take."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        env.reset(0)
        return any(env.rollout(100).done.any() for _ in range(200))
    return True
