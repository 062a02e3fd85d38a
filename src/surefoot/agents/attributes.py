"""An algorithm's state is its attributes. This finds, moves, saves and restores them."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.agents import networks
from surefoot.bridge import host
from surefoot.core import snapshot, tree
from surefoot.core.errors import ConfigError, warn
from surefoot.core.tree import Tree
from surefoot.core.users_code import is_users
from surefoot.nn import Encoder, modes

_PLAIN = (bool, int, float, str, np.generic, np.ndarray, Tensor)
_CONSTANT = (torch.device, torch.dtype, os.PathLike, logging.Logger)
_SNAPSHOT, _LOST = "surefoot snapshot", "surefoot lost"
_ORIGIN = "_surefoot_origin"
"""A mark on the modules of a user's network: which module each is a copy of."""


class Inventory:
    """The modules and tensors among some attributes, and a quick test that they are still those."""

    def __init__(self, attributes: Mapping[str, Tree]) -> None:
        parts = tree.leaves(list(attributes.values()))
        roots = [part for part in parts if isinstance(part, nn.Module)]
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        tensors = [part for part in parts if isinstance(part, Tensor)]
        tables: list[Mapping[str, object]] = []
        self.multiplications = 0
        """Roughly those that one row takes through all the modules."""
        for module in self.modules:
            reuse = 400 if isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) else 1
            self.multiplications += reuse * sum(x.numel() for x in module.parameters(recurse=False))
            tensors += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            tables += [module._modules, module._parameters, module._buffers]
        marks = [vars(module) for module in self.modules]
        evaluated = [networks.EVALUATED in x or not x.get(networks.TRAINS, True) for x in marks]
        self._evaluated = list(itertools.compress(marks, evaluated))
        self._switches = [
            (x, "training") for x, off in zip(marks, evaluated, strict=True) if not off
        ]
        self._switches += [(x, networks.NOISE) for x in marks if networks.NOISE in x]
        self.training = False
        self.with_statistics = networks.with_statistics(self.modules)
        self.tensors = list(dict.fromkeys(tensors))
        self._size = len(attributes)
        self._parts = {k: v for k, v in attributes.items() if isinstance(v, (nn.Module, Tensor))}
        self._requires_grad = [tensor.requires_grad for tensor in self.tensors]
        self._entries = [
            (table, name, value)
            for table in tables
            for name, value in table.items()
            if isinstance(value, (nn.Module, Tensor))
        ]

    def is_current(self, attributes: Mapping[str, Tree]) -> bool:
        """False once a module or tensor has been added, replaced, frozen or thawed."""
        return (
            len(attributes) == self._size
            and all(attributes.get(name) is part for name, part in self._parts.items())
            and all(name in table and table[name] is value for table, name, value in self._entries)
            and self._requires_grad == [tensor.requires_grad for tensor in self.tensors]
        )

    def shared_by_ranks(self, is_new: bool) -> list[Tensor]:
        """The parameters and, in a new agent, any random constants of the user's networks."""
        parameters = [x for x in self.tensors if isinstance(x, nn.Parameter)]
        encoders = [module for module in self.modules if is_new and isinstance(module, Encoder)]
        return [*parameters, *(x for encoder in encoders for x in encoder.buffers())]

    def set_training(self, training: bool) -> None:
        """Set the mode of the algorithm's own modules, and the noise of a user's networks."""
        self.training = training
        for table, name in self._switches:
            table[name] = training  # Module.train() is too slow for every step
        for table in self._evaluated:
            table["training"] = False


def mark_users_network(network: object) -> None:
    """Mark the parts of a user's network that are to stay in evaluation mode, in any copy too.

    An agent at rest leaves every part in that mode. So one that has trained under an agent before
    trains again, unless its parameters have been frozen since.
    """
    if isinstance(network, nn.Module):
        if modes.users_dtype.get() != torch.float32:
            network.float()
        for module in network.modules():
            parameters = list(module.parameters()) or list(network.parameters())
            learns = not parameters or any(x.requires_grad for x in parameters)
            vars(module)[networks.TRAINS] = module.training or (
                vars(module).get(networks.TRAINS, False) and learns
            )
            vars(module)[_ORIGIN] = id(module)


