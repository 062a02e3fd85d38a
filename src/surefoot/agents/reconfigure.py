"""Carries a changed setting into an agent that has been built, or refuses it.

What `build` makes of a setting is found by building twice, with the old value and with the new.
So a changed agent is always the one that loading would build from its config.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.agents import choices
from surefoot.agents.building import set_up
from surefoot.agents.config import AgentConfig
from surefoot.agents.learner import Learner
from surefoot.core import tree
from surefoot.core.tree import Tree
from surefoot.nn import Adam, modes

Attributes = Mapping[str, Tree]
Place = tuple[str, str, str]
"""An attribute's path, a module within it, and a name on that module."""


def change_config(agent: Learner, config: AgentConfig) -> AgentConfig:
    """Give effect to a config that has been assigned, and return it as it is to be kept."""
    config = choices.completed(agent, config)
    changes, watch = choices.changes(vars(agent.config), config), agent._training_state.settings
    choices.check_changes(agent, config, changes)
    is_scheduled = {"learning_rate", "lr_schedule"} <= watch.in_iterations
    is_scheduled = is_scheduled and config.lr_schedule != "adaptive"
    if is_scheduled and list(changes) == ["learning_rate"]:
        return config  # a callback may do this at each iteration, which sets the rate anyway
    if changes.keys() & watch.in_build:
        for edit in _plan_edits(agent, changes, watch.in_iterations | watch.named()):
            edit()
    return config


def restore_config(agent: Learner, config: AgentConfig) -> None:
    """Give a fresh agent the config that its run had been changed to."""
    changes = choices.changes(vars(agent.config), config)
    for edit in _plan_edits(agent, changes, read_again=changes):
        edit()
    vars(agent)["config"] = config


def _plan_edits(
    agent: Learner, changes: Mapping[str, object], read_again: Collection[str]
) -> list[Callable[[], object]]:
    state = agent._training_state

    def build(config: AgentConfig) -> Mapping[str, Tree]:
        twin = type(agent).__new__(type(agent))
        vars(twin).update({name: vars(agent)[name] for name in state.reserved}, config=config)
        del twin._training_state
        with modes.plain_torch():
            given = agent.num_envs, _copies(state.networks), agent.device, agent.seed
        set_up(twin, agent.observation_space, agent.action_space, *given)
        return twin._training_state.attributes(twin)

    built_in = {name: x for name, x in changes.items() if name in state.settings.in_build}
    return _edits_for(state.attributes(agent), build, agent.config, built_in, read_again)


def _edits_for(
    live: Attributes,
    build: Callable[[AgentConfig], Attributes],
    config: AgentConfig,
    changes: Mapping[str, object],
    read_again: Collection[str],
) -> list[Callable[[], object]]:
    """The edits to the `live` attributes that give effect to changes in what `build` reads.

    Only an optimiser's rate can be edited, and a real number that a module keeps, such as a
    discount. A change that needs no edit must be to a setting that is `read_again`.
    """
    before = _describe(build(config)) if changes else {}
    edits: list[Callable[[], object]] = []
    for name, value in changes.items():
        after = _describe(build(dataclasses.replace(config, **{name: value})))  # type: ignore[arg-type]
        if before.keys() != after.keys():
            raise choices.built_in(config, name, value)
        places = [place for place in before if not _equal(before[place], after[place])]
        needed = [_edit(live, place, before[place], after[place]) for place in places]
        if None in needed or not (needed or name in read_again):
            raise choices.built_in(config, name, value)
        edits += filter(None, needed)
    return edits


def _copies(networks: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """`deepcopy` alone refuses a weight that has been worked out, as by `weight_norm`."""
    held = [x for net in networks.values() for part in net.modules() for x in vars(part).values()]
    detached = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(networks, detached)


def _describe(attributes: Attributes) -> dict[Place, object]:
    """The attributes' types, and the tensors and plain values that they and their modules hold."""
    found: dict[Place, object] = {}
    for path, part in tree.paths(dict(attributes)).items():
        found[path, "", ""] = part if isinstance(part, Tensor) else type(part)
        for prefix, module in part.named_modules() if isinstance(part, nn.Module) else ():
            held = {**vars(module), **module._parameters, **module._buffers}
            found[path, prefix, "__class__"] = type(module)
            for name, value in held.items():
                is_plain = isinstance(value, Tensor | int | float | str | tuple | None)
                if is_plain and not name.startswith("_surefoot"):
                    found[path, prefix, name] = value
    return found


def _equal(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.requires_grad == b.requires_grad and torch.equal(a, b)
    return repr(a) == repr(b)


def _edit(live: Attributes, place: Place, old: Any, new: Any) -> Callable[[], object] | None:
    path, prefix, name = place
    if not isinstance(part := tree.paths(dict(live)).get(path), nn.Module):
        return None
    module = part.get_submodule(prefix)
    if isinstance(module, Adam) and name == "lr":  # which may have adapted since
        return lambda: module.lr.div_(old).mul_(new)
    if isinstance(old, float | None) and isinstance(new, float | None):
        return functools.partial(setattr, module, name, new)
    return None
