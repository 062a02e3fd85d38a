"""`Demonstrations`: recorded steps to learn from."""

import json
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.torch
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from surefoot.bridge import host
from surefoot.core import masks, spaces, tree
from surefoot.core.errors import CheckpointError, ConfigError, brief, require
from surefoot.core.files import PathLike, as_path, replacing
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree
from surefoot.nn.encoder import is_image

_COLUMNS = ("obs", "action", "reward", "final_obs", "terminated", "truncated")
_FORMAT = "surefoot demonstrations"
_SLACK = 1e-4
"""The share of its range by which rounding may have taken an action past a bound."""


class Demonstrations:
    """Steps in the order in which they were taken, one episode after another.

    Every array has a row for each step, and an observation or an action may be a dict or a tuple
    of such arrays. Cloning needs `obs` and `action`. A replay buffer also needs the `reward`, and
    where episodes end.

    Args:
        source: A `Rollout`, or a Minari data set or its id. Or leave it out, and give arrays.
        obs: What each action was chosen on.
        action: The actions, in the env's own units.
        reward: What each step paid.
        final_obs: What each action led to. By default the next row of `obs`.
        terminated: Whether the step reached a terminal state.
        truncated: Whether its episode was cut short there.
    """

    def __init__(
        self,
        source: Any = None,
        *,
        obs: Tree = None,
        action: Tree = None,
        reward: Any = None,
        final_obs: Tree = None,
        terminated: Any = None,
        truncated: Any = None,
    ) -> None:
        given: Any = (obs, action, reward, final_obs, terminated, truncated)
        if source is not None and all(x is None for x in given):
            given = _of_rollout(source) if isinstance(source, Rollout) else _of_minari(source)
        elif source is not None or obs is None or action is None:
            raise ConfigError("Give a Rollout or a Minari data set, or else obs= and action=.")
        found = {name: _as_tensors(name, x) for name, x in zip(_COLUMNS, given, strict=True)}
        self.obs, self.action, self.reward, self.final_obs, *ends = found.values()
        self.terminated, self.truncated = (None if x is None else x != 0 for x in ends)
        for path, column in tree.paths(found).items():
            is_single = path in ("reward", "terminated", "truncated")
            if len(column) != len(self) or (is_single and column.ndim > 1):
                raise ConfigError(
                    f"There are {len(self):,} actions, but {path} has the shape "
                    f"{tuple(column.shape)}. Give one row for each action. The observation that "
                    "ends an episode belongs in final_obs."
                )

    def __len__(self) -> int:
        return len(tree.leaves(self.action)[0])

    def __repr__(self) -> str:
        return f"<Demonstrations of {len(self):,} steps>"

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically."""
        columns = {name: x for name, x in vars(self).items() if x is not None}
        tensors = {f"{i}": x.clone().contiguous() for i, x in enumerate(tree.leaves(columns))}
        layout = json.dumps(tree.unflatten(columns, tensors))
        with replacing(as_path(path)) as temporary:
            temporary.write_bytes(safetensors.torch.save(tensors, {_FORMAT: layout}))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` has written."""
        try:
            with safetensors.safe_open(as_path(path), "pt") as file:
                layout = json.loads((file.metadata() or {})[_FORMAT])
                columns = _with_tuples(tree.map(file.get_tensor, layout))
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise CheckpointError(
                f"{path} cannot be read as demonstrations ({brief(error)}). Give a file that "
                "Demonstrations.save has written."
            ) from error
        return cls(**columns)

    def fitted(self, observation_space: Space, action_space: Space) -> Self:
        """The same steps in the structure and the types of these spaces, or a `ConfigError` that
        says what does not fit. Entries of an observation that the space lacks are left out."""
        columns = dict(vars(self))
        for name, space in (("obs", observation_space), ("action", action_space)):
            columns[name] = _fitted(name, columns[name], space)
        if self.final_obs is not None:
            columns["final_obs"] = _fitted("final_obs", self.final_obs, observation_space)
        if masks.masked_choices(observation_space, action_space):
            mask, action = columns["obs"][masks.MASK].numpy(), columns["action"].numpy()
            if not (legal := masks.allows(mask, action, action_space)).all():
                raise ConfigError(
                    f"The action in row {legal.argmin()} is one that its action_mask forbids. "
                    "Give each action with the observation that it was chosen on."
                )
        return type(self)(**columns)


def read(given: object) -> Demonstrations:
    """From an agent's argument or setting: an object, a file's path, or `minari:ID`."""
    if isinstance(given, str) and given.startswith("minari:"):
        return Demonstrations(given.removeprefix("minari:"))
    if isinstance(given, str | os.PathLike):
        return Demonstrations.load(given)
    return given if isinstance(given, Demonstrations) else Demonstrations(given)


