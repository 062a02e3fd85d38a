"""What MuJoCo Warp had no room for, and what to tell the user."""

import enum


class Overflow(enum.Flag):
    """The bits of Warp's `OverflowType` for which something is dropped. The others only say that
    the solver took all its iterations."""

    NEFC = 1 << 0
    NJMAX_NNZ = 1 << 1
    BROADPHASE = 1 << 2
    NARROWPHASE = 1 << 3
    CCD = 1 << 4
    HFIELD = 1 << 5
    CONTACT_MATCH = 1 << 6
    NVMAX = 1 << 7
    EPA_HORIZON = 1 << 8
    TACTILE = 1 << 11


_CONSTRAINTS = Overflow.NEFC | Overflow.NJMAX_NNZ
_CONTACTS = Overflow.BROADPHASE | Overflow.NARROWPHASE | Overflow.CCD
SPOILING = _CONSTRAINTS | _CONTACTS | Overflow.NVMAX
"""These drop whole forces, so the step counts as diverged. The rest coarsen a contact or sensor."""


def warnings(name: str, bits: int) -> list[str]:
    found, ends = Overflow(bits), "Each such episode ends as truncated, and counts as diverged"
    said = [
        f"MuJoCo Warp had no room for some {what} of {name}. {ends}. Raise {size} in the model's "
        f"<size>, or for a Playground env {option} in env_kwargs."
        for kind, what, size, option in [
            (_CONTACTS, "contacts", "nconmax", "naconmax"),
            (_CONSTRAINTS, "constraints", "njmax", "njmax"),
        ]
        if found & kind
    ]
    return said + [
        f"MuJoCo Warp dropped part of a step of {name}, as its {kind.name} buffer overflowed. "
        "Simplify the geoms that collide, or use another engine."
        for kind in found & ~_CONTACTS & ~_CONSTRAINTS
    ]
