"""What we ship, a user could have written: each file works when it is copied out unchanged."""

import importlib
import inspect
import re
import shutil
import sys
from pathlib import Path

import pytest
from helpers import assert_same, weights
from jax_doubles import Pendulum
from small_agents import ON_ANY_ENGINE, SMALL, needs, small

import surefoot as sf
from surefoot.agents import registry
from surefoot.algorithms import SHIPPED
from surefoot.cli.main import main


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_DEFINED", dict(registry._DEFINED))
    modules = []

    def copy(cls, module=None):
        modules.append(module or f"my_{cls.__name__.lower()}")
        shutil.copy(inspect.getfile(cls), tmp_path / f"{modules[-1]}.py")
        importlib.invalidate_caches()
        return getattr(importlib.import_module(modules[-1]), cls.__name__)

    yield copy
    for module in modules:
        del sys.modules[module]


def tiny(cls, env, **settings):
    config = cls.Config(net_arch=(16,), **SMALL[cls.__name__], **settings)
    return cls(env, config, seed=0, **needs(cls.__name__, env))


def pendulums():
    return sf.make("Pendulum-v1", 4, seed=0)


@pytest.mark.parametrize("ours", SHIPPED.values(), ids=SHIPPED)
def test_it_takes_only_public_names_from_surefoot(ours):
    used = set(re.findall(r"\bsf\.(\w+)(?:\.(\w+))?", inspect.getsource(inspect.getmodule(ours))))
    assert used
    for name, member in used:
        assert name in sf.__all__
        if member and inspect.ismodule(module := getattr(sf, name)):
            assert member in module.__all__


@pytest.mark.parametrize(
    "name", [*ON_ANY_ENGINE, "DQN", "Distill", pytest.param("SHAC", marks=pytest.mark.slow)]
)
def test_a_copy_trains_as_ours_does_and_resumes(name, copy_of):
    def env():
        if name == "SHAC":
            return sf.make(Pendulum(), 4, seed=0, requires_grad=True)
        return sf.make("CartPole-v1", 4, seed=0) if name == "DQN" else pendulums()

    cls = copy_of(getattr(sf, name))
    agent = tiny(cls, env(), compile=False).learn(64)
    assert_same(weights(agent), weights(small(name, env()).learn(64)))
    agent.save("agent")
    loaded = sf.load("agent", env())
    assert type(loaded) is cls
    assert_same(weights(loaded.learn(64)), weights(agent.learn(64)))


def test_files_of_a_copy_load_as_the_copy_and_ours_as_ours(copy_of):
    classes = [sf.PPO, copy_of(sf.PPO), copy_of(sf.PPO, "another_ppo")]
    for index, cls in enumerate(classes):
        tiny(cls, pendulums()).save(str(index))
    assert [type(sf.load(str(index))) for index in range(3)] == classes


def test_a_class_is_found_after_its_module_is_renamed_and_a_tie_is_refused(copy_of):
    tiny(copy_of(sf.PPO), pendulums()).save("agent")
    del registry._DEFINED["my_ppo", "PPO"]
    with pytest.raises(sf.CheckpointError, match="your own 'PPO', from my_ppo"):
        sf.load("agent")
    renamed = copy_of(sf.PPO, "renamed")
    assert type(sf.load("agent")) is renamed
    copy_of(sf.PPO, "last")
    with pytest.raises(sf.CheckpointError, match="renamed and last each define PPO"):
        sf.load("agent")


@pytest.mark.slow
def test_a_run_folder_keeps_to_its_own_class(copy_of, capsys):
    mine = copy_of(sf.PPO)
    for name, cls in [("ours", sf.PPO), ("mine", mine)]:
        sf.train(tiny(cls, pendulums()), 32, name, progress=False)
        assert main(["resume", name, "--steps=64", "--quiet"]) == 0
        assert type(sf.load(name)) is cls and sf.load(name).steps == 64
    with pytest.raises(sf.CheckpointError, match="different run"):
        sf.train(tiny(sf.PPO, pendulums()), 96, "mine", progress=False)
    del registry._DEFINED["my_ppo", "PPO"]
    for command in ("eval", "resume"):
        assert main([command, "mine"]) == 2 and "--import" in capsys.readouterr().err
    Path("again.py").write_text(inspect.getsource(sys.modules[sf.PPO.__module__]))
    assert main(["resume", "mine", "--import=again.py", "--steps=96", "--quiet"]) == 0
