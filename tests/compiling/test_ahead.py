"""Building graphs beside eager training saves waiting, and changes nothing else."""

import os
from pathlib import Path

import pytest
import torch
from helpers import assert_same, weights
from small_agents import small

import surefoot as sf
from surefoot.compiling import compiler, toolchain, tracing
from surefoot.compiling.cpu import background

CPU = torch.device("cpu")
FAILS_ON_REQUEST = """#!/bin/sh
case "$*" in *.main.cpp*) [ -e {} ] && exit 1;; esac
exec g++ "$@"
"""


def ppo(**settings):
    return small("PPO", sf.make("Pendulum-v1", 4, seed=0), **settings)


@pytest.fixture
def foreseen(built, monkeypatch):
    graphs = []
    monkeypatch.setattr(toolchain, "build_ahead", lambda traced, *_: graphs.append(traced))
    return graphs


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_the_first_steps_are_eager_and_their_graphs_are_those_that_come_later(built, foreseen):
    agent = ppo(compile=True, compile_after=64).learn(64)
    assert_same(weights(agent), weights(ppo().learn(64)))
    assert len(foreseen) == 3 and not built
    agent.learn(32)
    assert [graph.code for graph in built] == [graph.code for graph in foreseen]


def test_nothing_is_built_for_a_run_that_is_eager_or_still_short(foreseen, monkeypatch):
    monkeypatch.setattr(compiler, "AUTO_CALLS", 100)
    ppo(compile=False, compile_after=64).learn(96)
    agent = ppo(compile="auto").learn(6 * 32)  # an iteration makes 13 calls
    assert not foreseen
    agent.learn(32)
    assert len(foreseen) == 3


def test_a_function_that_cannot_be_compiled_is_refused_only_when_its_time_comes(foreseen):
    class Peeking(sf.PPO):
        def _explore(self, obs):
            obs.sum().item()
            return super()._explore(obs)

    config = ppo(compile=True, compile_after=32).config
    agent = Peeking(sf.make("Pendulum-v1", 4, seed=0), config).learn(32)
    with pytest.raises(sf.ConfigError, match="_explore cannot be compiled"):
        agent.learn(32)


@pytest.mark.slow
def test_inductor_sees_each_graph_once_and_a_resumed_run_is_exact(empty_cache, monkeypatch):
    monkeypatch.setattr(toolchain, "_compile", lambda *_: pytest.fail("it was built again"))
    unbroken = ppo(compile=True, compile_after=64)
    for stop in (32, 64, 96):
        unbroken.learn(32).save(f"at-{stop}")
    unbroken.learn(32)
    assert len(list(Path("cache").rglob("*.so"))) >= 3
    for stop in (32, 64, 96):
        assert_same(weights(sf.load(f"at-{stop}").learn(128 - stop)), weights(unbroken))


@pytest.mark.slow
def test_a_build_that_failed_in_the_background_is_made_again(empty_cache, monkeypatch, tmp_path):
    from torch._inductor import config

    (tmp_path / "g++").write_text(FAILS_ON_REQUEST.format(tmp_path / "fail"))
    (tmp_path / "g++").chmod(0o755)
    (tmp_path / "fail").touch()
    x, number = torch.arange(3.0), int.from_bytes(os.urandom(2))  # which no cache has seen

    def graph():
        traced = tracing.trace(lambda x: [x + number], [x])
        for node in traced.graph.nodes:
            node.meta.clear()
        return traced

    with config.patch({"cpp.cxx": (str(tmp_path / "g++"),)}):
        toolchain.build_ahead(graph(), [x], False)
    assert [*background._building.values()][-1].exception() is not None
    assert toolchain.build(graph(), [x], CPU)(x)[0].tolist() == (x + number).tolist()
