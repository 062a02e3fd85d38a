"""The policy: a normaliser, an actor and an action map, from observations to an env's actions."""

import math
from typing import Any, Generic

import torch
from gymnasium import Space
from torch import Tensor, nn
from typing_extensions import TypeVar

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.tree import Tree
from surefoot.nn.actions import ActionMap
from surefoot.nn.actor_critic import Actor
from surefoot.nn.distributions import Distribution
from surefoot.nn.normalizer import Normalizer
from surefoot.nn.recurrent import Recurrent
from surefoot.nn.symmetry import Symmetry

ActorT = TypeVar("ActorT", bound=nn.Module, default=Any, covariant=True)


class Policy(nn.Module, Generic[ActorT]):
    """From an env's observations to actions in the env's units.

    `actor` takes normalised observations, and returns a `Distribution` or flat actions in ±1.
    If it is an ensemble, the policy's action is the mean of its members'. Observations may
    have any leading axes, such as a rollout's `[T, N]`: the actor is given them as one batch.
    Give it the actor's `symmetry`, if that has one, for the normaliser.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        actor: ActorT,
        *,
        normalize_observations: bool = True,
        symmetry: Symmetry | None = None,
    ) -> None:
        super().__init__()
        self.normalizer = Normalizer(observation_space, normalize_observations, symmetry=symmetry)
        self.actor = actor
        self.to_env = ActionMap(action_space)
        self.observation_space = observation_space
        leaves = spaces.by_path(observation_space)
        self._shapes = {path: leaf.shape or () for path, leaf in leaves.items()}

    @property
    def symmetry(self) -> Symmetry | None:
        """The one that the policy was given, for its critics to share."""
        return self.normalizer._symmetry

    def forward(self, obs: Tree, deterministic: bool = True) -> Tree:
        axes = self._leading_axes(obs)
        if axes is None or len(axes) == 1:
            return self.to_env(self._flat_action(obs, deterministic))
        rows = tree.map(lambda x: x.reshape(math.prod(axes), *x.shape[len(axes) :]), obs)
        action = self._flat_action(rows, deterministic)
        return self.to_env(action.reshape(*axes, action.shape[-1]))

    def _leading_axes(self, obs: Tree) -> torch.Size | None:
        """The axes before the space's own. None if `obs` does not have the space's shapes."""
        for path, leaf in tree.paths(obs).items():
            if (shape := self._shapes.get(path)) is not None:
                split = leaf.ndim - len(shape)
                return leaf.shape[:split] if split >= 0 and leaf.shape[split:] == shape else None
        return None

    def _flat_action(self, obs: Tree, deterministic: bool) -> Tensor:
        action = self.actor(self.normalizer(obs))
        if isinstance(action, Distribution):
            action = action.mode() if deterministic else action.sample()
        return action.mean(0) if action.ndim == 3 else action


class RecurrentPolicy(Policy[Actor]):
    """A `Policy` whose actor has a `Recurrent` encoder. It is pure, and takes one step at a time:
    `action, state = policy(obs, state)`. An episode starts from a state of zeros."""

    def initial_state(self, count: int) -> Tensor:
        """The state at the start of `count` episodes."""
        return self._recurrent.initial_state(count)

    def forward(  # type: ignore[override]
        self, obs: Tree, state: Tensor | None = None, deterministic: bool = True
    ) -> tuple[Tree, Tensor]:
        if not isinstance(state, Tensor):
            raise ConfigError(
                "This policy has a memory, so an observation alone does not say what it does. Act "
                "through agent.session(num_envs), which keeps the state for you, or call "
                "action, state = policy(obs, state), starting from policy.initial_state(num_envs)."
            )
        recalled, state = self._recurrent.recall(self.normalizer(obs), state)
        choice = self.actor(recalled)
        return self.to_env(choice.mode() if deterministic else choice.sample()), state

    @property
    def _recurrent(self) -> Recurrent:
        if not isinstance(encoder := self.actor.encoder, Recurrent):
            raise ConfigError("A RecurrentPolicy's actor needs a Recurrent encoder. Use Policy.")
        return encoder
