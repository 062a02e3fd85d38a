"""A user's methods are read along with whatever they lead to."""

import functools

import carriers

from surefoot.core import users_code

LEVEL = BONUS = 0


@functools.cache
def bonus():
    return BONUS


class Walker:
    @property
    def level(self):
        return LEVEL

    @staticmethod
    def pay(data):
        return bonus() + carriers.in_module(None) + getattr(data, "qfrc_fluid", 0)


def test_globals_are_found_through_properties_wrappers_and_modules():
    found = {name for each in users_code.globals_of([Walker()]) for name in each.names}
    assert {"LEVEL", "BONUS", "EPISODES"} <= found


def test_mentions_has_strings_and_only_the_code_that_counts():
    found = users_code.mentions([Walker()], lambda code: code.__module__ == __name__)
    assert {"qfrc_fluid", "BONUS"} <= found and "EPISODES" not in found
