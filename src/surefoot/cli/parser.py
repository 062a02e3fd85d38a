"""argparse, with flags and other words in any order, and each mistake as one line."""

import argparse
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from surefoot.core import settings
from surefoot.core.errors import ConfigError, suggest

SETTING = "settings."
"""Starts the `dest` of each argument that is a run's setting, and not a command's own option."""

_NEGATIVE = re.compile(r"-\.?\d")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = _NEGATIVE  # argparse takes -1e-1 for a flag
        self.ends_at: dict[argparse.Action, Callable[[str], bool]] = {}
        """For a flag that takes any number of values, a test of whether a word ends them."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See: {self.prog} --help")

    def flag(self, word: str) -> argparse.Action | None:
        return self._option_string_actions.get(_hyphenated(word).partition("=")[0])

    def parse(self, words: list[str]) -> dict[str, Any]:
        flags, others = list[str](), list[str]()
        for word, of_a_flag in self._classified(words):
            if of_a_flag and _is_flag(word) and not self.flag(word):
                self._refuse(word)
            (flags if of_a_flag else others).append(word)
        dashed = any(word.startswith("-") for word in others)
        args, extra = self.parse_known_args([*flags, "--", *others] if dashed else others + flags)
        if extra:
            self._refuse(extra[0])
        return vars(args)

    def positional_words(self, words: list[str]) -> list[str]:
        return [word for word, of_a_flag in self._classified(words) if not of_a_flag]

    def _classified(self, words: list[str]) -> Iterator[tuple[str, bool]]:
        """Each word, and whether it is a flag or a flag's value."""
        action, taken = None, 0
        for place, word in enumerate(words):
            if word == "--":
                yield from ((rest, False) for rest in words[place + 1 :])
                return
            if _is_flag(word):
                action, taken = None if "=" in word else self.flag(word), 0
                yield _hyphenated(word), True
                continue
            if action and not self._takes(action, taken, word):
                action = None
            taken += 1
            yield word, action is not None

    def _takes(self, action: argparse.Action, taken: int, word: str) -> bool:
        most = {None: 1, "?": 1, 0: 0}.get(action.nargs)
        if most is not None and taken >= most:
            return False
        needed = not taken and action.nargs in (None, "+")
        return needed or not (action in self.ends_at and self.ends_at[action](word))

    def _refuse(self, word: str) -> NoReturn:
        name = settings.ours(word.partition("=")[0].lstrip("-").replace("-", "_"))
        if name in ("task", "algorithm") and any(x.dest == SETTING + name for x in self._actions):
            hint = f"The {name} takes no flag, as in: {self.prog} ppo CartPole-v1"
        else:
            flags = [*self._option_string_actions] if _is_flag(word) else []
            hint = suggest(_hyphenated(f"--{name}"), flags, f"See: {self.prog} --help")
        raise ConfigError(f"{self.prog} does not take {word!r}. {hint}")


def _is_flag(word: str) -> bool:
    name = word.partition("=")[0]
    return name.startswith("-") and name != "-" and " " not in name and not _NEGATIVE.match(name)


def _hyphenated(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
