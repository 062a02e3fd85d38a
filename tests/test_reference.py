"""The site builds with no broken link, and its reference holds every name, setting and flag."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import surefoot as sf
from surefoot.algorithms import SHIPPED
from surefoot.cli.main import build_parser

ROOT = Path(__file__).parents[1]


def public():
    modules = [sf, *filter(inspect.ismodule, (getattr(sf, name) for name in sf.__all__))]
    for module in modules:
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield module.__name__, name, value


def test_every_public_class_function_and_method_says_what_it_does():
    silent = []
    for _, name, value in public():
        if inspect.isfunction(value) and not value.__doc__:
            silent.append(name)
        if inspect.isclass(value) and value.__module__.startswith("surefoot"):
            methods = [key for key, x in vars(value).items() if inspect.isfunction(x)]
            shown = [key for key in methods if key[0] != "_" and key != "forward"]
            silent += [f"{name}.{key}" for key in shown if not inspect.getdoc(getattr(value, key))]
            silent += [] if value.__doc__ else [name]
    assert not silent


@pytest.mark.slow
def test_the_built_site_has_them_all(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"]
    subprocess.run(command, cwd=ROOT, check=True)

    def page(name):
        return (tmp_path / "site/reference" / name / "index.html").read_text("utf-8")

    for module, name, _ in public():
        heading = rf">\s*{module.replace('surefoot', 'sf')}\.{name}\s*<"
        assert re.search(heading, page(module.rpartition(".")[2])), name
    settings, commands = page("settings"), page("commands")
    for algorithm in SHIPPED.values():
        for field in dataclasses.fields(algorithm.Config):
            assert f"<code>{field.name}</code>" in settings
    for parser in build_parser()[1].values():
        for flag in parser._option_string_actions.keys() - {"-h", "--help"}:
            assert flag in commands
