"""What each command does. `surefoot NAME` calls `do_NAME` with the arguments that `main` declares.

Among those, `given` holds the run's settings that were given as flags.
"""

import collections
import functools
import json
import math
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from surefoot.agents import recipe
from surefoot.agents.agent import Agent
from surefoot.agents.evaluation import evaluate
from surefoot.algorithms import SHIPPED
from surefoot.cli.doctor import doctor
from surefoot.core import machine, spaces, tree
from surefoot.core.errors import CheckpointError, ConfigError, SurefootError, notify, require, warn
from surefoot.core.files import as_path, quoted
from surefoot.core.settings import whole_number
from surefoot.deploy.export import export
from surefoot.deploy.video import record_video
from surefoot.deploy.viewer.play import play
from surefoot.envs import catalog
from surefoot.envs.env import Env
from surefoot.runs import build, config, folder, plots
from surefoot.runs.config import Settings
from surefoot.runs.progress import printable
from surefoot.runs.scoring import MOST_SLOTS, StoredRun, policy_file
from surefoot.runs.training import train_from_settings
from surefoot.studies.comparison import compare
from surefoot.studies.margins import Margins
from surefoot.studies.seeds import train_seeds


def do_train(args: Namespace) -> None:
    settings = _settings(args)
    if args.seeds is None:
        if args.jobs is not None:
            raise ConfigError("--jobs is how many seeds train at a time. Add --seeds 0-4.")
        return _train_one(settings, args.out, args)
    if "seed" in args.given:
        raise ConfigError("Give --seed or --seeds, not both.")
    options = _options(args, "jobs", "save_every", "progress")
    path = train_seeds(settings, args.seeds, args.out, **options)
    if args.progress:
        print(f"Saved {path}. For its score: surefoot compare {quoted(path)}")


def do_resume(args: Namespace) -> None:
    stored = folder.read_layer(as_path(args.run), args.trust)
    _train_one(config.merge(stored, args.given), args.run, args)


def do_tune(args: Namespace) -> None:
    from surefoot.studies import tuning  # which imports Optuna

    options = _options(args, "trials", "budget", "metric", "minimize", "prune", "storage")
    options |= _options(args, "finalists", "fresh_seeds", "jobs", "save_every", "progress")
    *_, report = tuning.search_for(_settings(args), args.space, args.out, args.given, **options)
    print(report)


def _settings(args: Namespace) -> Settings:
    """The flags over the `--config` file."""
    file = {} if args.config is None else config.read_layer(Path(args.config), args.trust)
    return build.with_options(config.merge(file, args.given), args.env_kwargs)


def _options(args: Namespace, *names: str) -> dict[str, Any]:
    """Those of these that have a value, so that a function's own defaults serve for the rest."""
    return {name: vars(args)[name] for name in names if vars(args)[name] is not None}


def _train_one(settings: Settings, out: str | None, args: Namespace) -> None:
    path, steps = train_from_settings(settings, out, **_options(args, "save_every", "progress"))
    if args.progress and machine.rank() == 0:
        print(f"Saved {path} at {steps:,} steps. Its learning curve is {path / folder.CURVE}")


def do_compare(args: Namespace) -> None:
    ranges = None if args.ranges is None else config.read_as_written(Path(args.ranges))
    result = compare(args.folders, args.out, metric=args.metric, ranges=ranges, trust=args.trust)
    print(json.dumps(result.to_dict()) if args.json else result)
    if args.out is not None and not args.json:
        print(f"Saved {args.out}")


def do_plot(args: Namespace) -> None:
    plots.plot(args.runs, args.out, **_options(args, "metric", "x"))
    print(f"Saved {args.out}")


def do_doctor(args: Namespace) -> int:
    return doctor()


def do_list(args: Namespace) -> None:
    print(f"Algorithms: {', '.join(SHIPPED)}\n")
    print(f"{'Task':<44}{'Engines':<32}Recipes")
    hidden = collections.defaultdict[str, list[str]](list)
    for name, (engines, lacks) in catalog.entries().items():
        if args.pattern.lower() in name.lower() and lacks:
            hidden[lacks].append(name)
        elif args.pattern.lower() in name.lower():
            tuned = [x for x, cls in SHIPPED.items() if name in recipe.tasks_of(cls)]
            print(f"{name:<43} {', '.join(engines):<32}{', '.join(tuned)}".rstrip())
    for lacks, names in hidden.items():
        more = f" and {len(names) - 1} more" if names[1:] else ""
        notify(f"not listed, as they cannot start here: {names[0]}{more}. {lacks.rstrip('.')}.")


# The commands that take a trained policy.


