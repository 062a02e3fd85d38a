"""Compiled code is kept between processes, and is never another graph's."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_same, weights
from small_agents import small

import surefoot as sf
from surefoot.compiling import toolchain, tracing
from surefoot.compiling.cpu import extensions, libraries

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def compilations(monkeypatch, tmp_path):
    """An empty cache. The list gains each graph that is given to Inductor."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    graphs, real = [], toolchain._compile
    monkeypatch.setattr(toolchain, "_compile", lambda *args: graphs.append(args) or real(*args))
    return graphs


def run(function, *tensors):
    traced = tracing.trace(function, copy.deepcopy(tensors))
    for node in traced.graph.nodes:
        node.meta.clear()
    return toolchain.build(traced, tensors, CPU)(*tensors)


def source(function, *tensors):
    return extensions.source_of(tracing.trace(function, tensors), tensors, {})


@pytest.mark.slow
def test_a_second_agent_compiles_nothing_and_learns_the_same(compilations):
    def trained():
        return small("PPO", sf.make("Pendulum-v1", 4, seed=0), compile=True).learn(96)

    first, count = trained(), len(compilations)
    assert_same(weights(trained()), weights(first))
    assert len(compilations) == count > 0


@pytest.mark.slow
def test_a_kept_graph_writes_in_place_and_a_damaged_one_is_built_again(compilations):
    def double(x):
        return [x.mul_(2) + 1]

    for expected_compilations, damage in [(1, False), (1, True), (2, False), (2, False)]:
        x = torch.arange(3.0)
        assert run(double, x)[0].tolist() == [1, 3, 5] and x.tolist() == [0, 2, 4]
        assert len(compilations) == expected_compilations
        if damage:
            (path,) = Path("cache").rglob("*.so")
            content = path.read_bytes()
            path.unlink()  # this process has the old one mapped
            path.write_bytes(content[:-1] + b"x")


@pytest.mark.slow
def test_a_graph_that_needs_its_wrapper_is_right_and_is_not_kept():
    def shift(a, b):
        a.add_(1)
        return [b * 2]

    whole = torch.zeros(4)
    halves = whole[:3], whole[1:]
    assert run(shift, *halves)[0].tolist() == [2, 2, 0]
    assert not list(Path("cache").rglob("*.so"))


def test_whatever_changes_the_code_changes_the_key():
    x, y = torch.ones(2, 2), torch.ones(2, 2)
    keys = [
        source(lambda a, b: [a + b], x, y),
        source(lambda a, b: [a - b], x, y),
        source(lambda a, b: [a + b], x, x),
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
    assert source(lambda x: [twice(x)], torch.ones(2)) is None


def test_writers_can_share_the_cache_and_another_compiler_finds_nothing(monkeypatch):
    names = [f"build{index}" for index in range(8)]
    for name in names:
        Path(name).write_text(name * 10_000)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: libraries.keep("code", name), names))
    assert libraries.load("code", Path.read_text) in [name * 10_000 for name in names]
    monkeypatch.setenv("CXX", "another")
    assert libraries.load("code", Path.read_text) is None


def test_a_cache_that_cannot_be_written_is_no_error():
    Path("library").write_text("bytes")
    shutil.copy("library", "cache")
    libraries.keep("code", "library")
    assert libraries.load("code", Path.read_text) is None
