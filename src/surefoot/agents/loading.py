"""`load`: from a checkpoint to an agent."""

import contextlib
import importlib
from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from surefoot.agents import registry
from surefoot.agents.agent import Agent, state_of, without_env
from surefoot.agents.replay import ReplayBuffer
from surefoot.bridge import host
from surefoot.checkpoints import file as checkpoint
from surefoot.checkpoints.content import LATEST, Checkpoint
from surefoot.core import memory, spaces, tree
from surefoot.core.errors import CheckpointError, TooLargeError, brief
from surefoot.core.files import PathLike, as_path
from surefoot.core.tree import Tree
from surefoot.envs.env import Env

_BLANKS = [
    getattr(torch, kind + like)
    for kind in ("empty", "zeros", "ones", "full")
    for like in ("", "_like")
]


def load(
    path: PathLike,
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
    path = as_path(path) / LATEST if as_path(path).is_dir() else path
    device = host.resolve_device(device or (env.device if env else "cpu"))
    content = checkpoint.read(path)
    try:
        agent = _rebuild(path, content, env, networks, device)
    except CheckpointError:
        raise
    except MemoryError as error:
        hint = " A policy alone, saved with training_state=False, needs far less."
        raise CheckpointError(
            f"{path} is damaged, or too large to load here. {error}{hint}"
        ) from error
    except (KeyError, TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        if networks:
            raise CheckpointError(
                f"{path} does not fit the networks given: {brief(error)}"
            ) from error
        raise checkpoint.damaged(path, error) from error
    if env is not None:
        agent.accept(env)
        state_of(agent).training_env.attach(env)
    return agent


def _rebuild(
    path: PathLike,
    content: Checkpoint,
    env: Env | None,
    networks: Mapping[str, nn.Module] | None,
    device: torch.device,
) -> Agent:
    importlib.import_module("surefoot.algorithms")  # which defines ours, on top of this layer
    cls = registry.find(content["agent"], content["owner"], content["module"])
    if cls is None and content["owner"] == "surefoot":
        raise CheckpointError(f"{path} holds a later Surefoot's {content['agent']}. Upgrade.")
    if cls is None:
        source = f", from {content['module']}" if content["module"] else ""
        raise CheckpointError(
            f"{path} holds your own {content['agent']!r}{source}, which this process does not "
            "know. Import the module that defines it first (on the command line: --import MODULE)."
        )
    if content["networks"] != sorted(networks or {}):
        raise CheckpointError(
            f"{path} was saved with the networks {content['networks']} of your own, and a "
            "checkpoint holds no code. Pass modules like them, and no others, as networks={...}."
        )
    config = cls.Config(**content["config"])
    saved = {
        "observation_space": spaces.from_json(content["observation_space"]),
        "action_space": spaces.from_json(content["action_space"]),
    }
    for kind, space in saved.items():
        if env is not None and not spaces.same(space, getattr(env, kind)):
            raise CheckpointError(
                f"{path} was trained with the {kind} {space}, but {env.name} has "
                f"{getattr(env, kind)}. Pass an env like the one that it was trained in."
            )
    num_envs = content["env"]["num_envs"]

    def build(num_envs: int, device: torch.device) -> Agent:
        sizes = (saved["observation_space"], saved["action_space"], num_envs)
        return without_env(cls, config, *sizes, networks, device, content["seed"])

    alone, empty = content["training"] is None, None
    if not networks:  # a dry run, so that the metadata cannot ask for more than the file holds
        with (
            torch.device("meta") as meta,
            memory.unchecked() if alone else contextlib.nullcontext(),
        ):
            empty = build(num_envs, meta)
            _check_sizes(empty, content)
    num_envs = env.num_envs if env else num_envs
    try:
        if empty is not None:
            nbytes = sum(tensor.nbytes for tensor in state_of(empty).inventory.tensors)
            what, cure = "Its training state", "Train it on a larger machine."
            memory.require_memory(nbytes, what, cure, host.capacity(device))
        agent = build(num_envs, device)
    except TooLargeError as error:
        if not alone:
            raise
        # A policy must load on a robot's computer, which has no room for what training needs.
        largest = max(
            (x.numel() for x in content["policy"].values() if torch.is_tensor(x)), default=0
        )
        with memory.unchecked(), _Hollow(max(16 * largest, 2**22), device):
            agent = build(num_envs, device)
        state_of(agent).too_large = f"This agent can predict here, but not train. {error}"
    state_of(agent).restore(agent, content)
    return agent


def _check_sizes(empty: Agent, content: Checkpoint) -> None:
    def shapes(tensors: Mapping[str, object]) -> dict[str, object]:
        return {name: getattr(value, "shape", None) for name, value in tensors.items()}

    if shapes(empty.policy.state_dict()) != shapes(content["policy"]):
        raise ValueError("its settings ask for other sizes than its tensors have")
    stored = sum(x.numel() for x in tree.leaves(content) if torch.is_tensor(x))
    # A replay buffer is stored only as far as it is filled, and checks its own size.
    modules = [m for m in state_of(empty).inventory.modules if not isinstance(m, ReplayBuffer)]
    wanted = sum(x.numel() for m in modules for x in m.parameters(False))
    if content["training"]:
        wanted += sum(x.numel() for m in modules for x in m.buffers(False))
    if wanted > (stored if content["training"] else 1000 * stored) + 2**26:
        raise ValueError(f"its settings ask for {wanted:,} numbers, and it holds {stored:,}")


class _Hollow(TorchFunctionMode):
    """A new blank tensor of more than `limit` numbers is one number, repeated without memory."""

    def __init__(self, limit: int, device: torch.device) -> None:
        super().__init__()
        self._limit, self._device = limit, device

    def __torch_function__(
        self,
        function: Callable[..., Tree],
        types: object,
        args: tuple[Tree, ...] = (),
        kwargs: Mapping[str, Tree] | None = None,
    ) -> Tree:
        kwargs = kwargs or {}
        if function in _BLANKS:
            wanted = function(*args, **{**kwargs, "device": "meta"})
            if wanted.numel() > self._limit:
                return torch.zeros((), dtype=wanted.dtype, device=self._device).expand(wanted.shape)
        return function(*args, **kwargs)
