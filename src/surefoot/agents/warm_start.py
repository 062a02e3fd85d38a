"""A new agent takes on another's networks and normalisers, layer by layer where they fit."""

import collections
from collections.abc import Iterable, Mapping

import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.agents.config import AgentConfig
from surefoot.agents.replay.buffer import ReplayBuffer
from surefoot.checkpoints import file
from surefoot.checkpoints.file import Checkpoint
from surefoot.core import ranks, spaces, tree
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
    own, saved = _learnt_tensors(parts), _saved_tensors(content, policy)
    fitting = {name for layer in _layers(own) if _fits(layer, own, saved) for name in layer}
    if not fitting:
        raise CheckpointError(
            f"Nothing in {path} ({content['agent']} on {content['env']['name']}) fits this agent: "
            f"{_why_unfit(own, own, saved)}. Give it the same spaces and net_arch."
        )
    equal_pairs = _equal_pairs(parts)
    for name in fitting:
        own[name].copy_(saved[name])
    taken = {own[name] for name in fitting}
    for original, copy in equal_pairs:
        if taken & set(parts[original].parameters()) and not taken & set(parts[copy].parameters()):
            parts[copy].load_state_dict(parts[original].state_dict())
            fitting |= {name for name in own if _part_of(name) == copy}
    for part in parts.values():
        if isinstance(part, RewardNormalizer):
            part.moments.count.clamp_(max=_REWARD_MEMORY)
    if ranks.rank() == 0:
        source = f"{content['agent']} on {content['env']['name']}, step {content['steps']:,}"
        notify(f"warm start from {path} ({source}): {_summary(own, saved, fitting)}")
        changes = _changed_layers(policy, own, saved, fitting)
        changes += _changed_meanings(content, config, action_space)
        if changes:
            warn(f"This agent will not act as the one in {path} did: {'; '.join(changes)}.")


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


def _layers(own: Tensors) -> Iterable[list[str]]:
    """The names that go together or not at all: a bias is nothing without its weights."""
    layers = collections.defaultdict(list)
    for name, tensor in own.items():
        layers[_layer_of(name), isinstance(tensor, nn.Parameter)].append(name)
    return layers.values()


def _fits(names: Iterable[str], own: Tensors, saved: Tensors) -> bool:
    return all(name in saved and saved[name].shape == own[name].shape for name in names)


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


def _summary(own: Tensors, saved: Tensors, fitting: set[str]) -> str:
    by_part = collections.defaultdict(list)
    for name in own:
        by_part[_part_of(name)].append(name)
    took, fresh = [], []
    for part, names in by_part.items():
        left = [name for name in names if name not in fitting]
        if len(left) < len(names):
            took.append(f"part of {part}" if left else part)
        if left:
            what = part if left == names else _listed(map(_layer_of, left))
            fresh.append(f"{what} ({_why_unfit(left, own, saved)})")
    return f"took {', '.join(took)}." + (f" Did not fit: {'; '.join(fresh)}." if fresh else "")


def _why_unfit(names: Iterable[str], own: Tensors, saved: Tensors) -> str:
    for name in names:
        if name in saved and saved[name].shape != own[name].shape:
            return f"{name} is {list(own[name].shape)} here and {list(saved[name].shape)} there"
    return "not in the file"


def _changed_layers(
    policy: nn.Module, own: Tensors, saved: Tensors, fitting: set[str]
) -> list[str]:
    changes = []
    if left := [name for name in own if _part_of(name) == "policy" and name not in fitting]:
        changes.append(f"{_listed(map(_layer_of, left))} did not fit")
    known = {f"policy/{name}" for name in policy.state_dict()}
    if unused := [name for name in saved if _part_of(name) == "policy" and name not in known]:
        changes.append(f"it has no {_listed(map(_layer_of, unused))}")
    return changes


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
    return name.rpartition("/")[0] or name


def _layer_of(name: str) -> str:
    layer = name.rpartition(".")[0]
    return layer if "/" in layer else _part_of(name)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
