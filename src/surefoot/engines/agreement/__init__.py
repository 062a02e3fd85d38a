"""Holds another physics engine to C MuJoCo, on the user's own model."""
