"""The command line: its arguments, and how a mistake is reported.

PyTorch is imported only once a command needs it, so that help comes at once.
"""

import argparse
import contextlib
import dataclasses
import gc
import io
import os
import re
import sys
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from surefoot import __version__
from surefoot.core import references, settings, trust
from surefoot.core.errors import ConfigError, SurefootError, SurefootWarning, notify, suggest
from surefoot.core.garbage import seldom_collected
from surefoot.runs import config
from surefoot.runs.config import RunConfig

SETTING = "settings."
"""Starts the `dest` of each argument that is a run's setting, and not a command's own option."""

Add = Callable[..., None]
"""A command's `Parser.add`."""

_NEGATIVE = re.compile(r"-\.?\d")
_TASK = re.compile(r".+-v\d+|(brax|playground|surefoot)/[^:]+|.+\.(?i:urdf|xml|mjcf|xacro)")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a code page lacks most letters of most paths
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), references.without_current_folder():
            _show_our_warnings_briefly()
            return _run(argv)
    except SurefootError as error:
        if os.environ.get("SUREFOOT_TRACEBACK"):
            raise
        notify(f"error: {error}")
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:  # as after `surefoot list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        if error.filename is None:
            raise
        notify(f"error: {error.filename}: {error.strerror}. Check the path.")
        return 1
    except KeyboardInterrupt:
        return 130


def _run(argv: list[str]) -> int:
    top, parsers = build_parser()
    name = next((word for word in argv if word in parsers), None)
    if name is None or not (argv[0] == name or argv[0].startswith("--")) or top.flag(argv[0]):
        top.parse_args(argv)  # which shows the help or the version, or refuses
    assert name is not None
    parser, words = parsers[name], argv.copy()
    words.remove(name)
    if name in ("train", "tune") and words not in ([], ["-h"], ["--help"]):
        _add_algorithm(parser, words)
    args = parser.parse(words)
    args.given = trust.given(_settings_among(args))

    with _importing():
        from surefoot.cli import commands

    for module in vars(args).get("imports") or ():
        references.import_module(module, references.folder_of(module))
    return getattr(commands, f"do_{name}")(args) or 0


def _settings_among(args: argparse.Namespace) -> config.Settings:
    """Those that were given. `--net-arch 64 64` reads as `--net-arch 64,64` does."""
    return {
        dest.removeprefix(SETTING): " ".join(value) if isinstance(value, list) else value
        for dest, value in vars(args).items()
        if dest.startswith(SETTING) and value is not None
    }


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Modules are never freed, so the garbage collector need not search them, now or later."""
    with seldom_collected():
        yield
        gc.freeze()


def _show_our_warnings_briefly() -> None:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, SurefootWarning):
            notify(f"warning: {message}")
        else:
            usual(message, category, *where, **more)

    warnings.showwarning = show


class Parser(argparse.ArgumentParser):
    """Takes flags and other words in any order, and reports each mistake as one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = _NEGATIVE  # argparse takes -1e-1 for a flag
        self.ends_at: dict[argparse.Action | None, Callable[[str], object] | None] = {}
        """A test of whether a word ends a flag's values. Under None is that for other flags."""

    def add(
        self, name: str, metavar: str | None, doc: str, until: Any = None, **options: Any
    ) -> None:
        """A flag with no `metavar` is a switch. `until` tells which word ends a flag's values."""
        shape: Any = {"metavar": metavar} if metavar else {"action": "store_true"}
        self.ends_at[self.add_argument(name, help=doc, **shape | options)] = until

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See: {self.prog} --help")

    def flag(self, word: str) -> argparse.Action | None:
        return self._option_string_actions.get(_hyphenated(word).partition("=")[0])

    def parse(self, words: list[str]) -> argparse.Namespace:
        flags, others = self.split(words)
        for unknown in (word for word in flags if _is_flag(word) and not self.flag(word)):
            name = settings.ours(unknown.partition("=")[0].lstrip("-").replace("-", "_"))
            known = self._option_string_actions
            hint = suggest(_hyphenated(f"--{name}"), known, f"See: {self.prog} --help")
            if name in ("task", "algorithm") and self.flag("--config"):
                hint = f"The {name} takes no flag, as in: {self.prog} ppo CartPole-v1"
            raise ConfigError(f"{self.prog} does not take {unknown!r}. {hint}")
        return self.parse_args(others + flags)

    def split(self, words: list[str]) -> tuple[list[str], list[str]]:
        """The flags with their values, and the other words."""
        flags, others = list[str](), list[str]()
        flag, taken = None, 0
        for word in words:
            if word == "--":
                flag = None
            elif _is_flag(word):
                flags.append(_hyphenated(word))
                flag, taken = None if "=" in word else word, 0
            elif flag and self._takes(self.flag(flag), taken, word):
                flags.append(word)
                taken += 1
            else:
                others.append(word)
                flag = None
        return flags, others

    def _takes(self, action: argparse.Action | None, taken: int, word: str) -> bool:
        count = action.nargs if action else "*"
        if count == 0 or (taken and count in (None, "?")):
            return False
        is_needed = not taken and count in (None, "+")
        ends = self.ends_at.get(action) or self.ends_at.get(None)
        return is_needed or not (ends and ends(word))