def do_eval(args: Namespace) -> None:
    episodes, deterministic = whole_number("episodes", args.episodes, 1), not args.stochastic
    stored = StoredRun.open(args.run, args.best, args.device, args.trust)
    with _env_to_play(stored, args, min(episodes, MOST_SLOTS), truest=True) as env:
        made = env._spec.arguments
        options = made["env_kwargs"] | env._root._changed_attributes()
        options["randomize"] = bool(made["randomize"])
        notify(printable(f"scoring in {env.name} on the {env.engine} engine, with {options}"))
        result = evaluate(stored.agent, env, episodes, seed=args.seed, deterministic=deterministic)
    if args.json:
        fields = {"mean": result.mean, "std": result.std, **vars(result)}
        print(json.dumps(tree.map(_within_json, fields)))
        return
    length = sum(result.lengths) / episodes
    print(
        f"No return, since {result.diverged} of {episodes} episodes diverged"
        if result.diverged
        else f"Return {result.mean:,.1f} ± {result.std:,.1f} over {episodes} episodes "
        f"of {length:,.0f} steps"
    )
    shares = {"Succeeded": result.success_rate, "Terminated": result.terminated or None}
    lines = {name: f"{share:.0%}" for name, share in shares.items() if share is not None}
    lines |= {f"info/{printable(name)}": f"{x:.4g}" for name, x in result.info.items()}
    for name, value in lines.items():
        print(f"  {name:<{max(map(len, lines))}}  {value}")


def do_margins(args: Namespace) -> None:
    stored = StoredRun.open(args.run, args.best, trust=args.trust)
    print(margins := Margins(stored, args.episodes, args.seed, args.current_world))
    margins.draw(out := _out(args, "margins.png"))
    print(f"Saved {out}")


def do_play(args: Namespace) -> None:
    require("viser", "play")  # before the slow part
    follower = Follower(args.run, args.best, args.trust)
    with _env_to_play(follower.first, args) as env:
        title, options = f"{args.run} ({env.name})", _options(args, "host", "port", "seed")
        play(follower.first.agent, env, title=title, newer=follower.newer, **options)


def do_video(args: Namespace) -> None:
    stored = StoredRun.open(args.run, args.best, trust=args.trust)
    options = _options(args, "episodes", "max_steps", "seed", "fps", "width")
    with _env_to_play(stored, args) as env:
        notify(f"filming {env.name}, which can take minutes without a GPU")
        print(f"Saved {record_video(stored.agent, env, _out(args, 'video.mp4'), **options)}")


def do_export(args: Namespace) -> None:
    agent = StoredRun.open(args.run, args.best, trust=args.trust).agent
    print(f"Saved {export(agent, _out(args, 'policy.onnx'))}")


class Follower:
    """The policy of a run folder or a checkpoint, and each that is saved in its place."""

    def __init__(self, run: str, best: bool, trust: bool = False) -> None:
        self._open = functools.partial(StoredRun.open, run, best, trust=trust)
        self._file = policy_file(run, best)
        if as_path(run).is_dir() and not self._file.exists():
            folder.read_layer(as_path(run), trust)  # which refuses a folder that is no run's
            notify(f"waiting for the run to save {self._file}. If it has stopped, resume it.")
            while not self._file.exists():
                time.sleep(0.2)
        self._seen = folder.file_version(self._file)
        self.first = self._open()

    def newer(self) -> Agent | None:
        if (version := folder.file_version(self._file)) in (self._seen, None):
            return None
        self._seen, first = version, self.first
        try:
            newest = self._open()
            for kind in ("observation_space", "action_space"):
                if not spaces.same(getattr(first.agent, kind), getattr(newest.agent, kind)):
                    raise CheckpointError(f"{self._file} now holds a policy of another {kind}.")
        except (SurefootError, OSError) as error:
            warn(f"The viewer goes on with the weights that it has. {error}")
            return None
        return newest.agent


def _env_to_play(stored: StoredRun, args: Namespace, size: int = 1, truest: bool = False) -> Env:
    """The run's world, as the flags change it. `--randomize` keeps a run's own draws."""
    changes = _options(args, "engine", "randomize")
    if args.randomize and stored.settings.get("randomize"):
        del changes["randomize"]
    changes["env_kwargs"] = build.read_options(stored.settings, args.env_kwargs)
    return stored.env(size, args.current_world, truest=truest, **changes)


def _within_json(number: float) -> float | None:
    """JSON has no NaN or infinity. A null in place of minus infinity might compare as 0."""
    return None if math.isnan(number) else min(max(number, -sys.float_info.max), sys.float_info.max)


def _out(args: Namespace, name: str) -> Path:
    """`--out`, or else this name in the run's folder or beside the checkpoint."""
    run = as_path(args.run)
    return args.out or (run / name if run.is_dir() else run.with_name(name))
