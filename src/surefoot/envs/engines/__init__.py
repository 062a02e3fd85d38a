"""Engines only simulate. The rules that they share live in `envs.episodes`."""
