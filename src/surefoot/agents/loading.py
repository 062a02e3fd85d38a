"""`load`: from a checkpoint to an agent."""

import importlib
import tomllib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from surefoot.agents import attributes, registry
from surefoot.agents.agent import Agent, AnyAgent, set_up
from surefoot.bridge import host
from surefoot.checkpoints import file
from surefoot.checkpoints.file import Checkpoint, RankState
from surefoot.core import machine, seeding, spaces, tree
from surefoot.core.errors import CheckpointError, brief
from surefoot.core.files import PathLike, as_path
from surefoot.core.trust import import_algorithm
from surefoot.envs.env import Env
from surefoot.envs.given import can_multiply, is_built_env
from surefoot.envs.make import make
from surefoot.nn import modes
from surefoot.nn.streams import Stream


def load(
    path: PathLike,
    env: Any = None,
    *,
    networks: Mapping[str, nn.Module] | None = None,
    device: host.Device | None = None,
    trust: bool = False,
) -> Agent:
    """Load a checkpoint, or a run folder's latest. Unless it is trusted, no code of its is run.

    Args:
        path: The file, or a run folder.
        env: The env to train on in, or anything that `make` takes. Prediction needs none, and one
            that was made from a name is rebuilt when it is needed, and refused if it is no longer
            the world of the training. In another world, training goes on from new episodes.
        networks: Modules like those that the agent was built with, if it had any.
        device: By default the env's, or the CPU.
        trust: Import the algorithm that the run's settings name, wherever they came from.
    """
    path = file.locate(path)
    device = host.resolve_device(device or (env.device if isinstance(env, Env) else "cpu"))
    with modes.plain_torch():
        content = file.read(path)
    if not isinstance(env, Env | None):
        env = _as_in_training(env, content["env"]["arguments"])
    if trust and content["run"]:
        import_algorithm(tomllib.loads(content["run"]), as_path(path).parent)
    try:
        cls = _find_class(path, content)
        _check_arguments(path, content, env, networks)
        agent = _build(cls, content, env, networks, device)
        restore(agent, content)
        agent._training_state.run = content["run"]
    except CheckpointError:
        raise
    except MemoryError as error:
        raise CheckpointError(
            f"{path} is damaged, or too large to load here. {error} A policy alone, saved with "
            "training_state=False, needs far less, and an exported one needs least."
        ) from error
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        if networks:
            raise CheckpointError(
                f"{path} does not fit the networks given: {brief(error)}"
            ) from error
        raise file.damaged(path, error) from error
    if env is not None:
        agent.accept(env)
        agent._training_state.attach(env)
    return agent


@modes.plain_torch()
def restore(agent: AnyAgent, content: Checkpoint) -> None:
    """Put a checkpoint's state into an agent that has been built."""
    cls = type(agent)
    if content["owner"] != registry.owner_of(cls):
        whose = "Surefoot's" if content["owner"] == "surefoot" else "a user's own"
        raise ValueError(f"it holds {whose} {content['agent']}, not {cls.__module__}'s")
    agent.seed, agent.steps = content["seed"], content["steps"]
    resized = content["env"]["num_envs"] != agent.num_envs
    attributes.restore(agent.policy, content["policy"], agent.device, resized=resized)
    state = agent._training_state
    purpose = f"learning from step {agent.steps}"
    state.stream = Stream(seeding.derive(agent.seed, purpose, machine.rank()), agent.device)
    state.saved_env, state.saved_env_state = content["env"], None
    state.is_policy_alone = content["training"] is None
    if content["training"] is not None:
        _restore_training(agent, content["training"], resized)
    if state.env is not None:
        state.attach(state.env)


def _restore_training(agent: AnyAgent, ranks: list[RankState], resized: bool) -> None:
    """Take on this process's share of a checkpoint. If `resized`, `num_envs` has changed."""
    state, saved = agent._training_state, ranks[machine.rank() % len(ranks)]
    for name, value in saved["attributes"].items():
        if name in state.reserved or name.startswith("__"):
            raise ValueError(f"it sets the reserved attribute {name!r}")
        current = getattr(agent, name, None)
        vars(agent)[name] = attributes.restore(current, value, agent.device, resized=resized)
    state.lost_attributes = attributes.lost(saved["attributes"])
    state.take_inventory(agent)
    state.compiler.load_state_dict(saved["compiler"])
    state.settings.count_as_read(agent.config, saved["settings_read"])
    state.statistics.load_state_dict(saved["statistics"])
    if machine.rank() < len(ranks):  # a new rank must not repeat another's steps
        state.saved_env_state = saved["env"]
        for kind in state.stream.states.keys() & saved["random"].keys():
            state.stream.states[kind] = saved["random"][kind]


