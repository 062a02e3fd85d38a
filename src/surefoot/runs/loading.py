"""`load`: from a checkpoint to an agent."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import surefoot.algorithms  # noqa: F401
from surefoot.agents import state
from surefoot.agents.agent import AGENTS, Agent
from surefoot.agents.replay import ReplayBuffer
from surefoot.bridge import host
from surefoot.checkpoints import file as checkpoint
from surefoot.core import ranks, seeding, spaces, tree
from surefoot.core.errors import CheckpointError, TooLargeError, brief
from surefoot.envs.env import Env
from surefoot.nn.streams import Stream

LATEST = "checkpoint.safetensors"
_LARGEST_LEAF = 2**26


def load(
    path: checkpoint.PathLike,
    env: Env | None = None,
    *,
    networks: Mapping[str, nn.Module] | None = None,
    device: host.Device | None = None,
) -> Agent:
    """Load a checkpoint, or a run folder's latest. No code that it names is run or imported.

    Args:
        path: The file, or a run folder.
        env: The env to train on in. Prediction needs none, and one that was made from a name is
            rebuilt when it is needed.
        networks: Modules like those that the agent was built with, if it had any.
        device: By default the env's, or the CPU.
    """
    path = Path(path, LATEST) if os.path.isdir(path) else path
    device = host.resolve_device(device or (env.device if env else "cpu"))
    content = checkpoint.read(path)
    try:
        try:
            agent = _rebuild(path, content, env, networks, device)
        except TooLargeError:
            if content["training"] or "buffer_size" not in content["config"]:
                raise
            # A policy alone must load on a robot's computer, which needs no replay buffer.
            content["config"]["buffer_size"] = env.num_envs if env else content["env"]["num_envs"]
            agent = _rebuild(path, content, env, networks, device)
            agent._notice = "The replay buffer did not fit here, so this agent cannot learn well."
    except CheckpointError:
        raise
    except TooLargeError as error:
        raise CheckpointError(f"{path} is damaged, or too large to load here. {error}") from error
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        if networks:
            raise CheckpointError(
                f"{path} does not fit the networks given: {brief(error)}"
            ) from error
        raise checkpoint.damaged(path, error) from error
    if env is not None:
        agent._attach(env)
    return agent


def restore(agent: Agent, content: dict[str, Any]) -> None:
    """Give an agent a checkpoint's state. The env's part waits in it for `_attach`."""
    resized = content["env"]["num_envs"] != agent.num_envs
    agent.seed, agent.steps, agent._saved_env = content["seed"], content["steps"], content["env"]
    purpose = f"learning from step {agent.steps}"
    agent._stream = Stream(seeding.derive(agent.seed, purpose, ranks.rank()), agent.device)
    state.restore(agent.policy, content["policy"], agent.device, resized=resized)
    if content["training"] is None:
        agent._notice = "This checkpoint held the policy alone. All else starts afresh."
        return
    saved = content["training"][ranks.rank() % len(content["training"])]
    if len(content["training"]) != ranks.world_size():
        agent._notice = (
            f"This agent was trained by {len(content['training'])} processes, and goes on with "
            f"{ranks.world_size()}, so it will differ from an unbroken run."
        )
    if ranks.rank() >= len(content["training"]):  # a new rank must not repeat another's steps
        saved = saved | {"env": None, "random": {}}
    for name, value in saved["attributes"].items():
        if name in agent._own or hasattr(Agent, name):
            raise ValueError(f"it sets the reserved attribute {name!r}")
        current = getattr(agent, name, None)
        setattr(agent, name, state.restore(current, value, agent.device, resized=resized))
    for kind in agent._stream.states.keys() & saved["random"].keys():
        agent._stream.states[kind] = saved["random"][kind]
    agent._compiler.calls, agent._seconds = saved["calls"], saved["seconds"]
    agent._episodes, agent._env_state = saved["episodes"], saved["env"]
    agent._recent.clear()
    agent._recent.extend(saved["recent"])
    agent._take_inventory()


def _rebuild(
    path: checkpoint.PathLike,
    content: dict[str, Any],
    env: Env | None,
    networks: Mapping[str, nn.Module] | None,
    device: torch.device,
) -> Agent:
    if content["agent"] not in AGENTS:
        raise CheckpointError(
            f"{path} holds a {content['agent']!r}, which this process does not know. Import the "
            "module that defines it first (on the command line: --import MODULE)."
        )
    if content["networks"] != sorted(networks or {}):
        raise CheckpointError(
            f"{path} was saved with the networks {content['networks']} of your own, and a "
            "checkpoint holds no code. Pass modules like them, and no others, as networks={...}."
        )
    cls = AGENTS[content["agent"]]
    config = cls.Config(**content["config"])
    kinds = ("observation_space", "action_space")
    saved = [spaces.from_json(content[kind], _LARGEST_LEAF) for kind in kinds]
    for kind, space in zip(kinds, saved, strict=True):
        if env is not None and not spaces.same(space, getattr(env, kind)):
            raise CheckpointError(
                f"{path} was trained with the {kind} {space}, but {env.name} has "
                f"{getattr(env, kind)}. Pass an env like the one that it was trained in."
            )
    num_envs = content["env"]["num_envs"]

    def build(num_envs: int, device: torch.device) -> Agent:
        agent = cls.__new__(cls)
        agent._setup(config, saved[0], saved[1], num_envs, networks, device, content["seed"])
        return agent

    if not networks:  # a dry run, so that the metadata cannot ask for more than the file holds
        with torch.device("meta") as meta:
            _check_sizes(build(num_envs, meta), content)
    agent = build(env.num_envs if env else num_envs, device)
    restore(agent, content)
    return agent


def _check_sizes(empty: Agent, content: dict[str, Any]) -> None:
    def shapes(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: getattr(value, "shape", None) for name, value in tensors.items()}

    if shapes(empty.policy.state_dict()) != shapes(content["policy"]):
        raise ValueError("its settings ask for other sizes than its tensors have")
    stored = sum(x.numel() for x in tree.leaves(content) if torch.is_tensor(x))
    # A replay buffer is stored only as far as it is filled, and checks its own size.
    modules = [m for m in empty._inventory.modules if not isinstance(m, ReplayBuffer)]
    wanted = sum(x.numel() for m in modules for x in (*m.parameters(False), *m.buffers(False)))
    if wanted > (stored if content["training"] else 1000 * stored) + 2**26:
        raise ValueError(f"its settings ask for {wanted:,} numbers, and it holds {stored:,}")
