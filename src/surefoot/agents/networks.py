"""The modes of a user's own networks. One rule serves every algorithm.

A network is in evaluation mode for every action, target and loss, so all see the same function.
Its statistics, such as BatchNorm's, move only between iterations, as a normaliser's do. Noise that
keeps no statistics, such as Dropout, is on in those passes of an iteration that take gradients.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from surefoot.agents import distributed
from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, brief
from surefoot.core.records import Rollout
from surefoot.core.tree import Tree
from surefoot.nn import Encoder, Normalizer
from surefoot.nn.modes import users_defaults

# These marks are attributes of modules, so that a copy, such as a target, has them too.
TRAINS = "_surefoot_trains"
"""False on a module that was given in evaluation mode, and so stays in it."""
EVALUATED = "_surefoot_evaluated"
"""On each module of a network that follows this file's rule."""
NOISE = "_surefoot_noise"
"""On a module that may add noise: whether an iteration is learning."""
_ROOT, _ORIGIN, _QUIET = "_surefoot_root", "_surefoot_origin", "_surefoot_quiet"

_SAMPLE_ROWS, _FEWEST_ROWS = 256, 8
_STEPS_A_PASS, _MOST_PASSES = 8, 32


def adopt(name: str, network: nn.Module) -> None:
    """Prepare a user's network, before `build` can copy it.

    An agent at rest leaves every part in evaluation mode. So one that has trained under an agent
    before trains again, unless its parameters have been frozen since.
    """
    _make_trainable(network)
    takes_observations = name in ("actor", "critic")  # others are the algorithm's own affair
    for module in network.modules():
        marks, parameters = vars(module), list(module.parameters()) or list(network.parameters())
        learns = not parameters or any(x.requires_grad for x in parameters)
        marks[TRAINS] = module.training or (marks.get(TRAINS, False) and learns)
        marks[_ORIGIN], marks[_QUIET] = id(module), False
        # cuDNN gives gradients only in training mode, which changes nothing else in such a cell.
        if takes_observations and not (isinstance(module, nn.RNNBase) and not module.dropout):
            marks[EVALUATED] = True
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                _track_statistics(module)
            if _reads_mode(type(module)) and not _has_buffers(module) and NOISE not in marks:
                marks[NOISE] = False
                module.register_forward_pre_hook(_begin_noise)
                module.register_forward_hook(_end_noise)
    if takes_observations:
        vars(network)[_ROOT] = True
        network.eval()


def adopt_encoded(modules: Sequence[nn.Module], space: Space) -> None:
    """The rule is also for a network that `build` itself gives to an encoder of observations."""
    for encoder in (x for x in modules if isinstance(x, Encoder)):
        network, seen = encoder.module, spaces.by_path(encoder._seen_space).items()
        if network is None or any(EVALUATED in vars(x) for x in network.modules()):
            continue
        if all(entry in spaces.by_path(space).items() for entry in seen):
            adopt("actor", network)
            vars(network)[_ORIGIN] = None  # it may be a copy


def check(networks: Mapping[str, nn.Module], modules: Sequence[nn.Module]) -> None:
    """Refuse a network that is not among an agent's `modules`."""
    origins = {vars(module).get(_ORIGIN) for module in modules}
    for name, network in networks.items():
        if isinstance(network, nn.Module) and origins.isdisjoint(map(id, network.modules())):
            raise ConfigError(
                f"The network {name!r} has no effect, since the algorithm has kept neither it nor "
                "a copy. Leave it out of networks."
            )


def silence(module: nn.Module) -> None:
    """Keep Dropout and its like off in all of the user's networks within `module`."""
    for part in module.modules():
        vars(part)[_QUIET] = True


