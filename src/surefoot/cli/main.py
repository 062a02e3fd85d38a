"""The command line: its arguments, and how a mistake is reported.

PyTorch is imported only once a command needs it, so that help comes at once.
"""

import argparse
import contextlib
import dataclasses
import gc
import os
import re
import sys
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from surefoot import __version__
from surefoot.core import settings
from surefoot.core.errors import ConfigError, SurefootError, SurefootWarning, notify, suggest
from surefoot.core.garbage import seldom_collected
from surefoot.runs import config
from surefoot.runs.config import RunConfig

SETTING = "settings."
"""Starts the `dest` of each argument that is a run's setting, and not a command's own option."""

_NEGATIVE = re.compile(r"-\.?\d")
_TASK = re.compile(r".+-v\d+|(brax|playground|surefoot)/[^:]+")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        with warnings.catch_warnings():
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
    given = {key.removeprefix(SETTING): args.pop(key) for key in [*args] if key.startswith(SETTING)}
    if name in ("train", "resume", "tune"):  # `--net-arch 64 64` reads as `--net-arch 64,64` does
        args["given"] = {k: " ".join(v) if isinstance(v, list) else v for k, v in given.items()}

    with _importing():
        from surefoot.cli import commands
        from surefoot.runs import build

    for module in args.pop("imports", None) or ():
        build.import_module(module)
    return commands.COMMANDS[name](**args) or 0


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
        self.ends_at: dict[argparse.Action | None, Callable[[str], bool]] = {}
        """A test of whether a word ends a flag's values. Under None is that for other flags."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See: {self.prog} --help")

    def flag(self, word: str) -> argparse.Action | None:
        return self._option_string_actions.get(_hyphenated(word).partition("=")[0])

    def parse(self, words: list[str]) -> dict[str, Any]:
        flags, others = self.split(words)
        for unknown in (word for word in flags if _is_flag(word) and not self.flag(word)):
            name = settings.ours(unknown.partition("=")[0].lstrip("-").replace("-", "_"))
            known = self._option_string_actions
            hint = suggest(_hyphenated(f"--{name}"), known, f"See: {self.prog} --help")
            if name in ("task", "algorithm") and self.flag("--config"):
                hint = f"The {name} takes no flag, as in: {self.prog} ppo CartPole-v1"
            raise ConfigError(f"{self.prog} does not take {unknown!r}. {hint}")
        return vars(self.parse_args(others + flags))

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
    parser = Parser(prog="surefoot", description="Reinforcement learning on any simulator.")
    parser.add_argument("--version", action="version", version=f"surefoot {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, **options: Any) -> Parser:
        return commands.add_parser(name, help=summary, description=summary, **options)

    unset = {"argument_default": argparse.SUPPRESS}  # so that only given flags override a recipe
    _train(command("train", "Train an agent, into a run folder.", **unset))
    _resume(command("resume", "Go on with a stopped run.", **unset))
    _tune(command("tune", "Search for good settings.", **unset))
    _eval(command("eval", "Score a trained policy."))
    _play(command("play", "Watch and steer a policy in a browser, even while it trains."))
    _video(command("video", "Film a trained policy."))
    _export(command("export", "Write a policy as ONNX or a torch.export program."))
    _plot(command("plot", "Chart runs together, with seeds as a median and a band."))
    _compare(command("compare", "Give each group's interquartile mean, with an interval."))
    listing = command("list", "List the algorithms, the tasks and the shipped recipes.")
    listing.add_argument("pattern", nargs="?", default="", help="only tasks that contain this")
    command("doctor", "Check this machine, and say how to mend what does not work.")
    return parser, commands.choices


# Each command's arguments.


def _train(parser: Parser) -> None:
    parser.epilog = (
        "Settings come from the defaults, the shipped recipe, --config and the flags, each "
        "overriding the last. `surefoot train ppo --help` adds that algorithm's settings."
    )
    parser.add_argument("--out", metavar="RUN", help="the run folder; resumes it if it exists")
    seeds = parser.add_argument(
        "--seeds", nargs="+", metavar="S", help="such as 0 1 2 or 0-4: a run each, in OUT/seed-N"
    )
    parser.ends_at[seeds] = lambda word: word[:1].isalpha() or ":" in word
    _add_experiment(parser)


def _resume(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder")
    _add_imports(parser)
    _add_training(parser, RunConfig.names("incidental", "watching"))


def _tune(parser: Parser) -> None:
    parser.epilog = (
        "A space has lines like `learning_rate = { low = 1e-4, high = 1e-2, log = true }` and "
        "`n_steps = [16, 32]`. Other settings are given as to `train`. `--seed` seeds the search "
        "and its trials."
    )
    add = parser.add_argument
    add("--space", required=True, metavar="FILE", help="a TOML file of ranges and choices")
    add("--trials", metavar="N", help="how many the study is to have in all")
    add("--budget", metavar="TIME", help="start no trial after this long, such as 30m or 2h")
    add("--metric", help="the column of metrics.csv to maximise (eval_return)")
    add("--minimize", action="store_true", help="make it small instead")
    add("--no-prune", dest="prune", action="store_false", help="let poor trials run to their end")
    add("--finalists", metavar="N", help="how many of the best train again on fresh seeds (3)")
    add("--fresh-seeds", metavar="N", help="how many seeds each of them gets (3)")
    add("--out", metavar="FOLDER", help="for the study and its runs; goes on if it exists")
    add("--storage", metavar="URL", help="a database for the study, as Optuna names one")
    _add_experiment(parser)


def _eval(parser: Parser) -> None:
    _add_policy(parser)
    add = parser.add_argument
    add("--episodes", default=10, metavar="N", help="how many to play (10)")
    add("--json", action="store_true", help="print all the results as JSON")
    add("--stochastic", action="store_true", help="sample the actions")
    add("--device", default="cpu", metavar="D", help="cpu, cuda, mps or auto")
    add("--engine", metavar="E", help="by default the one that it trained on")
    _add_world(parser, randomize=True)


def _play(parser: Parser) -> None:
    _add_policy(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", default=8080, metavar="N", help="0 for any that is free (8080)")
    add("--engine", default="auto", metavar="E", help="by default the best for a CPU")
    _add_world(parser, randomize=True)


def _video(parser: Parser) -> None:
    _add_policy(parser)
    add = parser.add_argument
    add("--out", metavar="FILE", help="an .mp4 or a .gif (video.mp4 in the run)")
    add("--episodes", default=1, metavar="N", help="how many to film (1)")
    add("--max-steps", metavar="N", help="stop after this many steps")
    add("--fps", default=30, metavar="N", help="the most frames a second (30)")
    add("--width", metavar="PIXELS", help="scale the picture")
    add("--engine", metavar="E", help="by default the one that it trained on")
    _add_world(parser, randomize=False)


def _export(parser: Parser) -> None:
    _add_policy(parser)
    parser.add_argument("--out", metavar="FILE", help="an .onnx or a .pt2 (policy.onnx in the run)")


def _plot(parser: Parser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="run folders")
    add("--out", default="plot.png", metavar="FILE", help="the picture (plot.png)")
    add("--metric", default="episode_return", help="a column of metrics.csv")
    several = "several columns, or patterns such as 'info/*', in a panel each"
    y = add("--y", dest="metric", nargs="+", metavar="METRIC", help=several)
    parser.ends_at[y] = os.path.isdir
    add("--x", default="steps", choices=("steps", "seconds"), help="the x axis")


def _compare(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="each holds a group's runs")
    add("--metric", help="a column of metrics.csv (eval_return, if all have it)")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--out", metavar="FILE", help="also draw a figure: a .pdf, .svg or .png")
    add("--ranges", metavar="FILE", help='TOML lines like "Ant-v5" = [0, 6000]')


# Arguments that commands share.


def _add_experiment(parser: Parser) -> None:
    add = parser.add_argument
    for name, doc in (
        ("algorithm", "one from `surefoot list`, or module:Class"),
        ("task", "a name from `surefoot list`, or module:name"),
    ):
        add(SETTING + name, nargs="?", metavar=name.upper(), help=doc)
    add("--jobs", metavar="N", help="how many runs at a time share the cores (1)")
    add("--config", dest="config_file", metavar="FILE", help="a TOML file of settings")
    _add_randomize(parser, SETTING + "randomize", "use the task's domain randomization")
    _add_env_kwargs(parser, "options for the simulator, or one JSON object")
    _add_training(parser, RunConfig.names())


def _add_training(parser: Parser, settings: list[str]) -> None:
    add = parser.add_argument
    for field in dataclasses.fields(RunConfig):
        if field.name in settings and (metavar := field.metadata.get("metavar")):
            flag = f"--{field.name.replace('_', '-')}"
            add(flag, dest=SETTING + field.name, metavar=metavar, help=field.metadata["doc"])
    add("--save-every", metavar="SECONDS", help="between checkpoints (60)")
    add("--quiet", action="store_true", help="show no progress")


def _add_policy(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder or a checkpoint")
    parser.add_argument("--best", action="store_true", help="the run's best policy, not its last")
    _add_imports(parser)


def _add_world(parser: Parser, randomize: bool) -> None:
    if randomize:
        _add_randomize(parser, "randomize", "domain randomization; by default as in training")
    _add_env_kwargs(parser, "simulator options to change")
    parser.add_argument("--seed", default=0, metavar="S", help="seeds the episodes (0)")


def _add_imports(parser: Parser) -> None:
    doc = "a module that defines your algorithm or registers your env"
    parser.add_argument("--import", dest="imports", action="append", metavar="MODULE", help=doc)


def _add_randomize(parser: Parser, dest: str, doc: str) -> None:
    parser.add_argument("--randomize", dest=dest, action=argparse.BooleanOptionalAction, help=doc)


def _add_env_kwargs(parser: Parser, doc: str) -> None:
    flag = parser.add_argument(
        "--env-kwargs", nargs="+", action="extend", metavar="KEY=VALUE", help=doc
    )
    parser.ends_at[flag] = lambda word: "=" not in word and not word.lstrip().startswith("{")


def _add_algorithm(parser: Parser, words: list[str]) -> None:
    """Add a flag for each setting of the algorithm that `words` name, or that their file names."""
    with _importing():
        from surefoot.algorithms import SHIPPED
        from surefoot.runs import build

    parser.ends_at[None] = lambda word: bool(
        word.lower() in SHIPPED or build.is_reference(word) or _TASK.fullmatch(word)
    )
    finder = Parser(prog=parser.prog, add_help=False)
    finder.add_argument("--config", type=Path)
    flags, others = parser.split(words)
    file = finder.parse_known_args(flags)[0].config
    names = [word for word in others if not _TASK.fullmatch(word)]
    if file and not names:
        given = config.read_layer(file)
    else:
        given = {"algorithm": (names or others)[0]} if others else {}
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
        kinds, dest = (kind, *typing.get_args(kind)), SETTING + field.name
        options: dict[str, Any] = {"metavar": "X"}
        if bool in kinds:
            options = {"metavar": "BOOL", "nargs": "?", "const": True}
            add(f"--no-{flag}", dest=dest, action="store_false", help=argparse.SUPPRESS)
        elif any(typing.get_origin(each) in (tuple, list) for each in kinds):
            options["nargs"] = "*"
        doc = f"{field.metadata.get('doc', '')} ({field.default})".replace("%", "%%")
        add(f"--{flag}", dest=dest, help=doc, **options)
