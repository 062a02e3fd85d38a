"""Runs: their settings, their folders, and training that can be stopped and resumed."""
