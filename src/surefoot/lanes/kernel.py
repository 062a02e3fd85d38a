"""Compiles programs for this CPU, and runs them on threads over the memory of a batch.

A batch is kept in blocks of as many slots as a vector has lanes. A block takes a row for each
number, so that one load brings that number for all its slots.
"""

import contextlib
import ctypes
import functools
import hashlib
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from surefoot.core.files import cache_folder, replacing
from surefoot.lanes import codegen
from surefoot.lanes.program import Cell, Kind, Program, kind_of

_SPINS = 200_000
"""How often the caller looks whether the other threads have finished, before it sleeps."""
_COMPILING = threading.Lock()


class Target(NamedTuple):
    cpu: str
    features: str
    lanes: int
    """0 if its vectors will not do."""


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    has = features.split(",").__contains__
    has_neon = llvm.get_process_triple().startswith(("aarch64", "arm64"))
    lanes = 16 if has("+avx512dq") else 8 if has("+avx2") else 4 * (has("+sse4.1") or has_neon)
    return Target(llvm.get_host_cpu_name(), features, lanes)


class Code:
    """Machine code, which lasts as long as this does. The cache on disk only saves time."""

    def __init__(self, text: str, target: Target) -> None:
        self.digest = hashlib.sha256(f"{llvmlite.__version__}{target}{text}".encode()).hexdigest()
        machine = llvm.Target.from_default_triple().create_target_machine(
            target.cpu, target.features, opt=1, jit=True
        )
        path, stored = cache_folder() / "kernels" / self.digest, b""
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
        if stored[:32] != self._checksum(code := stored[32:]):  # damaged code would crash us
            code = machine.emit_object(llvm.parse_assembly(text))
            with contextlib.suppress(OSError), replacing(path) as temporary:
                temporary.write_bytes(self._checksum(code) + code)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address("main")

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self.digest.encode() + code).digest()


_code = functools.lru_cache(32)(Code)


class Kernel:
    """A compiled program. Lanes in which it gives up get their `PENDING` set again."""

    def __init__(self, program: Program, pooled: bool = False) -> None:
        program.store(PENDING, program.load(PENDING) | program.gave_up)
        text, self.constants, self.scratch_rows = codegen.generate(program, host().lanes, pooled)
        with _COMPILING:
            self.code = _code(text, host())


PENDING = Cell(bool, space="state")
"""The first row of the state: the slots that are yet to be stepped."""


class Layout:
    """The rows of the named arrays in one space of memory."""

    def __init__(self, space: str) -> None:
        self.space, self.rows = space, 1  # the first is for `PENDING`
        self.arrays: dict[str, tuple[Cell, tuple[int, ...]]] = {}

    def declare(self, name: str, like: Any) -> None:
        """Make room for an array of that shape and kind in each slot, unless there is some."""
        if name not in self.arrays:
            kind: Kind = kind_of(np.asarray(like).dtype.type(0))
            self.arrays[name] = Cell(kind, np.size(like), self.space, self.rows), np.shape(like)
            self.rows += np.size(like)

    def load(self, program: Program, name: str) -> np.ndarray:
        cell, shape = self.arrays[name]
        return np.array([program.load(cell, i) for i in range(cell.size)], object).reshape(shape)

    def store(self, program: Program, name: str, values: Any) -> None:
        cell, shape = self.arrays[name]
        for index, value in enumerate(np.broadcast_to(np.asarray(values, object), shape).flat):
            program.store(cell, value, index)