def _as_in_training(source: object, trained: Mapping[str, Any]) -> Env:
    names = ["action_mask", "action_repeat", "max_episode_steps", "seed"]
    names += ["num_envs"] * (not is_built_env(source) or can_multiply(source))
    return make(source, **{name: trained[name] for name in names if name in trained})


def _find_class(path: PathLike, content: Checkpoint) -> type[Agent]:
    importlib.import_module("surefoot.algorithms")  # which defines ours, on top of this layer
    if cls := registry.find(content["agent"], content["owner"], content["module"]):
        return cls
    if content["owner"] == "surefoot":
        raise CheckpointError(f"{path} holds a later Surefoot's {content['agent']}. Upgrade.")
    source = f", from {content['module']}" if content["module"] else ""
    raise CheckpointError(
        f"{path} holds your own {content['agent']!r}{source}, which this process does not know. "
        "Import the module that defines it first (on the command line: --import MODULE)."
    )


def _check_arguments(
    path: PathLike, content: Checkpoint, env: Env | None, networks: Mapping[str, nn.Module] | None
) -> None:
    if content["networks"] != sorted(networks or {}):
        raise CheckpointError(
            f"{path} was saved with the networks {content['networks']} of your own, and a "
            "checkpoint holds no code. Pass modules like them, and no others, as networks={...}."
        )
    if env is None:
        return
    for kind in ("observation_space", "action_space"):
        saved, given = spaces.from_json(content[kind]), getattr(env, kind)
        if not spaces.same(saved, given):
            raise CheckpointError(
                f"{path} was trained with the {kind} {saved}, but {env.name} has {given}. Pass an "
                "env like the one that it was trained in."
            )


def _build(
    cls: type[Agent],
    content: Checkpoint,
    env: Env | None,
    networks: Mapping[str, nn.Module] | None,
    device: torch.device,
) -> Agent:
    """A fresh agent with the checkpoint's settings and spaces."""
    config = registry.stored_config(cls.Config, content["config"], content.get("config_class"))
    saved_envs = content["env"]["num_envs"]
    observation_space = spaces.from_json(content["observation_space"])
    action_space = spaces.from_json(content["action_space"])
    seed, policy_alone = content["seed"], content["training"] is None

    def build(num_envs: int, device: torch.device) -> Agent:
        agent = cls.__new__(cls)
        vars(agent)["config"] = config
        refusals: list[str] = []
        with machine.postponed_refusals(refusals if policy_alone else None):
            set_up(agent, observation_space, action_space, num_envs, networks, device, seed)
        agent._training_state.memory_refusals = refusals
        agent._training_state.take_inventory(agent)
        return agent

    if not networks:  # a dry run, so that the metadata cannot ask for more than the file holds
        with torch.device("meta") as meta:
            _check_sizes(build(saved_envs, meta), content, device)
    return build(env.num_envs if env else saved_envs, device)


def _check_sizes(dry_run: Agent, content: Checkpoint, device: torch.device) -> None:
    """Compare an agent that was built without memory with its file, and with the device."""

    def shapes(tensors: Mapping[str, object]) -> dict[str, object]:
        return {name: getattr(value, "shape", None) for name, value in tensors.items()}

    if shapes(dry_run.policy.state_dict()) != shapes(content["policy"]):
        raise ValueError("its settings ask for other sizes than its tensors have")
    inventory = dry_run._training_state.inventory
    stored = sum(x.numel() for x in tree.leaves(content) if torch.is_tensor(x))
    wanted = sum(x.numel() for module in inventory.modules for x in module.parameters(False))
    if content["training"]:
        wanted += sum(x.numel() for module in inventory.modules for x in module.buffers(False))
    # A policy alone comes without its critics, which may be far larger.
    if wanted > (stored if content["training"] else 1000 * stored) + 2**26:
        raise ValueError(f"its settings ask for {wanted:,} numbers, and it holds {stored:,}")
    nbytes = sum(tensor.nbytes for tensor in inventory.tensors)
    cure = "Load it on a larger machine."
    machine.require_memory(nbytes, "What it builds", cure, host.capacity(device))
