"""Trained policies at work: exported files and videos."""