class Blocks:
    """One space of memory, for `size` slots. Arrays go in and out as `[slots, ...]`."""

    def __init__(self, layout: Layout, size: int) -> None:
        self.arrays, self._size, self._lanes = dict(layout.arrays), size, host().lanes
        self.words = _aligned(math.ceil(size / self._lanes), layout.rows, self._lanes)

    def read(self, names: Iterable[str], ids: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Copies, in 32 bits."""
        rows = None if ids is None else self.words[ids // self._lanes, :, ids % self._lanes]
        found = {}
        for name in names:
            cell, shape = self.arrays[name]
            if rows is None:
                part = self._part(self.words, cell).swapaxes(1, 2).copy()
                found[name] = part.reshape(self.words[:, 0].size, *shape)[: self._size]
            else:
                found[name] = self._part(rows, cell).reshape(len(rows), *shape)
        return found

    def write(self, arrays: Mapping[str, np.ndarray], ids: np.ndarray | None = None) -> None:
        if ids is None and self._size % self._lanes == 0:
            for name, array in arrays.items():
                part = self._part(self.words, self.arrays[name][0]).swapaxes(1, 2)
                part[...] = array.reshape(part.shape)
            return
        blocks, lanes = np.divmod(np.arange(self._size) if ids is None else ids, self._lanes)
        rows = self.words[blocks, :, lanes]
        for name, array in arrays.items():
            part = self._part(rows, self.arrays[name][0])
            part[...] = array.reshape(part.shape)
        self.words[blocks, :, lanes] = rows

    def copy_slots(self, source: "Blocks", ids: np.ndarray, first: str | None = None) -> None:
        """All their arrays, or those from `first` on."""
        rows = slice(self.arrays[first][0].row if first else 1, None)
        blocks, lanes = np.divmod(ids, self._lanes)
        self.words[blocks, rows, lanes] = source.words[blocks, rows, lanes]

    def fill(self, name: str, value: float) -> None:
        """In every lane, even those beyond the last slot."""
        self._part(self.words, self.arrays[name][0])[...] = value

    @staticmethod
    def _part(words: np.ndarray, cell: Cell) -> np.ndarray:
        part = words[:, cell.row : cell.row + cell.size]
        return part.view(np.float32) if cell.kind is float else part


class Plan:
    """Kernels that run one after another on each block. Threads take blocks as they come free."""

    def __init__(
        self, kernels: Sequence[Kernel], state: Blocks, parameters: Blocks, threads: int
    ) -> None:
        blocks, rows, lanes = state.words.shape
        with _COMPILING:
            self._code = _code(_DRIVER.replace("LANES", str(lanes)), host())
        self._drive = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, ctypes.c_int64)(
            self._code.address
        )
        self._kept, self._pending = (kernels, parameters), state.words[:, 0]
        job = [blocks, state.words.ctypes.data, rows, parameters.words.ctypes.data]
        job += [parameters.words.shape[1], len(kernels)]
        job += [
            x for kernel in kernels for x in (kernel.code.address, kernel.constants.ctypes.data)
        ]
        self._job = (ctypes.c_int64 * len(job))(*job)
        room = rows + max(kernel.scratch_rows for kernel in kernels)
        self._memory = [_aligned(room, lanes) for _ in range(min(threads, blocks))]
        self._own, *self._others = (memory.ctypes.data for memory in self._memory)
        # A thread that wakes late may still be in an earlier call, so each has a pool of its own.
        self._pools = [ThreadPoolExecutor(1, "surefoot-simd") for _ in self._others]

    def run(self, ids: np.ndarray) -> np.ndarray:
        """Step these slots. Returns those in which a kernel gave up, which stay as they were."""
        self._pending[np.divmod(ids, self._pending.shape[1])] = 1
        progress = (ctypes.c_int64 * 2)()
        helpers = [
            pool.submit(self._help, progress, memory)
            for pool, memory in zip(self._pools, self._others, strict=True)
        ]
        if not self._drive(self._job, progress, self._own, _SPINS):
            for helper in helpers:
                helper.result()
        left = np.flatnonzero(self._pending)
        self._pending[...] = 0
        return left

    def _help(self, progress: Any, memory: int) -> None:
        self._drive(self._job, progress, memory, 0)


def _aligned(*shape: int) -> np.ndarray:
    raw = np.zeros(math.prod(shape) + 16, np.int32)
    return raw[-raw.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


# The job is (blocks, state, its rows, parameters, their rows, kernels, and for each of those its
# code and its constants). Progress is (blocks taken, blocks finished). Kernels work on a copy of a
# block's state, which goes back in the lanes that were pending and did not give up.
_DRIVER = """
define i32 @main(ptr %job, ptr %progress, ptr %copy, i64 %spins) nounwind {
  %header = load {i64, ptr, i64, ptr, i64, i64}, ptr %job
  %blocks = extractvalue {i64, ptr, i64, ptr, i64, i64} %header, 0
  %states = extractvalue {i64, ptr, i64, ptr, i64, i64} %header, 1
  %rows = extractvalue {i64, ptr, i64, ptr, i64, i64} %header, 2
  %fixed = extractvalue {i64, ptr, i64, ptr, i64, i64} %header, 3
  %fixed.rows = extractvalue {i64, ptr, i64, ptr, i64, i64} %header, 4
  %kernels = extractvalue {i64, ptr, i64, ptr, i64, i64} %header, 5
  %finished = getelementptr i64, ptr %progress, i64 1
  %scratch = getelementptr <LANES x i32>, ptr %copy, i64 %rows
  br label %take
take:
  %block = atomicrmw add ptr %progress, i64 1 monotonic
  %exists = icmp slt i64 %block, %blocks
  br i1 %exists, label %begin, label %wait
begin:
  %first = mul i64 %block, %rows
  %state = getelementptr <LANES x i32>, ptr %states, i64 %first
  %fixed.first = mul i64 %block, %fixed.rows
  %parameters = getelementptr <LANES x i32>, ptr %fixed, i64 %fixed.first
  %pending = load <LANES x i32>, ptr %state
  %some = call i32 @llvm.vector.reduce.or(<LANES x i32> %pending)
  %idle = icmp eq i32 %some, 0
  br i1 %idle, label %end, label %enter
enter:
  call void @move(ptr %state, ptr %copy, i64 %rows, <LANES x i32> splat (i32 1))
  store <LANES x i32> zeroinitializer, ptr %copy
  br label %kernel
kernel:
  %index = phi i64 [0, %enter], [%next, %kernel]
  %next = add i64 %index, 1
  %entry = add i64 %index, 3
  %place = getelementptr {ptr, ptr}, ptr %job, i64 %entry
  %pair = load {ptr, ptr}, ptr %place
  %code = extractvalue {ptr, ptr} %pair, 0
  %constants = extractvalue {ptr, ptr} %pair, 1
  call void %code(ptr %copy, ptr %parameters, ptr %scratch, ptr %constants)
  %more = icmp slt i64 %next, %kernels
  br i1 %more, label %kernel, label %leave
leave:
  %gave.up = load <LANES x i32>, ptr %copy
  %stepped = sub <LANES x i32> %pending, %gave.up
  call void @move(ptr %copy, ptr %state, i64 %rows, <LANES x i32> %stepped)
  br label %end
end:
  atomicrmw add ptr %finished, i64 1 release
  br label %take
wait:
  %spin = phi i64 [0, %take], [%spun, %again]
  %count = load atomic i64, ptr %finished acquire, align 8
  %all = icmp eq i64 %count, %blocks
  br i1 %all, label %stop, label %again
again:
  %spun = add i64 %spin, 1
  %patient = icmp slt i64 %spin, %spins
  br i1 %patient, label %wait, label %stop
stop:
  %result = zext i1 %all to i32
  ret i32 %result
}

define internal void @move(ptr %from, ptr %to, i64 %rows, <LANES x i32> %where) nounwind {
start:
  %mask = icmp sgt <LANES x i32> %where, zeroinitializer
  br label %row
row:
  %index = phi i64 [0, %start], [%next, %row]
  %source = getelementptr <LANES x i32>, ptr %from, i64 %index
  %target = getelementptr <LANES x i32>, ptr %to, i64 %index
  %new = load <LANES x i32>, ptr %source
  %old = load <LANES x i32>, ptr %target
  %chosen = select <LANES x i1> %mask, <LANES x i32> %new, <LANES x i32> %old
  store <LANES x i32> %chosen, ptr %target
  %next = add i64 %index, 1
  %more = icmp slt i64 %next, %rows
  br i1 %more, label %row, label %stop
stop:
  ret void
}
"""
