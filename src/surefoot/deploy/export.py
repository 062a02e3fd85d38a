"""A policy as a file that runs without Surefoot."""

import copy
import json
import os
from pathlib import Path

import torch
from gymnasium import Space
from torch import nn

from surefoot.agents.acting import seen_space
from surefoot.agents.agent import AnyAgent
from surefoot.bridge import host
from surefoot.core import spaces, tree
from surefoot.core.errors import ConfigError, hushed, require
from surefoot.core.files import as_path, replacing
from surefoot.core.tree import Tree
from surefoot.nn import RecurrentPolicy
from surefoot.nn.actions import in_own_types


def export(agent: AnyAgent, path: str | os.PathLike[str]) -> Path:
    """Write the deterministic policy, with its normalisation and scaling, for any batch size.

    A path that ends in `.onnx` gets ONNX, with the output `action` and the input `obs`, or one
    input for each entry that the actor sees, named by its path (`obs.action` for `action`). A dict
    or tuple action has one output for each entry, named `action.PATH`. A path that ends in `.pt2`
    gets a `torch.export` program that takes the observation, or those entries.

    A policy with a memory also takes its state, which is zeros as an episode begins, and gives the
    next. In ONNX these are `memory` and `next_memory`, and a program is called as
    `action, state = program(obs, state)`.

    A task's `deployment` goes with it, as JSON under the name `surefoot`: in ONNX's metadata, or as
    an extra file of the program. The file holds no path or name from the machine that wrote it.
    """
    path = as_path(path)
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise ConfigError(f"{path} names no format. End it in .onnx, or in .pt2 for torch.export.")
    policy = copy.deepcopy(agent.policy).to(host.CPU).eval().requires_grad_(False)
    policy.register_forward_hook(_in_own_types)
    space = seen_space(agent)
    obs = host.move(spaces.zeros(space, 2), host.CPU)
    states = [policy.initial_state(2)] if isinstance(policy, RecurrentPolicy) else []
    batch = torch.export.Dim("batch")
    shapes = tree.map(lambda _: {0: batch}, (obs, *states))
    deployment = agent._training_state.describe_env()["deployment"]
    metadata = {"surefoot": json.dumps(deployment)} if deployment else {}
    with replacing(path) as temporary, hushed("torch.onnx"):
        if path.suffix.lower() == ".pt2":
            exported = torch.export.export(policy, (obs, *states), dynamic_shapes=shapes)
            _forget_sources(exported.graph_module)
            with open(temporary, "wb") as file:  # given a path, the archive would hold its name
                torch.export.save(exported, file, extra_files=metadata)
        else:
            require("onnxscript", "onnx")
            passes = require("onnx_ir.passes.common", "onnx")
            options = _names(obs, agent.action_space, bool(states)) | {"dynamic_shapes": shapes}
            inputs: Tree = (obs, *states, {})  # a dict that comes last is taken for keywords
            program = torch.onnx.export(policy, inputs, verbose=False, **options)
            assert program is not None
            passes.ClearMetadataAndDocStringPass()(program.model)
            program.model.metadata_props.update(metadata)
            temporary.write_bytes(program.model_proto.SerializeToString())
    return path


def _forget_sources(traced: nn.Module) -> None:
    """Keep only the notes that a node needs to run. The others hold paths and modules' names."""
    for module in traced.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta = {k: x for k, x in node.meta.items() if k in ("val", "unbacked_bindings")}


def _names(obs: Tree, action_space: Space, remembers: bool) -> dict[str, Tree]:
    """The names of ONNX's inputs and outputs."""
    state, next_state = (["memory"], ["next_memory"]) if remembers else ([], [])
    taken = ("action", *state, *next_state)
    inputs = [f"obs.{x}" if x in taken else x or "obs" for x in tree.paths(obs)]
    outputs = [f"action.{x}" if x else "action" for x in spaces.by_path(action_space)]
    return {"input_names": inputs + state, "output_names": outputs + next_state}


def _in_own_types(policy: nn.Module, _: object, result: Tree) -> Tree:
    if isinstance(policy, RecurrentPolicy):
        return in_own_types(policy, result[0]), result[1]
    return in_own_types(policy, result)
