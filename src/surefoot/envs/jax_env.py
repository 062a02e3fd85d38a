"""The `Env` of the `jax` and `warp` engines."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import numpy as np
import torch

from surefoot.bridge import dlpack, host
from surefoot.bridge.jax_setup import quietly
from surefoot.bridge.packing import Packed
from surefoot.core import ranks, seeding, spaces, tree
from surefoot.core.errors import (
    ActionError,
    CheckpointError,
    ConfigError,
    SimulatorError,
    SurefootError,
    brief,
    notify,
    warn,
)
from surefoot.core.memory import require_memory
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines import rendering
from surefoot.engines.attributes import attribute
from surefoot.engines.episodes import Ledger, bad_reset
from surefoot.engines.jax import overflows
from surefoot.engines.jax.mujoco_slot import JaxSlot
from surefoot.engines.jax.programs import Carry, Programs
from surefoot.engines.jax.source import Source
from surefoot.engines.jax.tracing import SHOWN, Context, State, Traced, Types
from surefoot.engines.mujoco_slot import MujocoSlot, Result, data_at
from surefoot.envs import actions
from surefoot.envs.jax_gradients import Graph, Pull
from surefoot.envs.root import WARNINGS, RootEnv
from surefoot.tasks.task import Array


class JaxState(TypedDict):
    """A `Carry` without what can be drawn again, and what is fixed for each slot."""

    state: dict[str, np.ndarray]
    ledger: dict[str, Tree]
    key: np.ndarray
    started: np.ndarray
    fixed: list[np.ndarray]


class JaxEnv(RootEnv):
    """Physics state stays in JAX. Only actions, observations, rewards and flags cross."""

    _context: Context

    def __init__(
        self,
        source: Source,
        name: str,
        num_envs: int,
        device: torch.device,
        seed: int | None,
        limit: int | None,
        repeat: int,
        requires_grad: bool,
    ) -> None:
        super().__init__(name, source.engine.name, num_envs, device, seed)
        self._source, self._limit, self._repeat = source, limit, repeat
        self.action_space, self.requires_grad = source.action_space, requires_grad
        self.dt = source.dt and source.dt * repeat
        same_gpu = device.type == "cuda" and dlpack.jax_device(device)
        self._place = same_gpu or jax.local_devices()[0]
        self._on_cpu = self._place.platform == "cpu"
        self._torch_place = dlpack.torch_device(self._place)
        self._hand_in: Callable[[torch.Tensor], Array] = host.to_host  # quickest on a CPU
        if not self._on_cpu:
            self._hand_in = functools.partial(_copy_to, self._place, self._torch_place)
        self._defers = self._torch_place.type == device.type == "cuda"
        self._camera, self._said = rendering.Camera(), set[str]()
        if requires_grad and "Warp" in (reason := source.why_no_gradient() or ""):
            raise self._no_gradient(reason)
        self._fixed = self._put(source.fix(self._slot_keys()))
        self._graph = Graph((0, 0), self._torch_place)
        self._build({}, {})
        if unread := ", ".join(self._programs.traced.unread_fields):
            warn(
                f"Randomizing {unread} has no effect, as the step of {name} never reads that. "
                "Leave it out, or draw the field that this simulator reads in its place."
            )
        self._carry: Carry = self._put(jax.jit(self._programs.blank, static_argnums=0)(num_envs))
        self._bad_gradients = self._put(np.zeros(num_envs, np.int32))
        self._no_seeds = self._put(np.full(num_envs, -1, np.int32))
        self.observation_space = spaces.of_batch(self._carry.ledger.obs)

    def detach(self) -> Tree:
        self._graph.cut()
        return self.observe()

    def check(self) -> dict[str, int]:
        if "overflow" in self._carry.state:
            self._warn_of_overflows()
        faults, bad_gradients = np.asarray(self._carry.faults), np.asarray(self._bad_gradients)
        if faults.any() or bad_gradients.any():
            self._carry = self._carry._replace(faults=self._put(np.zeros_like(faults)))
            self._bad_gradients = self._put(np.zeros_like(bad_gradients))
            diverged, bad_actions, bad_resets = faults.T
            self._count("diverged", diverged)
            self._count("bad_gradients", bad_gradients)
            if bad_resets.any():
                self._running = False
                raise bad_reset(bad_resets.argmax())
            if bad_actions.any():
                message = actions.NON_FINITE.format(slot=bad_actions.argmax())
                raise ActionError(f"{message} It came since the last check, and was taken as 0.")
        return super().check()

    def drawn(self) -> dict[str, torch.Tensor]:
        self.observe()
        fields = {
            p.removeprefix("drawn/"): x
            for p, x in self._carry.state.items()
            if p.startswith("drawn/")
        }
        return {field: dlpack.to_torch(value, self.device) for field, value in fields.items()}

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._require_open()
        result, changed = self._source.call(self._attributes, name, args, kwargs)
        for key, value in changed.items():  # a method such as set_level() must take effect
            self.set_attr(key, value)
        return [result] * self.num_envs

    def _warn_of_overflows(self) -> None:
        bits = int(np.bitwise_or.reduce(np.asarray(self._carry.overflows)))
        for message in overflows.warnings(self.name, bits):
            if message not in self._said:
                self._said.add(message)
                warn(message)

    def _reset(self, seeds: np.ndarray | None, mask: np.ndarray) -> None:
        arguments = self._put((mask, self._no_seeds if seeds is None else seeds.astype(np.int32)))
        self._carry = self._run_reset(self._context, self._carry, *arguments)
        if mask.all():
            self._graph.cut()
        else:
            self._graph.restart(host.to_tensor(mask, self.device), self._plain_observation())
        self.check()

    def _restart(self, mask: torch.Tensor, obs: Tree) -> Tree:
        if not self._defers:
            return super()._restart(mask, obs)
        given = dlpack.to_jax(mask)
        self._carry = self._run_reset(self._context, self._carry, given, self._no_seeds)
        self._graph.restart(mask, self._plain_observation())
        self._moves += 1
        self._ended = self._ended | mask
        return self._observe()

    def _step(self, action: Tree) -> Step:
        if self._defers and isinstance(action, torch.Tensor) and action.is_cuda:
            given = self._hand_in(action.detach().float())
        else:  # its values can be checked now, without waiting for a GPU
            given = actions.checked(self.action_space, action)
            if not self._on_cpu:  # else the call takes the array more quickly itself
                given = self._put(given)
        pull = self._pull_of(given) if self.requires_grad else None
        self._carry, packed = self._run_step(self._context, self._carry, given)
        step = Step(**packed.to_torch(self.device))
        step.info["step_count"] = step.info["step_count"].long()
        if self._on_cpu:
            self.check()
        return self._graph.extend(step, action, pull) if pull else step

    def _pull_of(self, action: Array) -> Pull:
        """The gradient of the step that is about to be taken. It holds that step's inputs alone."""
        inputs = self._context, self._carry.state, self._carry.ledger, action
        run, count, hand_in = self._run_pull, self._bad_gradients, self._hand_in
        name, owner = self.name, weakref.ref(self)  # the env holds the graph that holds this

        def pull(gradients: Tree) -> tuple[jax.Array, jax.Array]:
            env, cotangents = owner(), tree.map(hand_in, gradients)
            if env is None:
                of_state, of_action, after = run(*inputs, cotangents, count)
                if (bad := np.asarray(after) > np.asarray(count)).any():
                    warn(WARNINGS["bad_gradients"].format(name=name, slot=bad.argmax()))
                return of_state, of_action
            of_state, of_action, env._bad_gradients = run(*inputs, cotangents, env._bad_gradients)
            if env._on_cpu:
                env.check()
            return of_state, of_action

        return pull

    def _observe(self) -> Tree:
        if self._graph.obs is None:
            return self._plain_observation()
        return tree.map(torch.clone, self._graph.obs)

    def _plain_observation(self) -> Tree:
        return tree.map(lambda x: dlpack.to_torch(x, self.device), self._carry.ledger.obs)

    def _render(self, slot: int) -> np.ndarray:
        model = self._source.model
        if model is None:
            raise ConfigError(f"{self.name} has no MuJoCo model, so it cannot be drawn.")
        return self._camera.shoot(model, data_at(model, self._on_mujoco(slot, lambda x: x.state())))

    def _on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result:
        def write(state: State) -> None:
            self._carry = self._carry._replace(state=state)

        source, carry = self._source, self._carry
        seconds = int(np.asarray(carry.ledger.ticks)[slot]) * (source.dt or 0)
        return fn(JaxSlot(self.name, source, carry.state, self._fixed, slot, seconds, write))

    def _set_attr(self, name: str, value: object) -> None:
        """A number or an array becomes an argument of the step, which then compiles only once
        more. Any other value, or one that Python code branches on, compiles at each change."""
        attribute(self._source.layers({})[0], name)
        self._source.layers({name: value})
        static = {key: old for key, old in self._static.items() if key != name}
        dynamic = {key: old for key, old in self._context[0].items() if key != name}
        old, kept = self._context[0].get(name), self._programs.traced.types
        numeric = isinstance(value, (int, float, np.ndarray)) and self._static.get(name) is None
        array = self._put(np.asarray(value)) if numeric else None
        if (
            old is not None
            and array is not None
            and array.shape == old.shape
            and np.can_cast(array.dtype, old.dtype, "same_kind")
        ):
            self._context = (dynamic | {name: self._put(np.asarray(value, old.dtype))}, self._fixed)
        elif array is None or not self._try_build(static, dynamic | {name: array}):
            self._build(static | {name: value}, dynamic)
        elif name in self._programs.traced.unread:
            warn(f"Neither the reset nor the step of {self.name} reads {name}, so nothing changes.")
        types = self._programs.traced.types
        if types != kept:
            self._adapt_carry(name, types)
        self._carry = self._carry._replace(has_spare=self._put(np.zeros(self.num_envs, bool)))

    def _adapt_carry(self, name: str, types: Types) -> None:
        """After a change that makes the step read other parts of the state."""
        old = self._carry
        blank = self._put(jax.jit(self._programs.blank, static_argnums=0)(self.num_envs))
        self._carry = old._replace(state=blank.state, spare=blank.spare)
        if all(
            path in old.state and old.state[path].shape[1:] == t.shape for path, t in types.items()
        ):
            state = {path: old.state[path].astype(t.dtype) for path, t in types.items()}
            self._carry = self._carry._replace(state=state)
        elif self._running:
            warn(f"With {name} changed, {self.name} reads state that was not kept, so it restarts.")
            self.reset()

    def _save(self) -> JaxState:
        carry = self._carry
        saved = {
            "state": carry.state,
            "ledger": carry.ledger._asdict(),
            "key": carry.key,
            "started": carry.started,
        }
        return tree.map(np.array, {**saved, "fixed": self._fixed})

    def _load(self, state: JaxState) -> None:
        carry = self._carry
        nominal = {
            path: np.broadcast_to(value, x.shape)
            for path, x in carry.state.items()
            if (value := self._source.nominal(path)) is not None
        }
        nominal |= {p: np.zeros(x.shape) for p, x in carry.state.items() if p.endswith(SHOWN)}
        try:
            now = (carry.state, carry.ledger, carry.key, carry.started, self._fixed)
            saved = (
                nominal | state["state"],
                Ledger(**state["ledger"]),
                state["key"],
                state["started"],
                state["fixed"],
            )
            new = self._put(tree.map(lambda a, b: b.astype(a.dtype).reshape(a.shape), now, saved))
        except (KeyError, ValueError) as error:
            raise CheckpointError(
                f"This state does not fit {self.name} ({brief(error)}). Build the env the same "
                "way, with the same version of its simulator."
            ) from error
        no_spare = self._put(np.zeros(self.num_envs, bool))
        self._carry = Carry(*new[:4], carry.spare, no_spare, *carry[-2:])  # type: ignore[call-arg]
        self._fixed = new[4]
        self._context = (self._context[0], self._fixed)
        self._graph.cut()

    def _close(self) -> None:
        self._graph.cut()
        self._camera.close()

    def _try_build(self, static: dict[str, object], dynamic: dict[str, jax.Array]) -> bool:
        try:
            self._build(static, dynamic)
        except SimulatorError:
            return False
        return True

    def _build(self, static: dict[str, object], dynamic: dict[str, jax.Array]) -> None:
        """Trace the source, which compiles and runs nothing, and make its programs."""
        one_slot = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in self._fixed]
        try:
            with quietly():
                traced = Traced(self._source, static, dynamic, one_slot)
        except SurefootError:
            raise
        except Exception as error:
            raise SimulatorError(
                f"{self.name} cannot be traced by JAX ({brief(error)}). Its methods must be pure "
                "functions of arrays, with no writes to them and no branches on their values."
            ) from error
        self._check_memory(traced)
        programs = Programs(traced, self._limit, self._repeat, self._on_cpu)

        def step(*args: Tree) -> tuple[Carry, Packed]:
            carry, result = programs.step(*args)
            return carry, Packed.of(result)

        width = sum(math.prod(traced.types[path].shape) for path in traced.differentiable)
        pull = jax.jit(programs.pull)
        if self.requires_grad:
            self._check_gradient(programs, pull, (dynamic, self._fixed), width)
        self._programs, self._static, self._context = programs, static, (dynamic, self._fixed)
        self._run_reset = _announced(jax.jit(programs.reset), f"compiling the reset of {self.name}")
        self._run_step = _announced(jax.jit(step), f"compiling the step of {self.name}")
        self._run_pull = _announced(pull, f"compiling the gradient of {self.name}")
        if self._graph.shape != (self.num_envs, width):
            self._graph = Graph((self.num_envs, width), self._torch_place)

    def _check_gradient(
        self, programs: Programs, pull: jax.stages.Wrapped, context: Context, width: int
    ) -> None:
        size, float32 = self.num_envs, np.float32
        carry = jax.eval_shape(lambda: programs.blank(size))
        floats = [x for x in jax.tree.leaves(carry.ledger.obs) if x.dtype == float32]
        action = jax.ShapeDtypeStruct((size, *self._source.action_space.shape), float32)
        cotangents = (
            jax.ShapeDtypeStruct((size, width), float32),
            floats,
            carry.ledger.episode_return,
        )
        try:
            jax.eval_shape(
                pull, context, carry.state, carry.ledger, action, cotangents, carry.started
            )
        except (ValueError, NotImplementedError, TypeError) as error:
            advice = f"JAX cannot differentiate its step ({brief(error)}). Use another backend"
            raise self._no_gradient(self._source.why_no_gradient() or advice) from error

    def _no_gradient(self, reason: str) -> ConfigError:
        return ConfigError(f"{self.name} has no gradient: {reason}, or leave requires_grad out.")

    def _check_memory(self, traced: Traced) -> None:
        arrays = jax.tree.leaves((traced.types, traced.observation))
        each = 6 * sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)
        what = f"{self.num_envs:,} envs of {self.name}"
        require_memory(
            each * self.num_envs, what, "Lower num_envs.", host.capacity(self._torch_place)
        )

    def _slot_keys(self) -> Array:
        seed = seeding.derive(self._seed, "fixed", ranks.rank())
        return np.random.default_rng(seed).integers(2**32, size=(self.num_envs, 2), dtype=np.uint32)

    def _put(self, values: Tree) -> Tree:
        """Arrays committed to the engine's device, so that each program compiles only once."""
        return jax.device_put(values, self._place)


def _copy_to(place: "jax.Device", torch_place: torch.device, tensor: torch.Tensor) -> jax.Array:
    return jax.device_put(dlpack.to_jax(host.to_tensor(tensor, torch_place)), place)


def _announced(fn: Callable[..., Tree], message: str) -> Callable[..., Tree]:
    pending = [message] if ranks.rank() == 0 else []

    def call(*args: Tree) -> Tree:
        if pending:
            notify(f"{pending.pop()} (up to a minute the first time, then cached)")
        return fn(*args)

    return call