def _with_tuples(value: Tree) -> Tree:
    """JSON has made lists of them."""
    if isinstance(value, dict):
        return {key: _with_tuples(x) for key, x in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _of_rollout(rollout: Rollout) -> list[Tree]:
    """Slot by slot. An episode counts as cut short where its slot's valid steps break off."""
    valid = rollout.valid
    goes_on = torch.cat([valid[1:], torch.zeros_like(valid[:1])])
    columns = vars(rollout) | {"truncated": rollout.truncated | ~(goes_on | rollout.terminated)}
    return [tree.map(lambda x: x.transpose(0, 1)[valid.T], columns[name]) for name in _COLUMNS]


def _of_minari(source: Any) -> list[Tree]:
    if isinstance(source, str):
        try:
            source = require("minari", "minari").load_dataset(source)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Minari has no data set {source!r} here ({brief(error)}). Get it with `minari "
                "download`. To read a file of Surefoot's, use Demonstrations.load."
            ) from error
    if not hasattr(source, "iterate_episodes"):
        raise ConfigError(
            f"Demonstrations cannot be made from a {type(source).__name__}. Give a Rollout or a "
            "Minari data set, or else obs= and action=."
        )
    episodes = []
    for x in source.iterate_episodes():
        seen = _numeric_entries(x.observations)
        before, after = (tree.map(lambda y, s=s: y[s], seen) for s in (slice(-1), slice(1, None)))
        cut = x.truncations | ((np.arange(len(x)) == len(x) - 1) & ~x.terminations)
        episodes.append([before, x.actions, x.rewards, after, x.terminations, cut])
    if not episodes:
        raise ConfigError("This Minari data set has no episodes.")
    return tree.map(lambda *parts: np.concatenate(parts), *episodes)


def _numeric_entries(obs: Tree) -> Tree:
    """Minari gives text, such as MiniGrid's missions, as a list."""
    if not isinstance(obs, dict):
        return obs
    return {key: _numeric_entries(x) for key, x in obs.items() if not isinstance(x, list)}


def _as_tensors(name: str, value: Tree) -> Tree:
    """A list holds steps, so a list of dicts becomes a dict of arrays."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple):
        if isinstance(first := value[0], Mapping):
            value = {key: [step[key] for step in value] for key in first}
        else:
            value = tuple(map(list, zip(*value, strict=True)))
    if isinstance(value, Mapping):
        return {key: _as_tensors(f"{name}/{key}", x) for key, x in value.items()}
    if value is None or isinstance(value, tuple):
        return value and tuple(_as_tensors(f"{name}/{i}", x) for i, x in enumerate(value))
    try:
        column = host.to_tensor(host.to_host(value), host.CPU)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be one array of numbers: {brief(error)}") from error
    if not column.ndim or not len(column):
        raise ConfigError(f"{name} holds no steps. Give it a row for each.")
    if len(bad := (~column.isfinite()).nonzero()):
        raise ConfigError(f"{name} holds NaN or infinity in row {bad[0, 0]}. Leave that step out.")
    return column


def _fitted(name: str, given: Tree, space: Space) -> Tree:
    found, leaves = tree.paths(given), spaces.by_path(space)
    if leaves.keys() - found.keys() or (name == "action" and found.keys() != leaves.keys()):
        held, wanted = (
            "one array" if "" in x else f"the entries {list(x)}" for x in (found, leaves)
        )
        cure = " Record them in an env that is made in the same way, with the same action_mask."
        raise ConfigError(f"The recorded {name} is {held}, but the env's is {wanted}.{cure}")
    columns = [_fitted_leaf(f"{name}/{x}".rstrip("/"), found[x], leaves[x]) for x in leaves]
    return tree.unflatten(spaces.as_tree(space), columns)


def _fitted_leaf(name: str, column: Tensor, leaf: spaces.Leaf) -> Tensor:
    """An env's real observations often lie outside their declared bounds, so those may too."""
    values, (low, high) = column.numpy(), spaces.integer_range(leaf)
    dtype = spaces.tensor_dtype(leaf.dtype)
    if values.shape[1:] != leaf.shape and not values[0].size == 1 == np.prod(leaf.shape or ()):
        raise ConfigError(
            f"Each recorded {name} has the shape {values.shape[1:]}, but the env's is in {leaf}. "
            "Give one row a step, from an env with the same spaces."
        )
    values = values.reshape(len(values), *leaf.shape or ())
    if dtype.kind != "f" and (values != values.round()).any():
        kind = "images as uint8, unscaled" if is_image(leaf) else "whole numbers"
        raise ConfigError(f"The recorded {name} holds fractions, but {leaf} takes {kind}.")
    if name.startswith("action") or is_image(leaf) or not isinstance(leaf, Box):
        slack = _SLACK * (high.astype(float) - low).clip(max=1e3) if dtype.kind == "f" else 0
        if len(bad := np.argwhere((values < low - slack) | (values > high + slack))):
            raise ConfigError(
                f"The recorded {name} in row {bad[0, 0]} holds {values[tuple(bad[0])]:.4g}, which "
                f"is outside {leaf}. Give it in the env's units, and clipped as the env would."
            )
    return torch.from_numpy(values.astype(dtype))
