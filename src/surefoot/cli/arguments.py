"""The commands and their arguments. This imports no PyTorch, so that help comes at once."""

import argparse
import dataclasses
import os
import re
from typing import Any

from surefoot import __version__
from surefoot.cli.parser import SETTING, Parser
from surefoot.core import values
from surefoot.core.errors import ConfigError
from surefoot.runs.config import RunConfig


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
    _add_env_kwargs(parser, SETTING + "env_kwargs", "options for the simulator, or one JSON object")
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
    _add_env_kwargs(parser, "env_kwargs", "simulator options to change")
    parser.add_argument("--seed", default=0, metavar="S", help="seeds the episodes (0)")


def _add_imports(parser: Parser) -> None:
    doc = "a module that defines your algorithm or registers your env"
    parser.add_argument("--import", dest="imports", action="append", metavar="MODULE", help=doc)


def _add_randomize(parser: Parser, dest: str, doc: str) -> None:
    parser.add_argument("--randomize", dest=dest, action=argparse.BooleanOptionalAction, help=doc)


def _add_env_kwargs(parser: Parser, dest: str, doc: str) -> None:
    flag = parser.add_argument(
        "--env-kwargs", dest=dest, nargs="+", action=_EnvKwargs, metavar="KEY=VALUE", help=doc
    )
    parser.ends_at[flag] = lambda word: "=" not in word and not word.lstrip().startswith("{")


class YesOrNo(str):
    """A word such as `no` or `off`. It is a truth value, unless the task's option takes text."""


class _EnvKwargs(argparse.Action):
    """Gathers `key=value` words and JSON objects into one dict."""

    def __call__(self, parser: Any, namespace: Any, words: Any, option_string: Any = None) -> None:
        options = getattr(namespace, self.dest, None) or {}
        for word in words:
            options |= _read_options(word)
        setattr(namespace, self.dest, options)


def _read_options(word: str) -> dict[str, object]:
    key, equals, text = (part.strip() for part in word.partition("="))
    if key.startswith("{") and isinstance(table := values.parse(word), dict):
        return table
    if key.startswith("{") or not equals:
        raise ConfigError(f"--env-kwargs takes key=value words or a JSON object, not {word!r}.")
    if re.fullmatch(r"[-+]?[\d.]+,[\d.,]+", text):
        raise ConfigError(
            f"{word} is ambiguous. Write a number without commas, like 9.81, a list like [9, 81], "
            "or text in quotes."
        )
    value = values.parse(text)
    is_word = isinstance(value, bool) and text.lower() != str(value).lower()
    return {key: YesOrNo(text) if is_word else value}
