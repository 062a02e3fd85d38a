"""Writes the reference from the code: its public names, its config classes and its parser."""

import argparse
import dataclasses
import html
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import surefoot as sf
from surefoot.algorithms import SHIPPED
from surefoot.cli.main import build_parser

BOUNDS = {"at_least": "≥", "above": ">", "at_most": "≤"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name, text in pages().items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
    return files


def pages() -> dict[str, str]:
    public = [getattr(sf, name) for name in sf.__all__]
    modules = [sf, *filter(inspect.ismodule, public)]
    parts = {module.__name__.rpartition(".")[2]: names_of(module) for module in modules}
    parts |= {"settings": settings(), "commands": commands()}
    return {name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in parts.items()}


def names_of(module: ModuleType) -> Iterator[str]:
    prefix = module.__name__.replace("surefoot", "sf", 1)
    yield f"# {prefix}"
    yield inspect.getdoc(module) or ""
    for name in sorted(module.__all__, key=str.lower):
        value, heading = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            continue
        if isinstance(value, type) and issubclass(value, sf.AgentConfig):
            yield f"## {heading}\n\nSee [its settings](settings.md#{name.lower()})."
        else:
            options = {"heading": heading, "toc_label": name, "members": members_of(value)}
            yield f"::: {module.__name__}.{name}\n    options: {json.dumps(options)}"


def members_of(value: object) -> list[str]:
    """What a class declares, and not whatever else its constructor happens to set."""
    declared = [*inspect.get_annotations(value), *vars(value)] if inspect.isclass(value) else []
    return [name for name in dict.fromkeys(declared) if name[0] != "_" and name != "forward"]


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Each setting is an argument of its config class, a key of a config file, and a flag of "
        "`surefoot train` and `surefoot tune`: `n_steps` is `--n-steps`. A task's "
        "[recipe](../runs.md#settings-and-recipes) overrides these defaults, unless an agent is "
        "given a config."
    )
    shared = [sf.AgentConfig, sf.OffPolicyConfig]
    for config in [*shared, *(algorithm.Config for algorithm in SHIPPED.values())]:
        yield f"## {config.__name__}"
        yield inspect.getdoc(config) or ""
        rows = [
            [f"`{field.name}`", f"`{field.default!r}`", meaning(field)]
            for field in dataclasses.fields(config)
        ]
        yield table(["Setting", "Default", "Meaning"], rows)


def meaning(field: dataclasses.Field[object]) -> str:
    bounds = [
        f"{sign} {field.metadata[name]}"
        for name, sign in BOUNDS.items()
        if field.metadata.get(name) is not None
    ]
    kind = inspect.formatannotation(field.type).replace("typing.", "")
    limits = f", {' and '.join(bounds)}" if bounds else ""
    return f"{plain(field.metadata['doc'])}<br>`{kind}`{limits}"


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "Flags and other words may come in any order. A default stands in brackets."
    for name, parser in build_parser()[1].items():
        yield f"## surefoot {name}"
        yield f"{parser.description} {parser.epilog or ''}"
        rows = [
            [f"`{spelling(action)}`", plain(action.help or "")]
            for action in parser._actions
            if action.dest != "help"
        ]
        if rows:
            yield table(["Argument", "Meaning"], rows)


def spelling(action: argparse.Action) -> str:
    value = action.metavar or "|".join(action.choices or [action.dest.upper()])
    more = " ..." if action.nargs in ("+", "*") else ""
    values = "" if action.nargs == 0 else f"{value}{more}"
    return f"{', '.join(action.option_strings)} {values}".strip()


def plain(text: str) -> str:
    """Help text, in which nothing but backticks is Markdown."""
    return re.sub(r"[*|]", r"\\\g<0>", html.escape(text, quote=False))


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
