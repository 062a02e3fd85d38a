"""A new agent takes on another's networks and normalisers, layer by layer where they fit."""

from collections.abc import Iterable, Mapping

import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor, nn

from surefoot.agents.config import AgentConfig
from surefoot.agents.replay.buffer import ReplayBuffer
from surefoot.checkpoints import file
from surefoot.checkpoints.file import Checkpoint
from surefoot.core import machine, spaces, tree
from surefoot.core.errors import CheckpointError, notify
from surefoot.core.files import PathLike
from surefoot.core.tree import Tree
from surefoot.nn import Actor, Adam, Normalizer, Policy, Recurrence, RewardNormalizer

Tensors = dict[str, Tensor]

_CHANGE_MEANING = ("activation", "normalize_observations", "mask_actions")
"""Settings that change what a policy's weights do, though they keep their shapes."""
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
    unfit, source = _unfit(own, saved), f"{content['agent']} on {content['env']['name']}"
    if len(unfit) == len(own):
        raise CheckpointError(
            f"Nothing in {path} ({source}) fits this agent. Give it the same spaces and net_arch."
            + _summary(own, unfit)
        )
    if changes := _changed_meanings(content, config, same_layers=not _policy_layers(unfit)):
        raise CheckpointError(
            f"The weights in {path} ({source}) would mean something else in this agent. Give it "
            f"the settings that they were learnt with: {', '.join(changes)}."
        )
    equal_pairs = _equal_pairs(parts)
    taken = {own[name].copy_(saved[name]) for name in own if name not in unfit}
    for original, copy in equal_pairs:
        if taken & set(parts[original].parameters()) and not taken & set(parts[copy].parameters()):
            parts[copy].load_state_dict(parts[original].state_dict())
            unfit = {name: reason for name, reason in unfit.items() if _part_of(name) != copy}
    for part in parts.values():
        if isinstance(part, RewardNormalizer):
            part.moments.count.clamp_(max=_REWARD_MEMORY)
    if machine.rank() != 0:
        return

    summary, known = _summary(own, unfit), {f"policy/{name}" for name in policy.state_dict()}
    if layers := _policy_layers(name for name in saved if name not in known):
        summary += f" This agent has no {layers}."
    if not spaces.same(old_space := spaces.from_json(content["action_space"]), action_space):
        summary += f" Its actions are in {action_space}, and were in {old_space}."
    notify(f"warm start from {path} ({source}, step {content['steps']:,}): {summary}")


def _unfit(own: Tensors, saved: Tensors) -> dict[str, str]:
    """The agent's tensors that cannot be taken, each with the reason.

    A layer fits whole or not at all, since a bias is nothing without its weights.
    """
    layers = {name: (_layer_of(name), isinstance(x, nn.Parameter)) for name, x in own.items()}
    reasons: dict[tuple[str, bool], str] = {}
    for name, layer in layers.items():
        if name not in saved:
            reasons.setdefault(layer, "not in the file")
        elif (here := list(own[name].shape)) != (there := list(saved[name].shape)):
            reasons.setdefault(layer, f"{name} is {here} here and {there} there")
    return {name: reasons[layer] for name, layer in layers.items() if layer in reasons}


def _summary(own: Tensors, unfit: Mapping[str, str]) -> str:
    """The parts that gave something, and then those parts or layers of them that did not."""
    took = dict.fromkeys(_part_of(name) for name in own if name not in unfit)
    fresh: dict[str, str] = {}
    for name, reason in unfit.items():
        fresh.setdefault(_layer_of(name) if _part_of(name) in took else _part_of(name), reason)
    left = "; ".join(f"{name} ({reason})" for name, reason in fresh.items())
    return (f"took {', '.join(took)}." if took else "") + (f" Did not fit: {left}." if left else "")


def _learnt_tensors(parts: Mapping[str, object]) -> Tensors:
    """The tensors that hold what has been learnt, each once, under names like `critic/0.bias`."""
    found: dict[Tensor, str] = {}
    for path, part in parts.items():
        if isinstance(part, nn.Parameter) and part.requires_grad:  # a fixed one is a setting
            found.setdefault(part, path)
        if not isinstance(part, nn.Module) or isinstance(part, Adam):  # SOAP's has parts
            continue
        for prefix, module in part.named_modules():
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


def _changed_meanings(content: Checkpoint, config: AgentConfig, same_layers: bool) -> list[str]:
    """The old values of such settings. Other entries count if they are of the same size."""
    old, new = content["config"], vars(config)
    changed = [key for key in _CHANGE_MEANING if old.get(key, new[key]) != new[key]]
    space = spaces.from_json(content["observation_space"])
    if same_layers and isinstance(space, Dict) and config.actor_keys:
        changed += ["actor_keys"] * (set(old["actor_keys"] or space) != set(config.actor_keys))
    return [f"{key}={old[key]!r}" for key in changed]


def _part_of(name: str) -> str:
    """The agent's attribute that holds this tensor."""
    return name.rpartition("/")[0] or name


def _layer_of(name: str) -> str:
    layer = name.rpartition(".")[0]
    return layer if "/" in layer else _part_of(name)


def _policy_layers(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(_layer_of(x) for x in names if _part_of(x) == "policy"))
