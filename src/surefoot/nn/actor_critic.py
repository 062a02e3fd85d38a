"""An `Actor` chooses flat actions and `Critics` value them. A `Policy` fits an actor to an env."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic

import torch
from gymnasium import Space
from torch import Tensor, nn
from typing_extensions import TypeVar

from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError
from surefoot.core.masks import MASK
from surefoot.core.tree import Tree
from surefoot.nn.across_ranks import processes
from surefoot.nn.actions import ActionMap
from surefoot.nn.distributions import (
    LOG_STD_RANGE,
    Bernoulli,
    Categorical,
    Distribution,
    Gaussian,
    Joint,
    SquashedGaussian,
)
from surefoot.nn.encoder import Encoder
from surefoot.nn.layers import Activation, linear, mlp
from surefoot.nn.masks import legal_actions
from surefoot.nn.normalizer import Normalizer
from surefoot.nn.recurrent import Recurrent
from surefoot.nn.symmetry import Symmetry, halves

ActorT = TypeVar("ActorT", bound=nn.Module, default=Any, covariant=True)


class Actor(nn.Module):
    """From normalised observations to a distribution over flat actions.

    Args:
        encoder: Makes features of observations, or if it is `Recurrent`, of what it has recalled.
        action_space: Chooses a Gaussian, a categorical or a Bernoulli distribution, or several.
        hidden: The sizes of the layers between the encoder and the output.
        squash: Pass the Gaussian through tanh and let its spread depend on the state, as in SAC.
        log_std_init: Where the spread starts, on average.
        log_std_min: The least that the spread can fall to.
        sde_slots: Explore with gSDE (arXiv 2005.05719), with a noise matrix for this many slots.
        sde_expln: Let gSDE's sigma grow only logarithmically above 1.
        members: Be this many independent actors, whose distributions are `[members, B, A]`.
        symmetry: Answer an observation's mirror image with the mirror image of the action.
        masked: Choose only among the actions that the observation's `action_mask` allows.
    """

    noise: Tensor

    def __init__(
        self,
        encoder: Encoder | Recurrent,
        action_space: Space,
        hidden: Sequence[int],
        *,
        activation: Activation = "tanh",
        squash: bool = False,
        log_std_init: float = 0.0,
        log_std_min: float | None = None,
        sde_slots: int | None = None,
        sde_expln: bool = False,
        members: int | None = None,
        symmetry: Symmetry | None = None,
        masked: bool = False,
    ) -> None:
        super().__init__()
        actions = ActionMap(action_space)
        self._symmetry, self.encoder, self.masked = symmetry, encoder, masked
        self.squash, self.log_std_min = squash, log_std_min
        self.sde, self._sde_expln = sde_slots is not None, sde_expln
        self.continuous = actions.continuous
        self._reals, self._choices, self._bits = actions.reals, actions.choices, actions.bits
        size, outputs = actions.reals, actions.reals + sum(actions.choices) + actions.bits
        if not self.continuous and (squash or self.sde):
            raise ConfigError(
                f"gSDE and tanh squashing need Box actions of numbers, not {action_space}. Use "
                "PPO without use_sde, or convert them with transforms.MapAction."
            )
        if log_std_min is not None and (self.sde or not size):
            raise ConfigError("log_std_min needs Box actions without gSDE. Leave it out.")
        if sde_expln and not self.sde:
            raise ConfigError("use_expln shapes gSDE's noise. Set use_sde, or leave it out.")
        width = hidden[-1] if hidden else encoder.features
        ensemble = () if members is None else (members,)
        self.body = mlp(encoder.features, hidden, activation=activation, members=members)
        self.head = linear(width, 2 * size if squash and not self.sde else outputs, members)
        if sde_slots is not None:
            self.log_std = nn.Parameter(torch.full((*ensemble, width, size), float(log_std_init)))
            self.register_buffer("noise", torch.randn(*ensemble, sde_slots, width, size))
        elif squash:
            self.head.get_parameter("bias").data[..., size:] += log_std_init
        elif size or self.continuous:
            shape = (size,) if members is None else (members, 1, size)
            self.log_std = nn.Parameter(torch.full(shape, float(log_std_init)))

    def forward(self, obs: Tree) -> Distribution:
        output, features = self._output_and_features(obs)
        if self.continuous:
            return self._gaussian(output, features)
        reals, choices, bits = self._reals, self._choices, self._bits
        if not (reals or (choices and bits)):
            legal = legal_actions(obs, sum(choices)) if self.masked else None
            return Categorical(output, choices, legal) if choices else Bernoulli(output)
        mean, choice_logits, bit_logits = output.split([reals, sum(choices), bits], -1)
        parts = [(self._gaussian(mean, features), reals)] if reals else []
        parts += [(Categorical(choice_logits, choices), len(choices))] if choices else []
        parts += [(Bernoulli(bit_logits), bits)] if bits else []
        return Joint([part for part, _ in parts], [size for _, size in parts])

    def explore(self, obs: Tree) -> Tensor:
        """A random action for each slot of the training env, with gSDE's noise if that is on."""
        if not self.sde:
            return self(obs).sample()
        output, features = self._output_and_features(obs)
        matrices = self.noise * self._sde_log_sigma().exp().unsqueeze(-3)
        action = self._sde_mean(output) + (features.unsqueeze(-1) * matrices).sum(-2)
        return action.tanh() if self.squash else action

    def resample_noise(self) -> None:
        """Draw new gSDE matrices."""
        if self.sde:
            self.noise.normal_()

    def resample_noise_at(self, step: int, period: int) -> None:
        """Draw new gSDE matrices at step 0, and then every `period` steps if that is above 0."""
        if step == 0 or (period > 0 and step % period == 0):
            self.resample_noise()

    def resampling(
        self, policy: Callable[[Tree], Tree], period: int, length: int, env_steps: int
    ) -> Callable[[Tree], Tree]:
        """Wrap `policy` for one iteration, so that it draws new gSDE matrices when they are due.

        They are due at the iteration's start, and then every `period` steps if that is above 0. A
        period longer than the iteration's `length` runs on across iterations, so it is counted
        from `env_steps`, the agent's `steps`. Without gSDE, `policy` is returned as it is.
        """
        if not self.sde:
            return policy
        slots = self.noise.shape[-3] * processes()
        clock = itertools.count(env_steps // slots if period > length else 0)

        def act(obs: Tree) -> Tree:
            self.resample_noise_at(next(clock), period)
            return policy(obs)

        return act

    def _output_and_features(self, obs: Tree) -> tuple[Tensor, Tensor]:
        """The head's output, and the features that it came from."""
        symmetry = self._symmetry
        if symmetry is None or not self.continuous:  # discrete actions have no mirror
            features = self.body(self.encoder(obs))
            return self.head(features), features
        features = self.body(self.encoder(symmetry.doubled(obs, self.encoder.keys)))
        own, image = halves(self.head(features), -2)
        if self.squash and not self.sde:
            mean, log_std = image.chunk(2, -1)
            image = torch.cat([symmetry.action(mean), symmetry.spread(log_std)], -1)
        else:
            image = symmetry.action(image)
        return (own + image) / 2, halves(features, -2)[0]

    def _gaussian(self, output: Tensor, features: Tensor) -> Distribution:
        if self.sde:
            mean = self._sde_mean(output)
            log_std = self._sde_log_std(features if self.squash else features.detach())
        elif self.squash:
            mean, log_std = output.chunk(2, -1)
        else:
            mean, log_std = output, self.log_std
            if self._symmetry is not None:
                log_std = (log_std + self._symmetry.spread(log_std)) / 2
        if self.log_std_min is not None:
            log_std = log_std.clamp(min=self.log_std_min)
        return SquashedGaussian(mean, log_std) if self.squash else Gaussian(mean, log_std)

    def _sde_log_sigma(self) -> Tensor:
        """The log of gSDE's sigma. With expln, sigma is 1 + log(1 + x) where x is above 0."""
        x: Tensor = self.log_std
        if self._sde_expln:
            x = torch.where(x > 0, x.clamp(min=0).log1p().log1p(), x)
        return x.clamp(*LOG_STD_RANGE)

    def _sde_mean(self, output: Tensor) -> Tensor:
        return output.clamp(-2, 2) if self.squash else output

    def _sde_log_std(self, features: Tensor) -> Tensor:
        """The variance is features² times sigma², with bounds that keep it finite and positive."""
        squares = features.clamp(-1e12, 1e12).square()
        variance = squares @ (2 * self._sde_log_sigma()).exp()
        return 0.5 * (variance + 1e-6).log()


class Policy(nn.Module, Generic[ActorT]):
    """From an env's observations to actions in the env's units.

    `actor` takes normalised observations, and returns a `Distribution` or flat actions in ±1.
    If it is an ensemble, the policy's action is the mean of its members'. Observations may
    have any leading axes, such as a rollout's `[T, N]`: the actor is given them as one batch.
    Give it the actor's `symmetry`, if that has one, for the normaliser. If the actor is `masked`,
    it gets the entry `action_mask` as it is.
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
        self.masked = bool(getattr(actor, "masked", False))
        self.normalizer = Normalizer(
            observation_space, normalize_observations, symmetry=symmetry, raw=[MASK] * self.masked
        )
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


class Critics(nn.Module):
    """`members` action-value functions on one encoder, computed together. Returns `[members, B]`.

    Actions are `[B, A]` for all, or `[G, B, A]` for G equal groups of consecutive members. With a
    `symmetry`, an observation and an action have the same value as their mirror images.
    """

    def __init__(
        self,
        encoder: Encoder,
        action_size: int,
        hidden: Sequence[int],
        *,
        members: int = 2,
        activation: Activation = "relu",
        layer_norm: bool = False,
        symmetry: Symmetry | None = None,
    ) -> None:
        super().__init__()
        self.encoder, self.members, self._symmetry = encoder, members, symmetry
        inputs = encoder.features + action_size
        self.body = mlp(
            inputs, hidden, 1, activation=activation, layer_norm=layer_norm, members=members
        )

    def forward(self, obs: Tree, action: Tensor) -> Tensor:
        if (symmetry := self._symmetry) is None:
            return self._values(obs, action)
        actions = torch.cat([action, symmetry.action(action)], -2)
        own, image = halves(self._values(symmetry.doubled(obs, self.encoder.keys), actions), -1)
        return (own + image) / 2

    def _values(self, obs: Tree, action: Tensor) -> Tensor:
        features = self.encoder(obs)
        if action.ndim == 3 and len(action) > 1:
            action = action[:, None].expand(-1, self.members // len(action), -1, -1).flatten(0, 1)
        return self.body(torch.cat([features.expand(*action.shape[:-1], -1), action], -1))[..., 0]
