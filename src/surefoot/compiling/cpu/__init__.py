"""Kernels for compiled graphs on CPUs."""
