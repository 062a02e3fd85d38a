"""The env that an agent trains in, which a loaded agent may not have yet."""

import torch

from surefoot.core.errors import ConfigError, warn
from surefoot.core.tree import Tree
from surefoot.envs import description
from surefoot.envs.description import Description
from surefoot.envs.env import Env
from surefoot.envs.make import make


class TrainingEnv:
    """An env, or else a checkpoint's description of one, and the state that waits for it."""

    _saved: Description

    def __init__(self, agent_device: torch.device) -> None:
        self.env: Env | None = None
        self._device = agent_device
        self._waiting: dict[str, Tree] | None = None

    def describe(self) -> Description:
        return self._saved if self.env is None else description.describe(self.env, self._device)

    def state_dict(self) -> dict[str, Tree] | None:
        return self._waiting if self.env is None else self.env.state_dict()

    def restore(self, saved: Description, state: dict[str, Tree] | None) -> None:
        """Go on from a checkpoint's env: at once if there is an env, else when one is attached."""
        self._saved, self._waiting = saved, state
        if self.env is not None:
            self.attach(self.env)

    def attach(self, env: Env) -> None:
        """Train in `env` from now on, from the waiting state if that is of the same env."""
        if self._waiting is not None:
            saved, given = self._saved, description.describe(env, self._device)
            if description.identity(given) == description.identity(saved):
                env.load_state_dict(self._waiting)
            else:
                warn(
                    f"{env} is not built as the checkpoint's env was ({saved['name']}: "
                    f"{saved['num_envs']} slots on {saved['engine']}), so training goes on from "
                    "new episodes."
                )
        self.env, self._waiting = env, None

    def rebuild(self) -> Env:
        """A new env like the checkpoint's."""
        if not description.can_rebuild(self._saved):
            raise ConfigError(
                f"This agent's env ({self._saved['name']}) was not made from a plain name, so it "
                "cannot be rebuilt. To train on, use surefoot.load(path, env=...)."
            )
        device = self._device if self._saved["on_agent_device"] else "cpu"
        return make(**self._saved["arguments"], device=device)