def _is_flag(word: str) -> bool:
    name = word.partition("=")[0]
    return name.startswith("-") and name != "-" and " " not in name and not _NEGATIVE.match(name)


def _hyphenated(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def build_parser() -> tuple[Parser, dict[str, Parser]]:
    """The whole parser, and each command's. An algorithm's flags are added once it is known."""
    top = Parser(prog="surefoot", description="Reinforcement learning on any simulator.")
    top.add_argument("--version", action="version", version=f"surefoot {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, epilog: str | None = None) -> Add:
        return commands.add_parser(name, help=summary, description=summary, epilog=epilog).add

    add = command(
        "train",
        "Train an agent, into a run folder.",
        "Settings come from the defaults, the shipped recipe, --config and the flags, each "
        "overriding the last. `surefoot train ppo --help` adds that algorithm's settings.",
    )
    add("--out", "RUN", "the run folder; resumes it if it exists")
    doc = "such as 0 1 2 or 0-4: a run each, in OUT/seed-N"
    add("--seeds", "S", doc, nargs="+", until=lambda x: ":" in x or any(map(str.isalpha, x)))
    _add_experiment(add)

    add = command("resume", "Go on with a stopped run.")
    _add_run(add, "the run folder")
    _add_training(add, RunConfig.names("incidental", "watching"))

    add = command(
        "tune",
        "Search for good settings.",
        "A space has lines like `learning_rate = { low = 1e-4, high = 1e-2, log = true }` and "
        "`n_steps = [16, 32]`. Other settings are given as to `train`. `--seed` seeds the search "
        "and its trials.",
    )
    add("--space", "FILE", "a TOML file of ranges and choices", required=True)
    add("--trials", "N", "how many the study is to have in all")
    add("--budget", "TIME", "start no trial after this long, such as 30m or 2h")
    add("--metric", "METRIC", "the column of metrics.csv to maximise (eval_return)")
    add("--minimize", None, "make it small instead")
    add("--no-prune", None, "let poor trials run to their end", dest="prune", action="store_false")
    add("--finalists", "N", "how many of the best train again on fresh seeds (3)")
    add("--fresh-seeds", "N", "how many seeds each of them gets (3)")
    add("--out", "FOLDER", "for the study and its runs; goes on if it exists")
    add("--storage", "URL", "a database for the study, as Optuna names one")
    _add_experiment(add)

    add = command("eval", "Score a trained policy.")
    _add_policy(add)
    add("--episodes", "N", "how many to play (10)", default=10)
    add("--json", None, "print all the results as JSON")
    add("--stochastic", None, "sample the actions")
    add("--device", "D", "cpu, cuda, mps or auto", default="cpu")
    _add_world(add)

    add = command("margins", "Show how much delay, load and the like a robot's policy can stand.")
    _add_policy(add)
    add("--episodes", "N", "how many to play at each point (16)", default=16)
    add("--out", "FILE", "the picture (margins.png in the run)")
    _add_episodes(add)

    add = command("play", "Watch and steer a policy in a browser, even while it trains.")
    _add_policy(add)
    add("--host", "HOST", "the address to listen on (127.0.0.1)", default="127.0.0.1")
    add("--port", "N", "0 for any that is free (8080)", default=8080)
    _add_world(add, engine="auto")

    add = command("video", "Film a trained policy.")
    _add_policy(add)
    add("--out", "FILE", "an .mp4 or a .gif (video.mp4 in the run)")
    add("--episodes", "N", "how many to film (1)")
    add("--max-steps", "N", "stop after this many steps")
    add("--fps", "N", "the most frames a second (30)")
    add("--width", "PIXELS", "scale the picture")
    _add_world(add)

    add = command("export", "Write a policy as ONNX or a torch.export program.")
    _add_policy(add)
    add("--out", "FILE", "an .onnx or a .pt2 (policy.onnx in the run)")

    add = command("plot", "Chart runs together, with seeds as a median and a band.")
    add("runs", "RUN", "run folders", nargs="+")
    add("--out", "FILE", "the picture (plot.png)", default="plot.png")
    add("--metric", "METRIC", "a column of metrics.csv (episode_return)")
    doc = "several columns, or patterns such as 'info/*', in a panel each"
    add("--y", "METRIC", doc, dest="metric", nargs="+", until=os.path.isdir)
    add("--x", "steps|seconds", "the x axis (steps)")

    add = command("compare", "Give each group's interquartile mean, with an interval.")
    add("folders", "FOLDER", "each holds a group's runs", nargs="+")
    add("--metric", "METRIC", "a column of metrics.csv (eval_return)")
    add("--json", None, "print JSON in place of the table")
    add("--out", "FILE", "also draw a figure: a .pdf, .svg or .png")
    add("--ranges", "FILE", 'TOML lines like "Ant-v5" = [0, 6000]')
    _add_trust(add)

    add = command("list", "List the algorithms, the tasks and the shipped recipes.")
    add("pattern", "PATTERN", "only tasks that contain this", nargs="?", default="")

    command("doctor", "Check this machine, and say how to mend what does not work.")
    return top, commands.choices


def _add_experiment(add: Add) -> None:
    add(SETTING + "algorithm", "ALGORITHM", "one from `surefoot list`, or module:Class", nargs="?")
    doc = "a name from `surefoot list`, a robot's URDF or MJCF file, or module:name"
    add(SETTING + "task", "TASK", doc, nargs="?")
    add("--jobs", "N", "how many runs at a time share the cores (1)")
    add("--config", "FILE", "a TOML file of settings")
    doc = "use the task's domain randomization"
    add("--randomize", None, doc, dest=SETTING + "randomize", action=argparse.BooleanOptionalAction)
    _add_env_kwargs(add, "options for the simulator, or one JSON object")
    _add_training(add, RunConfig.names())
    _add_trust(add)


def _add_training(add: Add, names: list[str]) -> None:
    for field in dataclasses.fields(RunConfig):
        if field.name in names and (metavar := field.metadata.get("metavar")):
            flag = _hyphenated(f"--{field.name}")
            add(flag, metavar, field.metadata["doc"], dest=SETTING + field.name)
    add("--save-every", "SECONDS", "between checkpoints (60)")
    add("--quiet", None, "show no progress", dest="progress", action="store_false")


def _add_run(add: Add, doc: str) -> None:
    add("run", "RUN", doc)
    doc = "a module that defines your algorithm or registers your env"
    add("--import", "MODULE", doc, dest="imports", action="append")
    _add_trust(add)


def _add_trust(add: Add) -> None:
    add("--trust", None, "run the code that a stored run names, though you never trained with it")


def _add_policy(add: Add) -> None:
    _add_run(add, "a run folder or a checkpoint")
    add("--best", None, "the run's best policy, not its last")


def _add_world(add: Add, engine: str | None = None) -> None:
    usual = "the best for a CPU" if engine else "the one that it trained on"
    add("--engine", "E", f"by default native for a Task, else {usual}", default=engine)
    doc = "domain randomization; by default as in training"
    add("--randomize", None, doc, action=argparse.BooleanOptionalAction)
    _add_env_kwargs(add, "simulator options to change")
    _add_episodes(add)


def _add_episodes(add: Add) -> None:
    doc = "use the task's code and files as they are today, though they have changed"
    add("--current-world", None, doc)
    add("--seed", "S", "seeds the episodes (0)", default=0)


def _add_env_kwargs(add: Add, doc: str) -> None:
    no_option = re.compile(r"[^={]*").fullmatch
    add("--env-kwargs", "KEY=VALUE", doc, nargs="+", action="extend", until=no_option)


def _add_algorithm(parser: Parser, words: list[str]) -> None:
    """Add a flag for each setting of the algorithm that `words` name, or that their file names."""
    with _importing():
        from surefoot.algorithms import SHIPPED
        from surefoot.runs import build

    parser.ends_at[None] = lambda word: bool(
        word.lower() in SHIPPED or references.names_object(word) or _TASK.fullmatch(word)
    )
    finder = Parser(prog=parser.prog, add_help=False)
    finder.add_argument("--config", type=Path)
    flags, others = parser.split(words)
    file = finder.parse_known_args(flags)[0].config
    names = [word for word in others if not _TASK.fullmatch(word)]
    if file and not names:
        given = config.read_layer(file, "--trust" in flags)
    else:
        given = trust.given({"algorithm": (names or others)[0]} if others else {})
    if "algorithm" not in given:
        return

    cls = build.algorithm_of(given).Config
    add = parser.add_argument_group(
        f"{cls.__name__}, with the defaults that recipes override"
    ).add_argument
    for field in dataclasses.fields(cls):
        flag, kind = field.name.replace("_", "-"), settings.field_types(cls)[field.name]
        if parser.flag(f"--{flag}") or parser.flag(f"--no-{flag}"):
            raise ConfigError(
                f"{cls.__name__} has a setting named {field.name}, and `{parser.prog}` has such a "
                "flag of its own. Rename the setting."
            )
        kinds = (kind, *typing.get_args(kind))
        common: dict[str, Any] = {"dest": SETTING + field.name, "default": None}
        options: dict[str, Any] = {"metavar": "X"}
        if bool in kinds:
            options = {"metavar": "BOOL", "nargs": "?", "const": True}
            add(f"--no-{flag}", action="store_false", help=argparse.SUPPRESS, **common)
        elif any(typing.get_origin(each) in (tuple, list) for each in kinds):
            options["nargs"] = "*"
        doc = f"{field.metadata.get('doc', '')} ({field.default})".replace("%", "%%")
        add(f"--{flag}", help=doc, **common, **options)
