"""Turning the functions of an agent into graphs."""
