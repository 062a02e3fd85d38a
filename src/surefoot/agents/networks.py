"""The rule for the modes of a user's network, which is any module within an `Encoder`.

It is in evaluation mode for every action, target and loss, so all see the same function. Its
statistics, such as BatchNorm's, move only between iterations, as a normaliser's do. Noise, such as
Dropout, is on in those passes of an iteration that take gradients.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import nn

from surefoot.agents import distributed
from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree
from surefoot.nn import Encoder, Normalizer

TRAINS, EVALUATED, NOISE = "_surefoot_trains", "_surefoot_evaluated", "_surefoot_noise"
"""Marks on a module: whether it may leave evaluation mode, follows the rule, and adds noise now."""

_ROWS, _FEWEST_ROWS = 256, 8
_STEPS_A_PASS, _MOST_PASSES = 8, 32


def adopt(modules: Sequence[nn.Module], space: Space, quiet: Collection[nn.Module]) -> None:
    """Put under the rule the networks that encode `space`. Those that are `quiet` get no noise."""
    entries = spaces.by_path(space).items()
    for encoder in (x for x in modules if isinstance(x, Encoder) and x.module is not None):
        if any(entry not in entries for entry in spaces.by_path(encoder._seen_space).items()):
            continue
        is_frozen = {x.requires_grad for x in encoder.parameters()} == {False}  # as a target is
        for module in list(encoder.modules())[1:]:
            if isinstance(module, nn.RNNBase) and not module.dropout:
                continue  # cuDNN gives its gradients only in training mode
            marks, module.training = vars(module), False
            marks[EVALUATED] = True
            marks.pop(NOISE, None)
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                # Without statistics, an action would depend on the others in its batch.
                zeros = torch.zeros(module.num_features)
                module.running_mean, module.running_var = zeros, zeros + 1
                module.num_batches_tracked, module.track_running_stats = torch.tensor(0), True
            if marks[TRAINS] and _adds_noise(module) and not (is_frozen or module in quiet):
                marks[NOISE] = False
                if _begin_noise not in module._forward_pre_hooks.values():
                    module.register_forward_pre_hook(_begin_noise)
                    module.register_forward_hook(_end_noise)


def with_statistics(modules: Sequence[nn.Module]) -> list[Encoder]:
    """One encoder for each network that keeps statistics."""
    return [*{x.module: x for x in modules if isinstance(x, Encoder) and _learning(x)}.values()]


class ObservationSample:
    """A uniform sample of all that an agent has seen, from which its networks take statistics."""

    def __init__(self, space: Space, device: torch.device) -> None:
        self._rows, self._seen = host.move(spaces.zeros(space, _ROWS), device), 0

    @torch.no_grad()
    def add(self, rollout: Rollout) -> None:
        """Reservoir sampling, with random numbers of its own."""
        valid = np.flatnonzero(host.to_host(rollout.valid))
        order = self._seen + np.arange(len(valid))
        drawn = np.random.default_rng(self._seen).integers(order + 1)
        places = np.where(order < _ROWS, order, drawn)
        moves = dict(zip(places[places < _ROWS], valid[places < _ROWS], strict=True))

        def replace(rows: Tree, obs: Tree) -> None:
            rows[list(moves)] = obs.flatten(0, 1)[list(moves.values())].to(rows.dtype)

        tree.map(replace, self._rows, rollout.obs)
        self._seen += len(valid)

    @torch.no_grad()
    def teach(self, encoders: Sequence[Encoder], modules: Sequence[nn.Module], steps: int) -> None:
        """Show the sample to each encoder in training mode, once for every few new `steps`."""
        normalizer = next((x for x in modules if isinstance(x, Normalizer)), nn.Identity())
        obs = normalizer(tree.map(lambda x: x[: self._seen], self._rows))
        passes = min(max(steps // _STEPS_A_PASS, 1), _MOST_PASSES) * (self._seen >= _FEWEST_ROWS)
        for encoder in encoders:
            for module in (learning := _learning(encoder)):
                module.training = True
            for _ in range(passes):
                encoder(obs)
            for module in learning:
                module.training = False
            distributed.share(encoder.buffers())

    def state_dict(self) -> dict[str, Tree]:
        return {"rows": self._rows, "seen": self._seen}

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        tree.map(lambda rows, saved: rows.copy_(saved), self._rows, state["rows"])
        self._seen = state["seen"]


def _learning(encoder: Encoder) -> list[nn.Module]:
    """The modules within that may keep statistics."""
    adopted = (x for x in encoder.modules() if EVALUATED in vars(x) and vars(x)[TRAINS])
    return [x for x in adopted if any(True for _ in x.buffers(recurse=False))]


def _adds_noise(module: nn.Module) -> bool:
    """Whether it reads its mode, and has no statistics that it might move."""
    code = getattr(getattr(module.forward, "__func__", None), "__code__", None)
    return code is not None and "training" in code.co_names and not list(module.buffers())


def _begin_noise(module: Any, inputs: object) -> None:
    if getattr(module, NOISE, False) and torch.is_grad_enabled():
        module.training = True


def _end_noise(module: Any, inputs: object, output: object) -> None:
    if getattr(module, NOISE, False) and torch.is_grad_enabled():
        module.training = False
