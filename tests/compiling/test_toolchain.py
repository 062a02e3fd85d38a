"""Compiled code is kept between processes, and a broken toolchain is never blamed on the user."""

import _imp
import importlib.machinery
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_same, weights
from scripted import both_ways, multiplying_in
from small_agents import small
from torch._inductor import config
from torch._inductor.exc import CppCompileError

import surefoot as sf
from surefoot.compiling import inductor, matmul, toolchain, tracing

CPU = torch.device("cpu")
NO_HEADERS = """#!/bin/sh
case "$*" in *.cpp*|*.hpp*) echo "x.h:1: fatal error: Python.h: No such file"; exit 1;; esac
exec g++ "$@"
"""


@pytest.fixture(autouse=True)
def compilations(monkeypatch, tmp_path):
    """An empty cache. The list gains each graph that is given to Inductor."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    graphs, real = [], inductor.compile_graph
    monkeypatch.setattr(inductor, "compile_graph", lambda *args: graphs.append(args) or real(*args))
    return graphs


@pytest.fixture
def no_headers(tmp_path):
    """Inductor's settings for a compiler that starts, and fails on real work."""
    (tmp_path / "g++").write_text(NO_HEADERS)
    (tmp_path / "g++").chmod(0o755)
    return config.patch({"cpp.cxx": (str(tmp_path / "g++"),), "fx_graph_cache": False})


def graph_of(function, *tensors):
    return tracing.trace(function, [x.clone() for x in tensors]).module


def double(x):
    return [x.mul_(2) + 1]


def assert_doubles():
    x = torch.arange(3.0)
    assert toolchain.build(graph_of(double, x), [x], CPU)(x)[0].tolist() == [1, 3, 5]
    assert x.tolist() == [0, 2, 4]


@pytest.mark.slow
def test_a_kept_graph_writes_in_place_and_a_damaged_one_is_built_again(compilations):
    for expected_compilations, damage in [(1, False), (1, True), (2, False), (2, False)]:
        assert_doubles()
        assert len(compilations) == expected_compilations
        if damage:
            (path,) = Path("cache").rglob("*.so")
            content = path.read_bytes()
            path.unlink()  # this process has the old one mapped
            path.write_bytes(content[:-1] + b"x")


@pytest.mark.slow
def test_if_inductors_insides_have_changed_plain_compile_fx_serves(monkeypatch):
    monkeypatch.setattr(inductor, "_entry_behind", lambda kernel, inner, *_: inner.renamed)
    assert_doubles()
    assert not list(Path("cache").rglob("*.so"))


@pytest.mark.slow
def test_a_build_that_failed_in_the_background_is_made_again(no_headers, compilations):
    x = torch.arange(3.0)
    with no_headers:
        toolchain.build_ahead(graph_of(double, x), [x])
    assert [*toolchain._building.values()][-1].exception() is not None
    assert_doubles()
    assert len(compilations) == 1


def test_whatever_changes_the_code_changes_the_key():
    def source(function, *tensors):
        return toolchain.source_of(graph_of(function, *tensors), tensors, {})

    x, y = torch.ones(2, 2), torch.ones(2, 2)
    keys = [
        source(lambda a, b: [a + b], x, y),
        source(lambda a, b: [a - b], x, y),
        source(lambda a, b: [a + b], x, y.T),
        source(lambda a, b: [a + b], x, y.double()),
        source(lambda a, b: [a + b * torch.tensor([1.0, 2.0])], x, y),
        source(lambda a, b: [a + b * torch.tensor([1.0, 3.0])], x, y),
    ]
    assert len(set(keys)) == len(keys) and None not in keys
    assert source(lambda a, b: [a + b], y, x) == keys[0]


def test_a_graph_with_a_users_operator_has_no_key():
    @torch.library.custom_op("users::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    x = torch.ones(2)
    assert toolchain.source_of(graph_of(lambda x: [twice(x)], x), [x], {}) is None


def test_writers_can_share_the_cache_and_another_compiler_finds_nothing(monkeypatch):
    names = [f"build{index}" for index in range(8)]
    for name in names:
        Path(name).write_text(name * 10_000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: toolchain.keep("code", Path(name)), names))
    assert toolchain.load("code", Path.read_text) in [name * 10_000 for name in names]
    monkeypatch.setenv("CXX", "another")
    assert toolchain.load("code", Path.read_text) is None


def test_a_cache_that_cannot_be_written_is_no_error():
    for name in ("library", "cache"):
        Path(name).write_text("bytes")
    toolchain.keep("code", Path("library"))
    assert toolchain.load("code", Path.read_text) is None


@pytest.mark.parametrize(
    ("name", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "does not run")]
)
def test_without_a_compiler_it_runs_eagerly_and_says_so_in_one_line(
    name, cause, monkeypatch, capsys
):
    def trained(compile):
        return weights(small("PPO", sf.make("Pendulum-v1", 4, seed=0), compile=compile).learn(64))

    monkeypatch.setenv("CXX", name)
    assert_same(trained(True), trained(False))
    (line,) = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and cause in line


@pytest.mark.slow
def test_a_compiler_that_fails_on_real_work_is_quoted_and_the_doctor_finds_it(
    no_headers, monkeypatch, capsys
):
    def setup(agent):
        agent.f = agent.compiled(lambda x: x @ x + unseen_by_caches)

    unseen_by_caches = int.from_bytes(os.urandom(2))
    monkeypatch.setattr(matmul, "failure", matmul.failure.__wrapped__)
    with no_headers:
        both_ways(setup, lambda agent, _: agent.f(torch.randn(2, 2)))
        assert "Python.h" in toolchain.try_out(CPU)
    _, line = capsys.readouterr().err.splitlines()
    assert "eagerly" in line and "C++ compiler failed (Python.h" in line


def test_a_compiler_that_was_killed_gets_another_try(monkeypatch):
    outcomes = [CppCompileError(["g++"], "Terminated"), (lambda: "built", None)]

    def compile_graph(*_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(inductor, "compile_graph", compile_graph)
    assert toolchain.build(graph_of(list), [], CPU)() == "built"


@pytest.mark.slow
def test_a_kept_graph_has_a_suffix_that_this_system_loads(compilations, monkeypatch):
    """On Windows, `.so` is none."""
    monkeypatch.setattr(importlib.machinery, "EXTENSION_SUFFIXES", [".pyd"])
    monkeypatch.setattr(_imp, "extension_suffixes", lambda: [".pyd"])
    x = torch.arange(3.0)
    module = graph_of(double, x)
    with monkeypatch.context() as inductors_own:
        inductors_own.setattr(_imp, "extension_suffixes", lambda: [".so"])
        toolchain.build(module, [x], CPU)
    assert_doubles()
    assert len(compilations) == 1 == len(list(Path("cache").rglob("*.pyd")))


@pytest.mark.slow
def test_a_precision_that_is_set_for_cuda_alone_does_not_stop_a_cpu_build():
    with multiplying_in("tf32", torch.backends.cuda.matmul):
        assert_doubles()
