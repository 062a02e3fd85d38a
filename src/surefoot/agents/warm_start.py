"""A new agent takes on another's networks and normalisers, layer by layer where they fit."""

from collections.abc import Iterable, Mapping

import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.agents.config import AgentConfig
from surefoot.agents.replay.buffer import ReplayBuffer
from surefoot.checkpoints import file
from surefoot.checkpoints.file import Checkpoint
from surefoot.core import machine, spaces, tree
from surefoot.core.errors import CheckpointError, notify, warn
from surefoot.core.files import PathLike
from surefoot.core.tree import Tree
from surefoot.nn import Actor, Adam, Normalizer, Policy, Recurrence, RewardNormalizer

Tensors = dict[str, Tensor]

_CHANGE_MEANING = ("activation", "actor_keys", "normalize_observations", "recurrent", "use_sde")
"""Settings that change what a policy's weights do, though they may keep their shapes."""
_REWARD_MEMORY = 10_000
"""The old rewards' spread counts for no more steps than this, so that new rewards outweigh it."""


@torch.no_grad()
def warm_start(
    path: PathLike,
    policy: nn.Module,
    attributes: Mapping[str, Tree],
    config: AgentConfig,
    action_space: Space,
) -> None:
    """Copy what fits from a checkpoint into an agent's policy and attributes, and say so."""
    content = file.read(file.locate(path))
    parts = {"policy": policy} | tree.paths(dict(attributes))
    match = _Match(_learnt_tensors(parts), _saved_tensors(content, policy))
    source = f"{content['agent']} on {content['env']['name']}"
    if not match.fitting:
        raise CheckpointError(
            f"Nothing in {path} ({source}) fits this agent: {match.why_unfit(match.own)}. Give it "
            "the same spaces and net_arch."
        )
    equal_pairs = _equal_pairs(parts)
    taken = {match.own[name].copy_(match.saved[name]) for name in match.fitting}
    for original, copy in equal_pairs:
        if taken & set(parts[original].parameters()) and not taken & set(parts[copy].parameters()):
            parts[copy].load_state_dict(parts[original].state_dict())
            match.fitting |= {name for name in match.own if _part_of(name) == copy}
    for part in parts.values():
        if isinstance(part, RewardNormalizer):
            part.moments.count.clamp_(max=_REWARD_MEMORY)
    if machine.rank() == 0:
        notify(f"warm start from {path} ({source}, step {content['steps']:,}): {match.summary()}")
        changes = match.policy_changes(policy) + _changed_meanings(content, config, action_space)
        if changes:
            warn(f"This agent will not act as the one in {path} did: {'; '.join(changes)}.")


class _Match:
    """An agent's `own` tensors, the `saved` ones, and the names of those that fit.

    A layer fits whole or not at all, since a bias is nothing without its weights.
    """

    def __init__(self, own: Tensors, saved: Tensors) -> None:
        self.own, self.saved = own, saved
        layer = {name: (_layer_of(name), isinstance(x, nn.Parameter)) for name, x in own.items()}
        unfit = {layer[k] for k in own if k not in saved or saved[k].shape != own[k].shape}
        self.fitting = {name for name in own if layer[name] not in unfit}

    def summary(self) -> str:
        took, fresh = [], []
        for part in dict.fromkeys(map(_part_of, self.own)):
            left = self._left_in(part)
            if any(_part_of(name) == part for name in self.fitting):
                took.append(f"part of {part}" if left else part)
                what = _list_layers(left)
            else:
                what = part
            if left:
                fresh.append(f"{what} ({self.why_unfit(left)})")
        return f"took {', '.join(took)}." + (f" Did not fit: {'; '.join(fresh)}." if fresh else "")

    def why_unfit(self, names: Iterable[str]) -> str:
        for name in names:
            if name in self.saved and self.saved[name].shape != self.own[name].shape:
                here, there = list(self.own[name].shape), list(self.saved[name].shape)
                return f"{name} is {here} here and {there} there"
        return "not in the file"

    def policy_changes(self, policy: nn.Module) -> list[str]:
        changes = []
        if left := self._left_in("policy"):
            changes.append(f"{_list_layers(left)} did not fit")
        known = {f"policy/{name}" for name in policy.state_dict()}
        if unused := [x for x in self.saved if _part_of(x) == "policy" and x not in known]:
            changes.append(f"it has no {_list_layers(unused)}")
        return changes

    def _left_in(self, part: str) -> list[str]:
        return [name for name in self.own if _part_of(name) == part and name not in self.fitting]


