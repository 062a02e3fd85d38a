"""Parses the command line. PyTorch is imported only once a command needs it."""

import argparse
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot import __version__
from surefoot.cli import spelling
from surefoot.cli.parser import Parser
from surefoot.core.errors import ConfigError, SurefootError, SurefootWarning, notify
from surefoot.core.garbage import seldom_collected


def build_parser() -> tuple[Parser, dict[str, Parser]]:
    """The whole parser, and each command's. An algorithm's flags are added later."""
    parser = Parser(prog="surefoot", description="Reinforcement learning on any simulator.")
    parser.add_argument("--version", action="version", version=f"surefoot {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, **options: Any) -> Parser:
        return commands.add_parser(name, help=summary, description=summary, **options)

    def env_kwargs(sub: Parser, **options: Any) -> None:
        flag = sub.add_argument(
            "--env-kwargs", nargs="+", action="extend", metavar="KEY=VALUE", **options
        )
        sub.ends_at[flag] = lambda word: "=" not in word and not word.lstrip().startswith("{")

    def imports(sub: Parser) -> None:
        sub.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module that defines your algorithm or registers your env",
        )

    def of_a_policy(name: str, summary: str) -> Parser:
        sub = command(name, summary)
        sub.add_argument("run", metavar="RUN", help="a run folder or a checkpoint")
        sub.add_argument("--best", action="store_true", help="the run's best policy, not its last")
        imports(sub)
        return sub

    train = command(
        "train",
        "Train an agent, into a run folder.",
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",  # an algorithm's own setting takes the flag
        epilog="Settings come from the defaults, the shipped recipe, --config and the flags, each "
        "overriding the last. `surefoot train ppo --help` adds that algorithm's settings.",
    )
    resume = command("resume", "Go on with a stopped run.", argument_default=argparse.SUPPRESS)
    resume.add_argument("run", metavar="RUN", help="the run folder")
    imports(resume)
    tune = command(
        "tune",
        "Search for good settings.",
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",
        epilog="A space has lines like `learning_rate = { low = 1e-4, high = 1e-2, log = true }` "
        "and `n_steps = [16, 32]`. Other settings are given as to `train`.",
    )
    train.add_argument("--out", metavar="RUN", help="the run folder; resumes it if it exists")
    train.add_argument("--seed", metavar="S", help="by default a random one, which is recorded")
    seeds = train.add_argument(
        "--seeds", nargs="+", metavar="S", help="such as 0 1 2 or 0-4: a run each, in OUT/seed-N"
    )
    train.ends_at[seeds] = lambda word: word[:1].isalpha() or ":" in word
    _add_tuning_flags(tune)
    for sub in (train, tune):
        sub.add_argument("algorithm", nargs="?", help="one from `surefoot list`, or module:Class")
        sub.add_argument("task", nargs="?", help="a name from `surefoot list`, or module:name")
        sub.add_argument("--jobs", metavar="N", help="how many runs at a time share the cores (1)")
        sub.add_argument("--config", metavar="FILE", help="a TOML file of settings")
        sub.add_argument("--init", metavar="RUN", help="start from this run's or file's networks")
        sub.add_argument("--num-envs", metavar="N", help="how many envs step together")
        sub.add_argument("--engine", metavar="E", help="auto, serial, parallel, native or jax")
        sub.add_argument("--max-episode-steps", metavar="N", help="the step limit; -1 for none")
        sub.add_argument("--action-repeat", metavar="N", help="simulator steps an action")
        sub.add_argument(
            "--randomize",
            action=argparse.BooleanOptionalAction,
            help="use the task's domain randomization",
        )
        env_kwargs(sub, help="options for the simulator, or one JSON object")
    for sub in (train, resume, tune):
        sub.add_argument("--steps", metavar="N", help="env steps in all, such as 200k or 1e6")
        sub.add_argument("--device", metavar="D", help="cpu, cuda, mps or auto")
        sub.add_argument("--workers", metavar="N", help="processes, or native's threads")
        sub.add_argument("--timeout", metavar="SECONDS", help="for a worker to answer (120)")
        sub.add_argument("--save-every", metavar="SECONDS", help="between checkpoints (60)")
        sub.add_argument("--eval-every", metavar="N", help="steps between evaluations, or none")
        sub.add_argument("--eval-episodes", metavar="N", help="episodes in an evaluation (10)")
        sub.add_argument("--wandb", metavar="PROJECT", help="also log to Weights & Biases")
        sub.add_argument("--quiet", action="store_true", help="show no progress")

    evaluate = of_a_policy("eval", "Score a trained policy.")
    evaluate.add_argument("--episodes", default=10, metavar="N", help="how many to play (10)")
    evaluate.add_argument("--json", action="store_true", help="print all the results as JSON")
    evaluate.add_argument("--stochastic", action="store_true", help="sample the actions")
    evaluate.add_argument("--device", default="cpu", metavar="D", help="cpu, cuda, mps or auto")
    play = of_a_policy("play", "Watch and steer a policy in a browser, even while it trains.")
    play.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    play.add_argument("--port", default=8080, metavar="N", help="0 for any that is free (8080)")
    play.add_argument("--engine", default="auto", metavar="E", help="by default the best for a CPU")
    for sub in (evaluate, play):
        sub.add_argument(
            "--randomize",
            action=argparse.BooleanOptionalAction,
            help="domain randomization; by default as in training",
        )
    video = of_a_policy("video", "Film a trained policy.")
    video.add_argument("--out", metavar="FILE", help="an .mp4 or a .gif (video.mp4 in the run)")
    video.add_argument("--episodes", default=1, metavar="N", help="how many to film (1)")
    video.add_argument("--max-steps", metavar="N", help="stop after this many steps")
    video.add_argument("--fps", default=30, metavar="N", help="the most frames a second (30)")
    video.add_argument("--width", metavar="PIXELS", help="scale the picture")
    for sub in (evaluate, play, video):
        env_kwargs(sub, default=[], help="simulator options to change")
        sub.add_argument("--seed", default=0, metavar="S", help="seeds the episodes (0)")
    for sub in (evaluate, video):
        sub.add_argument("--engine", metavar="E", help="by default the one that it trained on")

    export = of_a_policy("export", "Write a policy as ONNX or a torch.export program.")
    export.add_argument("--out", metavar="FILE", help="an .onnx or a .pt2 (policy.onnx in the run)")

    plot = command("plot", "Chart runs together, with seeds as a median and a band.")
    plot.add_argument("runs", nargs="+", metavar="RUN", help="run folders")
    plot.add_argument("--out", default="plot.png", metavar="FILE", help="the picture (plot.png)")
    plot.add_argument("--metric", default="episode_return", help="a column of metrics.csv")
    metrics = plot.add_argument(
        "--y",
        dest="metric",
        nargs="+",
        default=argparse.SUPPRESS,
        metavar="METRIC",
        help="several columns, or patterns such as 'info/*', in a panel each",
    )
    plot.ends_at[metrics] = os.path.isdir
    plot.add_argument("--x", default="steps", choices=("steps", "seconds"), help="the x axis")

    compare = command("compare", "Give each group's interquartile mean, with an interval.")
    compare.add_argument("folders", nargs="+", metavar="FOLDER", help="each holds a group's runs")
    compare.add_argument("--metric", help="a column of metrics.csv (eval_return, if all have it)")
    compare.add_argument("--json", action="store_true", help="print JSON in place of the table")
    compare.add_argument("--out", metavar="FILE", help="also draw a figure: a .pdf, .svg or .png")
    compare.add_argument("--ranges", metavar="FILE", help='TOML lines like "Ant-v5" = [0, 6000]')

    listing = command("list", "List the algorithms, the tasks and the shipped recipes.")
    listing.add_argument("pattern", nargs="?", default="", help="only tasks that contain this")
    command("doctor", "Check this machine, and say how to mend what does not work.")
    return parser, commands.choices


def _add_tuning_flags(tune: Parser) -> None:
    add = tune.add_argument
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
    add("--seed", metavar="S", help="seeds the search and its trials")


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
    words = argv.copy()
    words.remove(name)
    if name in ("train", "tune") and words not in ([], ["-h"], ["--help"]):
        if known := spelling.flags_of(words[0]):
            parsers[name].check_flags(words, known)
        with _importing():
            from surefoot.cli import flags

        flags.add_algorithm_flags(parsers[name], words)
    args = parsers[name].parse(words)

    with _importing():
        from surefoot.cli import commands

    return commands.COMMANDS[name](**args) or 0


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """What is imported lasts, so no later search for garbage need go through it."""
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
