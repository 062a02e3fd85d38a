"""Batched environments, their engines and their transforms."""
