"""The usual networks of an agent, built as its config says."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from gymnasium import Space
from torch import nn

from surefoot.nn.actor_critic import Actor, Critics, Policy, RecurrentPolicy
from surefoot.nn.encoder import Encoder, ImageChannels
from surefoot.nn.layers import Activation, init_orthogonal, mlp
from surefoot.nn.masks import has_mask
from surefoot.nn.recurrent import Cell, Recurrent
from surefoot.nn.symmetry import Invariant, Symmetry


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(Protocol):
    """The part of an `AgentConfig` that describes networks."""

    net_arch: tuple[int, ...]
    critic_net_arch: tuple[int, ...] | None
    activation: Activation
    normalize_observations: bool
    actor_keys: tuple[str, ...] | None
    critic_keys: tuple[str, ...] | None
    image_channels: ImageChannels
    symmetry: bool
    mask_actions: bool


def encoder_for(
    config: NetworkSettings,
    observation_space: Space,
    networks: Mapping[str, nn.Module],
    role: Literal["actor", "critic"],
) -> Encoder:
    """The actor's or the critic's encoder: on its keys, and with the user's network if given."""
    keys = config.actor_keys if role == "actor" else config.critic_keys
    module = networks.get(role)
    return Encoder(observation_space, keys, module, image_channels=config.image_channels)


def policy_for(
    config: NetworkSettings,
    observation_space: Space,
    action_space: Space,
    networks: Mapping[str, nn.Module],
    *,
    memory: tuple[Cell, int] | None = None,
    **actor_options: Any,
) -> Policy[Actor]:
    """A `Policy` with an `Actor`, whose layers, keys, normaliser and symmetry are the config's.

    Args:
        config: An `AgentConfig`.
        observation_space: The agent's.
        action_space: The agent's.
        networks: The user's own modules, as `build` is given them.
        memory: A cell and its size, such as `("gru", 64)`. It makes this a `RecurrentPolicy`.
        **actor_options: More arguments of `Actor`, such as `squash` or `log_std_init`.
    """
    symmetry = Symmetry(observation_space, action_space) if config.symmetry else None
    encoder = encoder_for(config, observation_space, networks, "actor")
    actor = Actor(
        Recurrent(encoder, *memory, symmetry=symmetry) if memory else encoder,
        action_space,
        config.net_arch,
        activation=config.activation,
        symmetry=symmetry,
        masked=config.mask_actions and has_mask(observation_space, action_space),
        **actor_options,
    )
    return (RecurrentPolicy if memory else Policy)(
        observation_space,
        action_space,
        actor,
        normalize_observations=config.normalize_observations,
        symmetry=symmetry,
    )


def value_critic_for(
    config: NetworkSettings,
    policy: Policy,
    networks: Mapping[str, nn.Module],
    *,
    memory: tuple[Cell, int] | None = None,
    layer_norm: bool = False,
) -> nn.Module:
    """A state-value function for `policy`, from normalised observations to values `[B]`."""
    symmetry, hidden = policy.symmetry, _critic_layers(config)
    plain = encoder_for(config, policy.observation_space, networks, "critic")
    encoder = Recurrent(plain, *memory, symmetry=symmetry) if memory else plain
    body = mlp(encoder.features, hidden, 1, activation=config.activation, layer_norm=layer_norm)
    critic = nn.Sequential(encoder, body, nn.Flatten(0))
    return Invariant(critic, symmetry, encoder.keys) if symmetry else critic


def q_critics_for(
    config: NetworkSettings,
    policy: Policy,
    networks: Mapping[str, nn.Module],
    *,
    members: int = 2,
    layer_norm: bool = False,
) -> Critics:
    """`members` action-value functions, of normalised observations and `policy`'s flat actions."""
    return Critics(
        encoder_for(config, policy.observation_space, networks, "critic"),
        policy.to_env.size,
        _critic_layers(config),
        members=members,
        activation=config.activation,
        layer_norm=layer_norm,
        symmetry=policy.symmetry,
    )


def init_actor_critic(actor: Actor, critic: nn.Module) -> None:
    """Give an actor and a critic from `value_critic_for` the orthogonal weights usual in PPO.

    The gains are √2 in hidden layers, 0.01 in the actor's output and 1 in the critic's. A user's
    own networks and the memory cells keep their weights.
    """
    layers: Any = critic.module if isinstance(critic, Invariant) else critic
    critic_encoder, critic_body, _ = layers
    for encoder in (actor.encoder, critic_encoder):
        plain = encoder.encoder if isinstance(encoder, Recurrent) else encoder
        if plain.module is None:
            init_orthogonal(plain, math.sqrt(2))
    init_orthogonal(actor.body, math.sqrt(2))
    init_orthogonal(critic_body, math.sqrt(2))
    init_orthogonal(actor.head, 0.01)
    init_orthogonal(critic_body[-1], 1.0)


def _critic_layers(config: NetworkSettings) -> tuple[int, ...]:
    return config.net_arch if config.critic_net_arch is None else config.critic_net_arch
