"""Distillation by DAgger (Ross et al., arXiv 1011.0686): a teacher corrects a student's own steps.

The teacher may see more than the student, such as the ground ahead of a robot that will be blind.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors
import torch
from torch import Tensor, nn

import surefoot as sf
from surefoot import Tree, setting

_LOG_STD_MIN = -3.0
"""Without a floor, the actions that a student knows exactly would outweigh all others."""


@dataclass(frozen=True, kw_only=True)
class DistillConfig(sf.AgentConfig):
    """Distill's settings. `actor_keys` chooses what the student sees."""

    teacher: str | None = setting(None, "The teacher's run folder or checkpoint.")
    learning_rate: float = setting(1e-3, "The step size, at the start of any schedule.", above=0)
    activation: sf.nn.Activation = setting("elu", "The hidden layers' activation.")
    n_steps: int = setting(32, "Steps that each slot takes in an iteration.", above=0)
    batch_size: int = setting(256, "Steps in a minibatch, or all if there are fewer.", above=0)
    n_epochs: int = setting(2, "Passes over an iteration's steps.", above=0)
    optimizer: Literal["adam", "soap"] = setting("adam", "SOAP learns more from each step.")
    max_grad_norm: float | None = setting(1.0, "Gradients are scaled down to this norm.", above=0)
    log_std_init: float = setting(-1.5, "The starting log std, where ±1 spans the action bounds.")
    recurrent: Literal["gru", "lstm"] | None = setting(None, "Give the student a memory.")
    recurrent_size: int = setting(64, "The units of that memory.", above=0)
    sequence_length: int | None = setting(
        None, "Steps that a gradient goes back. By default up to 32, dividing n_steps.", above=0
    )

    def unused(self) -> dict[str, str]:
        names = ("gamma", "reward_scale", "critic_net_arch", "critic_keys")
        unused = dict.fromkeys(names, "in Distill, which learns from no reward")
        if not self.recurrent:
            unused |= dict.fromkeys(("recurrent_size", "sequence_length"), "without recurrent")
        return super().unused() | unused


class Teacher:
    """A frozen copy of an agent. Its checkpoint is part of the student's saved state, so a resumed
    student has the same teacher, even if the teacher's own files have gone. Or a function,
    which no file can hold."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self._num_envs, self._device = num_envs, device
        self._given: sf.Agent[Any, Any] | None = None
        self._session: sf.Session | None = None
        self.function: Callable[[Tree], Tree] | None = None
        self._file: Any = None
        """The bytes of its checkpoint, as a tensor."""
        self._memory: Tensor | None = None
        """Its recurrent state as it was loaded, until a session takes that over."""

    def copy_from(self, agent: sf.Agent[Any, Any]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            agent.save(path := Path(folder, "teacher"), training_state=False)
            self._file = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
        self._given, self._session = agent, None

    def session(self) -> Any:
        if self.function:
            return self.function
        if self._session is None:
            self._session = sf.Session(self._agent(), self._num_envs)
            fresh, saved = self._session.state, self._memory
            if fresh is not None and saved is not None and fresh.shape == saved.shape:
                fresh.copy_(saved)
        return self._session

    def digest(self) -> str | None:
        """The same for the same weights, wherever and whenever they were saved."""
        return None if self._file is None else _digest(self._file)

    def state_dict(self) -> dict[str, Any]:
        memory = self._session.state if self._session else self._memory
        return {"file": self._file, "state": memory}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stored = state["file"]
        if self._given and stored is not None and _digest(stored) != self.digest():
            raise sf.CheckpointError(
                "This student has learnt from another teacher than the one that it was given now. "
                "To change teachers, start a new run from this one, with --init RUN or warm_start."
            )
        self._file, self._memory = stored, state["state"]
        self._session = None

    def _agent(self) -> sf.Agent[Any, Any]:
        cure = "Go on with surefoot.train(Distill(env, config, teacher=...), ...)."
        if self._file is None:
            raise sf.ConfigError(f"This student was saved without its teacher. {cure}")
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "teacher")).write_bytes(self._file.cpu().numpy().tobytes())
            try:
                return sf.load(path, device=self._device)
            except sf.CheckpointError as error:  # such as a teacher with a user's own networks
                if self._given is None:
                    raise sf.ConfigError(f"The teacher cannot be loaded. {cure}") from error
                return self._given


def _digest(file: Tensor) -> str:
    tensors = dict(safetensors.deserialize(file.cpu().numpy().tobytes()))
    weights = (tensors[name]["data"] for name in sorted(tensors) if name.startswith("policy"))
    return hashlib.sha256(b"".join(weights)).hexdigest()


class _LabelledPolicy:
    """A policy by which the student acts, and which records what the teacher would have done."""

    def __init__(
        self, act: Callable[[Tree], sf.Act], student: sf.nn.Recurrence, teacher: Teacher
    ) -> None:
        self._act, self._student, self._teacher = act, student, teacher.session()

    def __call__(self, obs: Tree) -> sf.Act:
        act = self._act(obs)  # first, as a function may write to what it is given
        label = self._teacher(obs)
        label = label.action if isinstance(label, sf.Act) else label
        return sf.Act(act.action, {**act.extras, "label": label})

    def reset(self, mask: Tensor) -> None:
        self._student.reset(mask)
        if hasattr(self._teacher, "reset"):
            self._teacher.reset(mask)


class Batch(NamedTuple):
    """Steps to learn from, each entry `[B, ...]`."""

    obs: Tree
    label: Tensor
    """The teacher's action, flat."""
    valid: Tensor
    done: Tensor
    states: Tree
    """What the student's memory held before the step."""


