"""Engines simulate, in arrays. The rules that they share live in `episodes`."""
