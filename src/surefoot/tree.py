"""Helpers for observations, actions and records that nest: dicts, tuples and dataclasses."""

from surefoot.core.tree import leaves, map, paths, unflatten

__all__ = ["leaves", "map", "paths", "unflatten"]
