# ruff: noqa  # MOVED
from surefoot.checks.randomization import warn_of_no_effect  # MOVED


def of_field(*_):  # MOVED
    return []


def warn_of_unfelt(model, samples, parts, read):  # MOVED
    warn_of_no_effect(model, samples, read)
