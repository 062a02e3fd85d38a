"""An algorithm's state is its attributes. This finds and moves them."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from surefoot.agents import networks
from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.nn import Encoder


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
        follows = [x.get(networks.TRAINS, True) and networks.EVALUATED not in x for x in marks]
        self._switches = [(x, "training") for x in itertools.compress(marks, follows)]
        self._switches += [(vars(x), networks.NOISE) for x in networks.noisy(self.modules)]
        self._evaluated = [x for x, trains in zip(marks, follows, strict=True) if not trains]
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

    def parameter_writes(self) -> int:
        """A count that grows when a parameter is changed."""
        return sum(x._version for x in self.tensors if isinstance(x, nn.Parameter))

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