def _learnt_tensors(parts: Mapping[str, object]) -> Tensors:
    """The tensors that hold what has been learnt, each once, under names like `critic/0.bias`."""
    found: dict[Tensor, str] = {}
    for path, part in parts.items():
        if isinstance(part, nn.Parameter) and part.requires_grad:  # a fixed one is a setting
            found.setdefault(part, path)
        for prefix, module in part.named_modules() if isinstance(part, nn.Module) else ():
            if isinstance(module, (Adam, Recurrence, ReplayBuffer, RewardNormalizer)):
                continue  # these hold the state of a run; a normaliser's moments come as a child
            tensors = dict(module.named_parameters(prefix, recurse=False))
            if not isinstance(module, Actor):  # whose buffer is each slot's noise
                tensors |= module.named_buffers(prefix, recurse=False)
            for name, tensor in tensors.items():
                if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                    found.setdefault(tensor, f"{path}/{name}")
    return {name: tensor for tensor, name in found.items()}


def _saved_tensors(content: Checkpoint, policy: nn.Module) -> Tensors:
    attributes = content["training"][0]["attributes"] if content["training"] else {}
    leaves = tree.paths(attributes | {"policy": content["policy"]})
    saved = {name: value for name, value in leaves.items() if isinstance(value, Tensor)}
    if isinstance(policy, Policy):
        # A normaliser numbers the observation's entries, and the new one may have other entries.
        prefix, new = "policy/normalizer.moments.", policy.normalizer.index
        moments = {name: saved.pop(name) for name in list(saved) if name.startswith(prefix)}
        old = list(Normalizer(spaces.from_json(content["observation_space"])).index)
        for name, value in moments.items():
            index, _, field = name.removeprefix(prefix).partition(".")
            if old[int(index)] in new:
                saved[f"{prefix}{new[old[int(index)]]}.{field}"] = value
    return saved


def _equal_pairs(parts: Mapping[str, object]) -> list[tuple[str, str]]:
    """Pairs of modules that start equal, such as a network and its target, and should stay so."""
    states = {
        path: part.state_dict()
        for path, part in parts.items()
        if isinstance(part, nn.Module) and any(True for _ in part.parameters())
    }

    def equal(a: Tensors, b: Tensors) -> bool:
        return a.keys() == b.keys() and all(
            isinstance(a[key], Tensor) and torch.equal(a[key], b[key]) for key in a
        )

    return [(a, b) for a in states for b in states if a != b and equal(states[a], states[b])]


def _changed_meanings(content: Checkpoint, config: AgentConfig, action_space: Space) -> list[str]:
    changes = []
    old, new = content["config"], vars(config)
    for key in _CHANGE_MEANING:
        if key in old and key in new and old[key] != new[key]:
            changes.append(f"{key} is {new[key]!r}, and was {old[key]!r}")
    old_space = spaces.from_json(content["action_space"])
    if not spaces.same(old_space, action_space):
        changes.append(f"its actions are in {action_space}, and were in {old_space}")
    return changes


def _part_of(name: str) -> str:
    """The agent's attribute that holds this tensor."""
    return name.rpartition("/")[0] or name


def _layer_of(name: str) -> str:
    layer = name.rpartition(".")[0]
    return layer if "/" in layer else _part_of(name)


def _list_layers(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(_layer_of, names)))
