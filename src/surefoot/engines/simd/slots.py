"""The slots of a task on `simd`. The lanes hold their state, and `native` borrows it as needed."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from surefoot.core import tree
from surefoot.core.errors import brief, notify
from surefoot.core.tree import Tree
from surefoot.engines.episodes import SimStep
from surefoot.engines.native import NativePhysics, NativeSlot, TaskSlots
from surefoot.engines.simd.physics import CompiledPhysics
from surefoot.engines.simd.random import HashRandom, key_of
from surefoot.engines.simd.simulations import LaneSimulations
from surefoot.engines.simd.spares import Spares
from surefoot.engines.simd.task import CompiledTask, compile_task
from surefoot.engines.simd.watch import Reachable
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.randomization import Randomizer

_AUDIT_SLOTS, _AUDIT_STEPS = 16, 12
_AUDIT_TOLERANCE, _AUDIT_OUTLIERS = 2e-3, 0.05
"""How far a traced result may be from NumPy's, as a share of its usual size, and the share of the
steps in which it may be further, since rounding decides a comparison that is nearly even."""
_PATIENCE = 48
"""The steps for which a task must stay as it is before it is traced again. NumPy takes those."""


class SimdSlots(TaskSlots):
    """Steps a task's compiled methods, or else runs them in NumPy over the compiled physics."""

    _simulations: LaneSimulations

    def __init__(
        self,
        prepared: PreparedTask,
        size: int,
        threads: int | None,
        randomizer: Randomizer | None,
        physics: CompiledPhysics,
    ) -> None:
        self._physics = physics
        super().__init__(prepared, size, threads, randomizer)
        self._everyone, self._keys = self._simulations.everyone, np.zeros((size, 2), np.int32)
        self._compiled: CompiledTask | None = None
        self._audited, self._reasons = set[tuple[str, ...]](), set[str]()
        self._spares = Spares(self._generators)
        self.left_to_mujoco = 0.0
        """The share of the audit's steps in which the kernel gave up."""

    def compile(self) -> None:
        """Trace the task as it is now. New code must first agree with NumPy."""
        try:
            self._use(self._traced())
        except Exception as error:  # whatever it is, NumPy will raise it too or get by
            self._use_numpy(brief(error))
        self._wait_for(0)
        if not self._reachable.is_whole:
            self._use_numpy("it holds too many objects to watch them for changes")

    def reset(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree:
        self._notice_changes()
        if seeds is not None and self._wait:  # so that a seed gives one result
            self.compile()
        if seeds is None and self._compiled is not None and not self._recalled:
            self._spares.prepare(ids, self._start_ahead)
            if self._ahead._compiled is not None:
                self._simulations.take_starts(self._ahead._simulations, ids)
                return self._spares.take(ids)
        self._spares.drop()
        return self._reset_now(ids, seeds)

    def _reset_now(self, ids: np.ndarray, seeds: np.ndarray | None) -> Tree:
        with self._on_host(ids):
            obs = super().reset(ids, seeds)
            if seeds is not None:
                self._keys[ids] = [key_of(self._generators[index]) for index in ids]
        return obs

    def step(self, ids: np.ndarray | None, action: Tree) -> SimStep:
        self._notice_changes()
        if self._wait > 1:
            self._wait -= 1
        elif self._wait and (self._had_changed or self._reachable.changed()):
            self._wait_for(_PATIENCE)
        elif self._wait:
            self.compile()
        chosen = self._everyone if ids is None else ids
        if self._compiled is None:
            return self._step_in_numpy(chosen, action)
        result, left = self._step_compiled(self._compiled, ids, action)
        if len(left):
            with self._on_host(left):
                rows = self._step_in_numpy(left, action, tries_lanes=False)
            places = np.searchsorted(chosen, left)
            result = result._replace(diverged=result.diverged.copy())
            tree.map(lambda whole, part: whole.__setitem__(places, part), result, rows)
        return result

    def render(self, slot: int) -> np.ndarray:
        self._fetch(np.array([slot]))
        return super().render(slot)

    def mujoco(self, slot: int) -> NativeSlot:
        self._fetch(ids := np.array([slot]))
        return NativeSlot(self._simulations.batch, slot, self._memory, lambda: self._send(ids))

    def save(self) -> Tree:
        self._notice_changes()
        self._spares.drop()
        self._fetch(self._everyone)
        changed = self._had_changed or self._reachable.changed()
        return super().save() | {"keys": self._keys, "wait": [self._wait, changed]}

    def load(self, state: Tree, obs: Tree) -> np.ndarray:
        self._use(None)
        lost = super().load(state, obs)
        self._keys[:] = state["keys"] if "keys" in state else [*map(key_of, self._generators)]
        self._wait_for(*state.get("wait", [0]))
        if not self._wait:
            self.compile()
        return lost

    def close(self) -> None:
        super().close()
        for name in ("_plan", "_ahead"):  # which ends the threads, and frees the memory
            vars(self).pop(name, None)

    def _simulate(self, threads: int, randomized: Iterable[str]) -> LaneSimulations:
        return LaneSimulations(self._prepared, self.size, threads, randomized, self._physics)

    @functools.cached_property
    def _ahead(self) -> "SimdSlots":
        """A second batch, which holds the spare starts."""
        twin = self._twin(self.size, self._simulations.threads)
        twin._generators = self._generators
        return twin

    def _start_ahead(self, ids: np.ndarray) -> Tree:
        if self._ahead._compiled is not self._compiled:
            self._ahead._use(self._compiled)
        return self._ahead._reset_now(ids, None)

    def _twin(self, size: int, threads: int = 1) -> "SimdSlots":
        return SimdSlots(self._prepared, size, threads, self._randomizer, self._physics)

    def _use(self, compiled: CompiledTask | None) -> None:
        self._spares.drop()
        with self._on_host(self._everyone):
            self._compiled = compiled
            if compiled is not None:
                self._simulations.allocate()
                self._simulations.state.fill("substeps", compiled.substeps)
                self._plan = self._simulations.plan(compiled.kernels)

    def _use_numpy(self, reason: str) -> None:
        self._use(None)
        if reason not in self._reasons:
            self._reasons.add(reason)
            notify(f"{self.name}'s methods run in NumPy, which is slower: {reason}")

    def _step_compiled(
        self, compiled: CompiledTask, ids: np.ndarray | None, action: np.ndarray
    ) -> tuple[SimStep, np.ndarray]:
        """The step, and the slots that have not taken it."""
        state = self._simulations.state
        state.write({"action": action})
        left = self._plan.run(self._everyone if ids is None else ids)
        rows = state.read(compiled.dtypes, ids)
        outputs = [rows[name].astype(dtype, copy=False) for name, dtype in compiled.dtypes.items()]
        obs, reward, endings, info = tree.unflatten(compiled.outputs, outputs)
        return SimStep(obs, reward, endings[0], endings[1], np.zeros(len(reward), bool), info), left

    def _step_in_numpy(self, ids: np.ndarray, action: Tree, tries_lanes: bool = True) -> SimStep:
        self._simulations.tries_lanes, keys = tries_lanes, self._keys[ids]
        result = self._step(NativePhysics(self._simulations, ids, HashRandom(keys)), ids, action)
        self._keys[ids] = keys
        return result

    @contextlib.contextmanager
    def _on_host(self, ids: np.ndarray) -> Iterator[None]:
        """Within, `native` has these slots' state, and may change it."""
        self._fetch(ids)
        yield
        self._send(ids)

    def _fetch(self, ids: np.ndarray) -> None:
        if self._compiled is not None:
            self._simulations.fetch(ids, self._own_arrays())

    def _send(self, ids: np.ndarray) -> None:
        if self._compiled is None:
            return
        arrays = self._own_arrays()
        if all(
            np.abs(x[ids]).max(initial=0) < 2**31 for x in arrays.values() if x.dtype == np.int64
        ):
            self._simulations.send(ids, arrays)
        else:  # a lane's integers are too short for this memory
            self._fetch(np.setdiff1d(self._everyone, ids))
            self._compiled = None

    def _own_arrays(self) -> dict[str, np.ndarray]:
        return tree.paths({"key": self._keys, "memory": self._memory})

    def _notice_changes(self) -> None:
        """By `set_attr` or `call`, or to a config or a global that the task's methods read."""
        if not self._wait and self._reachable.is_whole and self._reachable.changed():
            self._wait_for(_PATIENCE)
            self._use(None)

    def _wait_for(self, steps: int, had_changed: bool = False) -> None:
        """If the task is as it is now after so many steps, it is traced then."""
        self._reachable, self._wait, self._had_changed = Reachable(self._task), steps, had_changed

    def _traced(self) -> CompiledTask:
        compiled = compile_task(self._prepared, self._physics)
        if (code := tuple(kernel.code.digest for kernel in compiled.kernels)) not in self._audited:
            with contextlib.closing(self._twin(_AUDIT_SLOTS)) as twin:
                self.left_to_mujoco = twin._audit(compiled)
            self._audited.add(code)
        return compiled

    def _audit(self, compiled: CompiledTask) -> float:
        """Take each of some random steps both ways. Returns the share that the kernel gave up."""
        ids, space, samples, kept = self._everyone, copy.deepcopy(self.action_space), [], []
        space.seed(0)
        self._use(compiled)
        self._reset_now(ids, ids)
        for _ in range(_AUDIT_STEPS):
            action, memory = np.array([space.sample() for _ in ids]), {"memory": self._memory}
            if self._compiled is None:
                raise OverflowError("its memory has integers of over 32 bits")
            with self._on_host(ids):
                self._simulations.state.fill("substeps", compiled.substeps)
                result, left = self._step_compiled(compiled, None, action)
                ours = result._asdict() | self._simulations.state.read(tree.paths(memory))
                theirs = self._step_in_numpy(ids, action)._asdict() | tree.paths(memory)
            kept.append(~np.isin(ids, left))
            samples.append(tree.map(lambda *both: np.array(both, float), ours, theirs))
        joined = tree.map(
            lambda *parts: np.concatenate(parts, 1)[:, np.concatenate(kept)], *samples
        )
        for name, (ours, theirs) in tree.paths(joined).items():
            size = np.abs(np.nan_to_num(theirs)).mean(0) if len(theirs) else 0
            allowed = _AUDIT_TOLERANCE * size + 1e-5
            off = ~np.isclose(ours, theirs, _AUDIT_TOLERANCE, allowed, equal_nan=True)
            if off.any(tuple(range(1, off.ndim))).sum() > _AUDIT_OUTLIERS * len(off):
                raise ValueError(f"traced, it gives another {name}")
        return 1 - float(np.mean(kept))
