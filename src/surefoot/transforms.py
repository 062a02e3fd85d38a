"""Transforms wrap an `Env` and are one. They nest in any order, on any engine."""

from surefoot.envs.transforms import (
    FlattenObservation,
    FrameStack,
    MapAction,
    MapObservation,
    MapReward,
    TimeLimit,
    Transform,
)

__all__ = [
    "FlattenObservation",
    "FrameStack",
    "MapAction",
    "MapObservation",
    "MapReward",
    "TimeLimit",
    "Transform",
]
