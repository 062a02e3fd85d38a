"""A broken toolchain or a signal is never blamed on the user's code."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import SUPPORT, assert_same, weights
from small_agents import small
from torch._inductor.exc import CppCompileError

import surefoot as sf
from surefoot.compiling import compiler, toolchain, tracing

NO_HEADERS = """#!/bin/sh
case "$*" in *.cpp*|*.hpp*) echo "x.h:1: fatal error: Python.h: No such file"; exit 1;; esac
exec g++ "$@"
"""


def ppo(compile):
    return small("PPO", sf.make("Pendulum-v1", 4, seed=0), compile=compile)


@pytest.mark.parametrize(
    ("name", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "does not run")]
)
def test_without_a_compiler_it_runs_eagerly_and_says_so_in_one_line(
    name, cause, monkeypatch, capsys
):
    monkeypatch.setenv("CXX", name)
    agent = ppo(True).learn(96)
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and cause in line
    assert_same(weights(agent), weights(ppo(False).learn(96)))


@pytest.mark.slow
def test_a_compiler_that_fails_on_real_work_is_quoted_and_the_doctor_finds_it(tmp_path):
    Path("cxx").write_text(NO_HEADERS)
    Path("cxx").chmod(0o755)
    script = (
        "import torch, surefoot as sf; from small_agents import small\n"
        "from surefoot.compiling import toolchain\n"
        "small('PPO', sf.make('Pendulum-v1', 4, seed=0), compile=True).learn(96).save('agent')\n"
        "print(toolchain.try_out(torch.device('cpu')))"
    )
    places = {"CXX": tmp_path / "cxx", "TORCHINDUCTOR_CACHE_DIR": tmp_path, "PYTHONPATH": SUPPORT}
    environment = os.environ | {name: str(path) for name, path in places.items()}
    environment["OMP_NUM_THREADS"] = "1"
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    _, line = result.stderr.splitlines()
    assert "eagerly" in line and "C++ compiler failed (Python.h" in line
    assert "Python.h" in result.stdout
    assert_same(weights(sf.load("agent")), weights(ppo(False).learn(96)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [True, "auto"])
@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_while_compiling_stops_at_once_and_the_resume_is_exact(
    mode, number, ending, built, monkeypatch, capsys
):
    def interrupted(*_):
        signal.raise_signal(number)
        raise AssertionError("the compiler was waited for")

    monkeypatch.setattr(compiler, "AUTO_CALLS", 20)
    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(toolchain, "build", interrupted)
        sf.train(ppo(mode), 160, "run", progress=False)
    assert sf.load("run").steps == (0 if mode is True else 64)
    sf.train(ppo(mode), 160, "run", progress=False)
    assert_same(weights(sf.load("run")), weights(ppo(mode).learn(160)))
    assert built and "eagerly" not in capsys.readouterr().err


def test_a_compiler_that_was_killed_gets_another_try(monkeypatch):
    outcomes = [CppCompileError(["g++"], "Terminated"), lambda: "built"]

    def compile_graph(*args, **options):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(toolchain, "_compile", compile_graph)
    assert toolchain.build(tracing.trace(lambda: [], []), [], torch.device("cpu"))() == "built"
