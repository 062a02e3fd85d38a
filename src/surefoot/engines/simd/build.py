"""From a task to its slots on `simd`, by way of the proof that they are right."""

import numpy as np

from surefoot.checks import verdicts
from surefoot.core.errors import ConfigError, TooLargeError
from surefoot.dynamics import support
from surefoot.engines.simd import check
from surefoot.engines.simd.physics import STATE, CompiledPhysics
from surefoot.engines.simd.slots import SimdSlots
from surefoot.lanes import kernel
from surefoot.tasks.prepared import PreparedTask
from surefoot.tasks.randomization import Randomizer


def proven_slots(
    task: PreparedTask, size: int, threads: int | None, randomizer: Randomizer | None, name: str
) -> SimdSlots:
    cure = "Use engine='native'."
    if not kernel.host().lanes:
        raise ConfigError(f"simd needs a CPU with SSE4.1 or NEON. {cure}")
    if feature := support.missing(task.model, task.fields - set(STATE)):
        raise ConfigError(f"simd does not support {feature}, which {name} needs. {cure}")
    varied = set(task.derivation.of(np, dict.fromkeys(randomizer.fields if randomizer else ())))
    try:
        physics = CompiledPhysics(task.model, task.fields, varied)
    except TooLargeError as error:
        raise ConfigError(f"{name}'s model is too large for simd, as {error} {cure}") from error
    if complaint := verdicts.complaint(check.task_check(task, randomizer, physics), name):
        raise ConfigError(f"{complaint}. {cure}")
    slots = SimdSlots(task, size, threads, randomizer, physics)
    slots.compile()
    return slots