def noisy(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that add noise while an iteration learns. A frozen copy, such as a target, does not."""
    parts = [x for network in _networks(modules) if _learns(network) for x in network.modules()]
    return [x for x in parts if NOISE in vars(x) and vars(x)[TRAINS] and not vars(x)[_QUIET]]


def with_statistics(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The user's networks, and their copies, that may learn without gradients."""
    return [x for x in _networks(modules) if any(map(_keeps_statistics, x.modules()))]


class ObservationSample:
    """A uniform sample of all that an agent has seen, from which its networks take statistics."""

    def __init__(self, space: Space, device: torch.device) -> None:
        def empty(leaf: spaces.Leaf) -> Tensor:
            return host.to_tensor(spaces.zeros(leaf, _SAMPLE_ROWS), device)

        self._rows, self._seen, self._new = tree.map(empty, spaces.as_tree(space)), 0, 0
        self._weights: dict[nn.Module, list[float]] = {}
        """A checksum of each frozen copy's weights, as the iteration began."""

    @torch.no_grad()
    def add(self, rollout: Rollout) -> None:
        """Reservoir sampling, with random numbers of its own."""
        valid = np.flatnonzero(host.to_host(~rollout.info["diverged"]))
        order = self._seen + np.arange(len(valid))
        drawn = np.random.default_rng(self._seen).integers(order + 1)
        places = np.where(order < _SAMPLE_ROWS, order, drawn)
        kept = places < _SAMPLE_ROWS
        sources = dict(zip(places[kept].tolist(), valid[kept].tolist(), strict=True))

        def replace(rows: Tensor, obs: Tensor) -> None:
            rows[list(sources)] = obs.flatten(0, 1)[list(sources.values())].to(rows.dtype)

        if sources:
            tree.map(replace, self._rows, rollout.obs)
        self._seen, self._new = self._seen + len(valid), self._new + len(valid)

    def begin_iteration(self, networks: Sequence[nn.Module]) -> None:
        self._new, self._weights = 0, {x: _checksum(x) for x in networks if not _learns(x)}

    @torch.no_grad()
    def teach(self, networks: Sequence[nn.Module], modules: Sequence[nn.Module]) -> None:
        """Show the sample to each network in training mode, once for every few new steps.

        A frozen copy takes part only if its weights have moved, as a target's do.
        """
        obs = tree.map(lambda x: x[: self._seen], self._rows)
        obs = next((x for x in modules if isinstance(x, Normalizer)), nn.Identity())(obs)
        encoders = {x.module: x for x in modules if isinstance(x, Encoder)}
        passes = min(max(self._new // _STEPS_A_PASS, 1), _MOST_PASSES)
        for network in networks:
            is_fixed = network in self._weights and self._weights[network] == _checksum(network)
            if self._seen >= _FEWEST_ROWS and not is_fixed:
                _show(network, encoders.get(network, network), obs, passes)
            distributed.share(network.buffers())

    def state_dict(self) -> dict[str, Tree]:
        return {"rows": self._rows, "seen": self._seen}

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        tree.map(lambda rows, saved: rows.copy_(saved), self._rows, state["rows"])
        self._seen = state["seen"]


def _show(network: nn.Module, encoder: nn.Module, obs: Tree, passes: int) -> None:
    """Run `encoder`, which is the network or holds it, with the statistics free to move."""
    learning = list(filter(_keeps_statistics, network.modules()))
    try:
        for module in learning:
            module.training = True
        for _ in range(passes):
            encoder(tree.map(torch.clone, obs))
    except (TypeError, RuntimeError) as error:
        raise ConfigError(
            f"The network {type(network).__name__} fails on a batch of observations in training "
            f"mode ({brief(error)}). If it takes something else, give it another name in the "
            "algorithm's network_names."
        ) from error
    finally:
        for module in learning:
            module.training = False


def _begin_noise(module: Any, inputs: object) -> None:
    if module._surefoot_noise and torch.is_grad_enabled():
        module.training = True


def _end_noise(module: Any, inputs: object, output: object) -> None:
    if module._surefoot_noise and torch.is_grad_enabled():
        module.training = False


def _track_statistics(norm: nn.modules.batchnorm._BatchNorm) -> None:
    """Without them, what it makes of an observation would depend on the others in the batch."""
    norm.running_mean, norm.running_var = (
        torch.zeros(norm.num_features),
        torch.ones(norm.num_features),
    )
    norm.num_batches_tracked, norm.track_running_stats = torch.tensor(0), True
    norm.register_load_state_dict_pre_hook(_keep_own_statistics)


def _keep_own_statistics(
    norm: nn.Module, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """The weights that it is given may have been saved without any."""
    for name, buffer in norm.named_buffers():
        state.setdefault(prefix + name, buffer)


def _make_trainable(network: nn.Module) -> None:
    """Undo what PyTorch's global modes did to a network as it was made."""
    tensors = (*network.parameters(), *network.buffers())
    if any(not nn.parameter.is_lazy(x) and x.is_inference() for x in tensors):
        for module in network.modules():
            for name, x in [*module.named_parameters(recurse=False)]:
                setattr(module, name, nn.Parameter(x.detach().clone(), x.requires_grad))
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, buffer.clone())
    if users_defaults.get().dtype != torch.float32:
        network.float()


def _networks(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if _ROOT in vars(module)]


def _learns(network: nn.Module) -> bool:
    """False for a copy whose weights are all frozen."""
    weights = list(network.parameters())
    is_copy = vars(network)[_ORIGIN] != id(network)
    return not (is_copy and weights) or any(x.requires_grad for x in weights)


def _keeps_statistics(module: nn.Module) -> bool:
    """Whether it may. A user's own class can keep them in any attribute."""
    is_users = not type(module).__module__.startswith("torch.") and _reads_mode(type(module))
    reads_buffers = next(module.buffers(recurse=False), None) is not None
    return vars(module).get(TRAINS, False) and (reads_buffers or is_users)


def _has_buffers(module: nn.Module) -> bool:
    return next(module.buffers(), None) is not None


def _reads_mode(cls: type) -> bool:
    """Whether a class's own code looks at `training`."""
    if issubclass(cls, torch.jit.ScriptModule):  # which takes no hooks
        return False
    methods = [x for base in cls.__mro__ if base is not nn.Module for x in vars(base).values()]
    functions = filter(inspect.isfunction, map(inspect.unwrap, filter(callable, methods)))
    return any("training" in x.__code__.co_names for x in functions)


def _checksum(network: nn.Module) -> list[float]:
    return torch.stack([x.sum().float() for x in network.parameters()]).tolist()
