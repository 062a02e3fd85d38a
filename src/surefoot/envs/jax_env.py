"""The `Env` of the `jax` and `warp` engines."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from surefoot.bridge import dlpack, host
from surefoot.bridge.jax_setup import quietly
from surefoot.core import machine, seeding, spaces, tree
from surefoot.core.errors import (
    CheckpointError,
    ConfigError,
    SimulatorError,
    SurefootError,
    brief,
    notify,
    warn,
    warn_once,
)
from surefoot.core.records import Step
from surefoot.core.tree import Tree
from surefoot.engines.attributes import attribute
from surefoot.engines.episodes import EpisodeCounters
from surefoot.engines.jax.programs import Carry, Programs
from surefoot.engines.jax.source import Attributes, Source, State
from surefoot.engines.jax.to_mujoco import JaxSlot
from surefoot.engines.jax.tracing import MOTION, Context, TracedSource
from surefoot.engines.mujoco import Camera, MujocoSlot, data_at
from surefoot.engines.runner import Result
from surefoot.envs import actions
from surefoot.envs.env import WARNINGS, RootEnv
from surefoot.envs.jax_gradients import Backward, StepGraph
from surefoot.tasks.task import Array

Program = Callable[..., Tree]

_MOST_ZEROED, _FEWEST_STEPS = 0.75, 8
"""An env is refused once this share of its gradients is not finite, over at least so many steps."""


class JaxEnv(RootEnv):
    """Physics state stays in JAX. Only actions, observations, rewards and flags cross."""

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
        super().__init__(name, source.engine, num_envs, device, seed)
        self._source, self._limit, self._repeat = source, limit, repeat
        self.action_space, self.requires_grad = source.action_space, requires_grad
        self.dt = source.dt and source.dt * repeat
        if requires_grad and not source.may_have_gradient:
            raise self._no_gradient(source.why_no_gradient())

        same_gpu = device.type == "cuda" and dlpack.jax_device(device)
        self._jax_device = same_gpu or jax.local_devices()[0]
        self._torch_device = dlpack.torch_device(self._jax_device)
        self._on_cpu = self._jax_device.platform == "cpu"
        self._defers = self._torch_device.type == device.type == "cuda"
        self._to_jax: Callable[[torch.Tensor], Array] = host.to_host  # quickest on a CPU
        if not self._on_cpu:
            self._to_jax = functools.partial(_copy_to, self._jax_device, self._torch_device)

        random = np.random.default_rng(seeding.derive(self._seed, "fixed", machine.rank()))
        keys: Array = random.integers(2**32, size=(num_envs, 2), dtype=np.uint32)
        self._fixed = self._put(source.draw_fixed(keys))
        self._camera, self._graph = Camera(), StepGraph((0, 0), self._torch_device)
        self._arguments: State = {}
        """The numbers and arrays that `set_attr` has set."""
        self._build(self._trace({}, {}), {})
        self._carry = self._blank_carry()
        self._bad_gradients = self._put(np.zeros(num_envs, np.int32))
        self._gradients_taken = self._gradients_zeroed = 0
        self._no_seeds = self._put(np.full(num_envs, -1, np.int32))
        self.observation_space = spaces.of_batch(self._carry.counters.obs)

    def detach(self) -> Tree:
        self._graph.cut()
        return self.observe()

    def check(self) -> dict[str, int]:
        if "overflow" in self._carry.state and (bits := np.asarray(self._carry.overflows)).any():
            from surefoot.engines.jax.warp import overflow_cause

            warn_once(self, overflow_cause(self.name, int(np.bitwise_or.reduce(bits))))
        faults, bad_gradients = np.asarray(self._carry.faults), np.asarray(self._bad_gradients)
        if faults.any() or bad_gradients.any():
            self._carry = self._carry._replace(faults=self._put(np.zeros_like(faults)))
            self._bad_gradients = self._put(np.zeros_like(bad_gradients))
            diverged, bad_actions, bad_resets = faults.T
            self._count("diverged", diverged)
            self._count("bad_gradients", bad_gradients)
            self._raise_deferred(bad_resets, bad_actions)
            if bad_gradients.any():
                self._require_finite_gradients(int(bad_gradients.sum()))
        return super().check()

    def drawn(self) -> dict[str, torch.Tensor]:
        self.observe()
        return {
            path.removeprefix("drawn/"): dlpack.to_torch(rows, self.device)
            for path, rows in self._carry.state.items()
            if path.startswith("drawn/")
        }

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._require_open()
        result, changed = self._source.call(self._attributes, name, args, kwargs)
        for key, value in changed.items():  # a method such as set_level() must take effect
            self._restore_attr(key, value)
        return [result] * self.num_envs

    def _reset(self, seeds: np.ndarray | None, mask: Array) -> None:
        on_host = isinstance(mask, np.ndarray)
        given = self._put(mask) if on_host else dlpack.to_jax(mask)
        new_seeds = self._no_seeds if seeds is None else self._put(seeds.astype(np.int32))
        self._carry = self._run_reset(self._context, self._carry, given, new_seeds)
        if on_host and mask.all():
            self._graph.cut()
        else:
            self._graph.restart(host.to_tensor(mask, self.device), self._detached_obs())

    def _step(self, action: Tree) -> Step:
        if self._defers and isinstance(action, torch.Tensor) and action.is_cuda:
            given = self._to_jax(action.detach().float())
        else:  # its values can be checked now, without waiting for a GPU
            given = actions.checked(self.action_space, action)
            if not self._on_cpu:  # else the call takes the array more quickly itself
                given = self._put(given)
        backward = self._backward_of(given) if self.requires_grad else None
        self._carry, packed = self._run_step(self._context, self._carry, given)
        step = Step(**packed.to_tensors(self.device))
        step.info["step_count"] = step.info["step_count"].long()
        if self._on_cpu:
            self.check()
        return self._graph.extend(step, action, backward) if backward else step

    def _backward_of(self, action: Array) -> Backward:
        """The gradient of the step that is about to be taken. It holds that step's inputs alone."""
        inputs = self._context, self._carry.state, self._carry.counters, action
        run, count, to_jax = self._run_backward, self._bad_gradients, self._to_jax
        name, owner = self.name, weakref.ref(self)  # the env holds the graph that holds this

        def backward(gradients: Tree) -> tuple[jax.Array, jax.Array]:
            env, cotangents = owner(), tree.map(to_jax, gradients)
            if env is None:
                of_state, of_action, after = run(*inputs, cotangents, count)
                if (bad := np.asarray(after) > np.asarray(count)).any():
                    warn(WARNINGS["bad_gradients"].format(name=name, slot=bad.argmax()))
                return of_state, of_action
            of_state, of_action, env._bad_gradients = run(*inputs, cotangents, env._bad_gradients)
            env._gradients_taken += env.num_envs
            if env._on_cpu:
                env.check()
            return of_state, of_action

        return backward

    def _require_finite_gradients(self, newly_zeroed: int) -> None:
        self._gradients_zeroed += newly_zeroed
        zeroed, taken = self._gradients_zeroed, self._gradients_taken
        if taken >= _FEWEST_STEPS * self.num_envs and zeroed > _MOST_ZEROED * taken:
            raise SimulatorError(
                f"The gradient through {self.name} was not finite in {zeroed} of {taken} steps, so "
                "nothing can be learnt from it. Look for a square root or a norm at 0, or use "
                "another backend."
            )

    def _observe(self) -> Tree:
        obs = self._graph.obs
        return self._detached_obs() if obs is None else tree.map(torch.clone, obs)

    def _detached_obs(self) -> Tree:
        return tree.map(lambda x: dlpack.to_torch(x, self.device), self._carry.counters.obs)

    def _render(self, slot: int) -> np.ndarray:
        model = self._source.model
        if model is None:
            raise ConfigError(f"{self.name} has no MuJoCo model, so it cannot be drawn.")
        return self._camera.shoot(model, data_at(model, self._on_mujoco(slot, lambda x: x.state())))

    def _on_mujoco(self, slot: int, fn: Callable[[MujocoSlot], Result]) -> Result:
        def write(state: State) -> None:
            self._carry = self._carry._replace(state=state)

        source, carry = self._source, self._carry
        seconds = int(np.asarray(carry.counters.ticks)[slot]) * (source.dt or 0)
        return fn(JaxSlot(self.name, source, carry.state, self._fixed, slot, seconds, write))

    def _set_attr(self, name: str, value: object, must_be_read: bool = True) -> None:
        before = self._programs.traced
        arguments, traced = self._with_attribute(name, value)
        if must_be_read and name in traced.unread_attributes:
            raise ConfigError(
                f"Neither the reset nor the step of {self.name} reads {name}, so setting it would "
                "change nothing. Set what they do read, or first set what makes them read it."
            )
        if traced is not before:
            self._build(traced, arguments)
        self._arguments = arguments
        if traced.types != before.types:
            self._adapt_carry(name)
        self._forget_spares()

    def _restore_attr(self, name: str, value: object) -> None:
        self._set_attr(name, value, must_be_read=False)  # a method may keep a count of its own
        self._attributes[name] = value

    def _with_attribute(self, name: str, value: object) -> tuple[State, TracedSource]:
        """The step's arguments and its trace, with one more attribute set. The env stays as it is.

        A number or an array is an argument of the step, so later values compile nothing. Any other
        value, or one that Python code branches on, is a constant, and each change compiles anew.
        """
        attribute(self._source.layers({})[0], name)  # it must exist,
        self._source.layers({name: value})  # and be one that can be set
        traced, others = self._programs.traced, dict(self._arguments)
        old = others.pop(name, None)
        if isinstance(value, (int, float, np.ndarray)) and traced.constants.get(name) is None:
            array = np.asarray(dlpack.to_jax(np.asarray(value)))  # which must fit in JAX's types
            if old is not None and _fits(array, old):
                return others | {name: self._put(array.astype(old.dtype))}, traced
            with contextlib.suppress(SimulatorError):
                arguments = others | {name: self._put(array)}
                return arguments, self._trace(traced.constants, arguments)
        return others, self._trace({**traced.constants, name: value}, others)

    def _adapt_carry(self, name: str) -> None:
        """After a change of an attribute that makes the step read other parts of the state."""
        old, blank = self._carry.state, self._blank_carry()
        self._carry = self._carry._replace(state=blank.state, spare=blank.spare)
        if all(path in old and old[path].shape == x.shape for path, x in blank.state.items()):
            state = {path: old[path].astype(x.dtype) for path, x in blank.state.items()}
            self._carry = self._carry._replace(state=state)
        elif self._running:
            warn(f"With {name} changed, {self.name} reads state that was not kept, so it restarts.")
            self.reset()

    def _save(self) -> Tree:
        return tree.map(np.array, self._arrays_to_save())

    def _load(self, state: Tree) -> None:
        try:
            saved = {**state, "state": self._fill_missing(state["state"])}
            now = self._arrays_to_save()
            new = self._put(tree.map(lambda a, b: b.astype(a.dtype).reshape(a.shape), now, saved))
        except (KeyError, ValueError) as error:
            raise CheckpointError(
                f"This state does not fit {self.name} ({brief(error)}). Build the env the same "
                "way, with the same version of its simulator."
            ) from error
        self._fixed, counters = new.pop("fixed"), EpisodeCounters(**new.pop("ledger"))
        self._carry = self._carry._replace(counters=counters, **new)
        self._forget_spares()
        self._graph.cut()

    def _arrays_to_save(self) -> Tree:
        """The carry without what can be drawn again, and what is fixed for each slot."""
        carry = self._carry
        arrays = {"state": carry.state, "ledger": carry.counters._asdict(), "key": carry.key}
        return arrays | {"started": carry.started, "fixed": self._fixed}

    def _fill_missing(self, saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The first release saved no derived fields, and of `MOTION` only what a step reads."""
        wanted = self._carry.state
        if randomizer := self._source.randomizer:
            fields = {p: x for p, x in wanted.items() if p.startswith(("drawn/", "derived/"))}
            saved = randomizer.fill_missing(saved, fields)
        return {p: np.zeros(x.shape) for p, x in wanted.items() if p.endswith(MOTION)} | saved

    def _close(self) -> None:
        self._graph.cut()
        self._camera.close()

    def _trace(self, constants: Attributes, arguments: State) -> TracedSource:
        """This compiles and runs nothing."""
        try:
            with quietly():
                return TracedSource(self._source, constants, Context(arguments, self._fixed))
        except SurefootError:
            raise
        except Exception as error:
            raise SimulatorError(
                f"{self.name} cannot be traced by JAX ({brief(error)}). Its methods must be pure "
                "functions of arrays, with no writes to them and no branches on their values, "
                "and its model must use only what its simulator has."
            ) from error

    def _build(self, traced: TracedSource, arguments: State) -> None:
        self._require_memory(traced)
        programs = Programs(traced, self._limit, self._repeat, self._on_cpu)
        backward = jax.jit(programs.backward)
        if self.requires_grad:
            self._require_gradient(backward, programs, Context(arguments, self._fixed))
        self._programs = programs
        self._run_reset = _announced(jax.jit(programs.reset), f"the reset of {self.name}")
        self._run_step = _announced(jax.jit(programs.step), f"the step of {self.name}")
        self._run_backward = _announced(backward, f"the gradient of {self.name}")
        if self._graph.shape != (shape := (self.num_envs, programs.gradient_width)):
            self._graph = StepGraph(shape, self._torch_device)

    def _require_gradient(self, backward: Program, programs: Programs, context: Context) -> None:
        action = jax.ShapeDtypeStruct((self.num_envs, *self._source.action_space.shape), np.float32)
        try:
            jax.eval_shape(backward, *programs.backward_arguments(context, action))
        except (ValueError, NotImplementedError, TypeError) as error:
            advice = f"JAX cannot differentiate its step ({brief(error)}). Use another backend"
            raise self._no_gradient(self._source.why_no_gradient() or advice) from error

    def _no_gradient(self, reason: str | None) -> ConfigError:
        return ConfigError(f"{self.name} has no gradient: {reason}, or leave requires_grad out.")

    def _require_memory(self, traced: TracedSource) -> None:
        arrays = jax.tree.leaves((traced.types, traced.observation))
        size = 6 * self.num_envs * sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)
        what = f"{self.num_envs:,} envs of {self.name}"
        machine.require_memory(size, what, "Lower num_envs.", host.capacity(self._torch_device))

    @property
    def _context(self) -> Context:
        return Context(self._arguments, self._fixed)

    def _blank_carry(self) -> Carry:
        return self._put(jax.jit(self._programs.blank, static_argnums=0)(self.num_envs))

    def _forget_spares(self) -> None:
        """The starts that were drawn ahead may differ from those that a reset would give."""
        self._carry = self._carry._replace(has_spare=self._put(np.zeros(self.num_envs, bool)))

    def _put(self, values: Tree) -> Tree:
        """Arrays committed to the engine's device, so that each program compiles only once."""
        return jax.device_put(values, self._jax_device)


def _fits(new: np.ndarray, argument: jax.Array) -> bool:
    return new.shape == argument.shape and np.can_cast(new.dtype, argument.dtype, "same_kind")


def _copy_to(target: "jax.Device", via: torch.device, tensor: torch.Tensor) -> jax.Array:
    return jax.device_put(dlpack.to_jax(host.to_tensor(tensor, via)), target)


def _announced(program: Program, what: str) -> Program:
    """A jitted program, with a line before its first call to say why that is slow."""
    silent = machine.rank() > 0

    def call(*args: Tree) -> Tree:
        nonlocal silent
        if not silent:
            silent = True
            notify(f"compiling {what} (up to a minute the first time, then cached)")
        return program(*args)

    return call