def check_kept(given: Mapping[str, nn.Module], modules: Sequence[nn.Module]) -> None:
    """Refuse a network that `build` has dropped."""
    origins = {vars(module).get(_ORIGIN) for module in modules}
    for name, network in given.items():
        if isinstance(network, nn.Module) and origins.isdisjoint(map(id, network.modules())):
            raise ConfigError(
                f"The network {name!r} has no effect, since the algorithm has kept neither it nor "
                "a copy. Leave it out of networks."
            )


def to_device(value: Tree, device: torch.device) -> Tree:
    """Move an attribute. Modules and parameters stay the objects that an optimiser knows."""

    def move(leaf: object) -> object:
        if isinstance(leaf, nn.Parameter):
            nn.ParameterList([leaf]).to(device)
        elif isinstance(leaf, (nn.Module, Tensor)):
            return leaf.to(device)
        return leaf

    movable = any(isinstance(leaf, (nn.Module, Tensor)) for leaf in tree.leaves(value))
    return tree.map(move, value) if movable else value


def capture(attributes: Mapping[str, Tree]) -> dict[str, Tree]:
    """The attributes' state, as trees of tensors and plain values. The tensors are not copies."""
    captured = {}
    for name, value in attributes.items():
        if _savable(value):
            captured[name] = tree.map(lambda x: dict(x.state_dict()) if _stateful(x) else x, value)
        elif not callable(value) or is_users(type(value)):
            captured[name] = {_SNAPSHOT: (held := snapshot.snapshot(value))}
            if snapshot.kinds(held) != {snapshot.FOREIGN} or isinstance(value, _CONSTANT):
                continue
            if isinstance(value, Iterator):
                captured[name] = {_SNAPSHOT: held, _LOST: True}
            else:
                warn(
                    f"The agent's attribute {name!r} ({type(value).__name__}) is not saved. If it "
                    "changes as the agent learns, give it state_dict() and load_state_dict()."
                )
    return captured


def lost(saved: Mapping[str, Tree]) -> list[str]:
    """The attributes whose state could not be saved, and is sure to matter."""
    return [name for name, x in saved.items() if isinstance(x, dict) and _LOST in x]


def restore(current: Tree, saved: Tree, device: torch.device, *, resized: bool = False) -> Tree:
    """An attribute with its saved state, loaded in place where it is a module or a tensor.

    With `resized`, the number of envs has changed, and buffers that depend on it stay fresh.
    """
    if isinstance(saved, dict) and _SNAPSHOT in saved:
        return snapshot.restore(current, saved[_SNAPSHOT], device)
    if isinstance(current, nn.Module):
        fresh = {name: x for name, x in current.named_buffers(remove_duplicate=False) if resized}
        kept = {
            name: x for name, x in fresh.items() if name in saved and x.shape != saved[name].shape
        }
        current.load_state_dict(saved | kept)
    elif _stateful(current):
        current.load_state_dict(saved)
    elif isinstance(current, Tensor) and current.shape == saved.shape:
        with torch.no_grad():
            current.copy_(saved)
    elif isinstance(current, Tensor) and resized:
        pass  # its shape follows the number of envs
    elif any(_stateful(x) or isinstance(x, nn.Parameter) for x in tree.leaves(current)):
        if isinstance(current, Tensor):
            raise ValueError(f"a parameter has shape {current.shape}, not {saved.shape}")
        return tree.map(lambda a, b: restore(a, b, device, resized=resized), current, saved)
    else:
        return tree.map(lambda x: host.to_tensor(x, device) if torch.is_tensor(x) else x, saved)
    return current


def _savable(value: Tree) -> bool:
    """Whether it is stored as it is, and not as a snapshot, which copies."""
    if type(value) in (dict, list, tuple):
        return all(map(_savable, value.values() if type(value) is dict else value))
    return value is None or _stateful(value) or isinstance(value, _PLAIN)


def _stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