class Distill(sf.Agent[DistillConfig, sf.nn.Policy[sf.nn.Actor]]):
    """Trains a student to do as a teacher would, in the states that the student itself gets into.

    It takes `Agent`'s arguments, and `teacher`: an agent, the path of its run folder or checkpoint,
    or a function from a batch of observations to the env's actions, which may have a `reset(mask)`.
    The student maximises the likelihood of the teacher's deterministic actions.
    """

    network_names = ("actor",)
    dropout_in_policy = True

    def __init__(
        self,
        env: Any,
        config: DistillConfig | None = None,
        *,
        teacher: sf.Agent[Any, Any] | str | os.PathLike[str] | Callable[[Tree], Tree] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(env, config, **arguments)
        teacher, path = self.config.teacher if teacher is None else teacher, None
        if isinstance(teacher, str | os.PathLike):
            teacher = sf.load(path := os.path.abspath(os.path.expanduser(teacher)))
        vars(self)["config"] = replace(self.config, teacher=path)  # an assignment would be refused
        if callable(teacher):
            self.teacher.function = teacher
            return
        if not isinstance(teacher, sf.Agent):
            raise sf.ConfigError(
                f"Distill needs a teacher, not {teacher!r}. Pass teacher= an agent, a function or "
                "the path of a run, or on the command line, --teacher RUN."
            )
        if differences := sf.misfits(teacher, self.env):
            raise sf.ConfigError(
                f"The teacher does not fit {self.env.name}: {'; '.join(differences)}. Make the "
                "env as the teacher's was made, and choose what the student sees with actor_keys."
            )
        self.teacher.copy_from(teacher)

    def learns_from(self) -> Mapping[str, object]:
        known_by = self.teacher.function or self.teacher.digest()
        return {"the teacher": known_by} if known_by else {}

    def build(self, networks: Mapping[str, nn.Module]) -> None:
        config, space = self.config, self.observation_space
        self.require_memory(
            config.n_steps * self.num_envs * 6 * sf.space_nbytes(space),
            f"An iteration of {config.n_steps:,} steps of {self.num_envs:,} envs",
            "Lower n_steps or num_envs.",
        )
        memory = (config.recurrent, config.recurrent_size) if config.recurrent else None
        self.policy = sf.nn.policy_for(
            config,
            space,
            self.action_space,
            networks,
            memory=memory,
            log_std_init=config.log_std_init,
            log_std_min=_LOG_STD_MIN if sf.nn.ActionMap(self.action_space).reals else None,
        )
        actor, length = self.policy.actor, config.sequence_length if memory else None
        sf.nn.init_orthogonal(actor.head, 0.01)
        self.recurrence = sf.nn.Recurrence({"actor": actor}, self.num_envs, config.n_steps, length)
        self.teacher = Teacher(self.num_envs, self.device)
        self.optimizer = sf.nn.optimizer_for(config, actor.parameters())
        self._act, self._update = self.compiled(self._explore), self.compiled(self._minimize)

    def iterate(self) -> dict[str, Tensor]:
        config, first = self.config, self.steps == 0
        self.optimizer.lr.fill_(self.scheduled_rate())
        policy = _LabelledPolicy(self._act, self.recurrence, self.teacher)
        rollout = self.collect(config.n_steps, policy)
        valid, results = rollout.valid, []
        if first:  # or the first update would learn from observations of another scale
            self.policy.normalizer.update(rollout.obs, valid)
        data = self._training_batch(rollout)
        for _ in range(config.n_epochs):
            parts = self.recurrence.minibatches(rollout.done, config.batch_size)
            results += [self._update(data, rows) for rows in parts]
        self.optimizer.realign()
        if not first:
            self.policy.normalizer.update(rollout.obs, valid)
        return sf.tree.map(lambda *values: torch.stack(values), *results)

    def _explore(self, obs: Tree) -> sf.Act:
        seen, states = self.recurrence.advance(self.policy.normalizer(obs))
        action = self.policy.actor.explore(seen["actor"])
        return sf.Act(self.policy.to_env(action), {"states": states})

    def _training_batch(self, rollout: sf.Rollout) -> Batch:
        valid, extras = rollout.valid, rollout.extras
        if self.teacher.function or self.policy.masked:
            extras["label"] = self._checked(rollout.obs, extras["label"], valid)
        label = self.policy.to_env.inverse(extras["label"]).masked_fill(~valid[..., None], 0)
        obs = self.policy.normalizer.as_batch(rollout.obs, valid)
        rest = (label, valid, rollout.done, extras["states"])
        return Batch(obs, *sf.tree.map(lambda x: x.flatten(0, 1), rest))

    def _checked(self, obs: Tree, label: Tree, valid: Tensor) -> Tree:
        """A teacher's actions `[T, N, ...]` in the form of the env's, which they must be."""
        try:
            obs, action = sf.tree.map(lambda x: x.flatten(0, 1), (obs, label))
            steps = sf.Demonstrations(obs=obs, action=action)
            action = steps.fitted(self.observation_space, self.action_space).action
        except (sf.ConfigError, IndexError) as error:
            raise sf.ConfigError(f"The teacher's actions do not fit the env. {error}") from error
        return sf.tree.map(lambda x: x.to(self.device).unflatten(0, valid.shape), action)

    def _minimize(self, data: Batch, rows: Tensor) -> dict[str, Tensor]:
        batch = sf.tree.map(lambda x: x[rows.ravel()], data)
        seen = self.recurrence.recall_minibatch(batch.obs, batch.states, batch.done)
        choice, weight = self.policy.actor(seen["actor"]), batch.valid / batch.valid.sum().clamp(1)
        loss = -(weight * choice.log_prob(batch.label)).sum()
        error = (weight * (choice.mode() - batch.label).float().abs().mean(1)).sum()
        norm = self.optimizer.minimize(loss)
        return {"loss": loss.detach(), "action_error": error.detach(), "grad_norm": norm}
