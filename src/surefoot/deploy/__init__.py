"""Trained policies at work: exported files, videos and the live viewer."""
