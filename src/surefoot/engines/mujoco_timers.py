"""Switches off MuJoCo's profiling timers while envs step.

MuJoCo's Python bindings install a clock that every stage of every step reads, which takes a
sixth of the time on small models. They offer no way to remove it, so this writes to the library's
exported `mjcb_time` pointer. Results do not change, and the clock is put back after each call.
"""

import ctypes
from pathlib import Path

import mujoco


def _find_clock() -> ctypes.c_void_p:
    folder = Path(mujoco.__file__).parent
    for path in (*folder.glob("libmujoco.*"), *folder.glob("mujoco.dll")):
        try:
            return ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "mjcb_time")
        except (OSError, ValueError):
            continue
    return ctypes.c_void_p()  # an unusual build: its timers stay on


_CLOCK = _find_clock()


class Untimed:
    def __enter__(self) -> None:
        self._clock, _CLOCK.value = _CLOCK.value, None

    def __exit__(self, *exception: object) -> None:
        if self._clock:  # else another thread has it, and will put it back
            _CLOCK.value = self._clock
